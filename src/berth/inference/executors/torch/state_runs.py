"""Finds which of a batch's `StateRun`s can be executed at once, with the results of their order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from torch import Tensor

from berth.inference.executor_interface import StateRun


@dataclass
class StateMetadata:
    """How a batch's rows read and write the recurrent states. Padding rows belong to no run.

    Attributes:
        runs: [runs, 4]: the fields of `host_runs`, on the device.
        groups: [groups, 2]: the first run of each independent group, and the one after its last.
            A padding group is empty.
    """

    host_runs: Sequence[StateRun]
    runs: Tensor
    groups: Tensor

    @cached_property
    def steps(self) -> list[range]:
        """Divide the runs into steps, in each of which all states are read before any is written.

        A step is one run of several tokens, or any number of runs of one token.
        """
        starts: list[int] = []
        written: set[int] = set()
        for index, run in enumerate(self.host_runs):
            is_batchable = index and run.num_tokens == self.host_runs[index - 1].num_tokens == 1
            if not is_batchable or run.source_slot in written or run.target_slot in written:
                starts.append(index)
                written.clear()
            written.add(run.target_slot)
        return [range(*edges) for edges in pairwise([*starts, len(self.host_runs)])]


def find_independent_groups(runs: Sequence[StateRun]) -> list[tuple[int, int]]:
    """Cut the runs wherever no slot that one side writes is used by the other side.

    Each group's runs must be executed in order, and the groups may be executed in parallel.
    """
    starts: list[int] = []
    first_use: dict[int, int] = {}
    first_write: dict[int, int] = {}
    for index, (_, _, source, target) in enumerate(runs):
        starts.append(index)
        earliest_conflict = min(first_write.get(source, index), first_use.get(target, index))
        while starts[-1] > earliest_conflict:
            starts.pop()
        first_use.setdefault(source, index)
        first_use.setdefault(target, index)
        first_write.setdefault(target, index)
    return list(pairwise([*starts, len(runs)]))
