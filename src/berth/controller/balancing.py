"""Load balancing across a model's replicas, with affinity for cached prompt prefixes."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

# Moving a conversation repeats its prefill, so it stays on its replica until that replica has
# this many times its fair share of sequences, plus this many more.
_OVERLOAD_RATIO = 1.5
_OVERLOAD_SEQUENCES = 4
_MAX_REMEMBERED_PROMPTS = 2**16


@dataclass(frozen=True)
class Candidate:
    """A replica that has room for another request."""

    number: int
    num_seqs: int  # in flight, counting each beam and each choice
    kv_tokens: int
    last_chosen: int  # A higher number is more recent.


def choose_replica(
    candidates: Sequence[Candidate], preferred_replica: int | None, num_seqs: int
) -> int:
    """Return the preferred replica unless it is overloaded, or else the least loaded one.

    Load is measured in sequences per token of KV cache, so a larger replica takes more.
    """
    lightest = min(candidates, key=lambda c: ((c.num_seqs + num_seqs) / c.kv_tokens, c.last_chosen))
    for candidate in candidates:
        if candidate.number == preferred_replica:
            fair_share = lightest.num_seqs * candidate.kv_tokens / lightest.kv_tokens
            if candidate.num_seqs < _OVERLOAD_RATIO * fair_share + _OVERLOAD_SEQUENCES:
                return candidate.number
    return lightest.number


class PrefixAffinity:
    """Remembers which replica served each prompt, and so has it in its prefix cache.

    A request continues a conversation only if it begins with the whole of an earlier prompt. A
    shared system prompt does not count, or every new conversation would go to the same replica.
    `prefix_keys` has a hash of each prefix of a prompt, the shortest first.
    """

    def __init__(self) -> None:
        self._replicas: OrderedDict[int, int] = OrderedDict()  # by the hash of a whole prompt

    def find(self, prefix_keys: list[int]) -> int | None:
        """Return the replica that served the longest prefix, if there is one."""
        known = (self._replicas[key] for key in reversed(prefix_keys) if key in self._replicas)
        return next(known, None)

    def record(self, prefix_keys: list[int], replica: int) -> None:
        if prefix_keys:
            self._replicas[prefix_keys[-1]] = replica
            self._replicas.move_to_end(prefix_keys[-1])
            if len(self._replicas) > _MAX_REMEMBERED_PROMPTS:
                self._replicas.popitem(last=False)
