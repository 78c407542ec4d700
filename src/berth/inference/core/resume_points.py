"""The prefixes that a model with recurrent or sliding-window layers can resume from.

Full attention can resume after any cached block. A recurrent layer needs the state that was saved
at exactly that position, and a sliding window needs the blocks just before it, which a long
sequence soon pushes out of a small pool. A resume point pins those blocks for one position. When a
pool runs out, the point of least value is dropped.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from berth.inference.core.block_pool import BlockPool
from berth.inference.core.resume_plan import Role
from berth.inference.core.sequence import Sequence
from berth.protocol.engine_limits import BLOCK_SIZE

_MAX_NUM_POINTS = 512  # This bounds the time to choose one, however large the pools are.


@dataclass(eq=False, slots=True)
class ResumePoint:
    """A position in some sequence.

    Attributes:
        block_hashes: That sequence's own list, which only grows. It identifies the prefix.
        parent: The last point before this one on the same prefix.
        last_used: How many requests had ended when it was made or last resumed from.
        blocks: What it pins in each pool.
        is_shared: Whether two prompts have left points on different branches after it, as
            conversations do after a system prompt.
    """

    position: int
    role: Role
    block_hashes: list[bytes]
    parent: "ResumePoint | None"
    last_used: int
    blocks: dict[BlockPool, list[int]] = field(default_factory=dict)
    is_shared: bool = False

    @property
    def key(self) -> bytes:
        return self.block_hashes[self.position // BLOCK_SIZE - 1]

    def is_prefix_of(self, block_hashes: list[bytes]) -> bool:
        index = self.position // BLOCK_SIZE - 1
        return index < len(block_hashes) and block_hashes[index] == self.block_hashes[index]

    def list_ancestors(self) -> Iterator["ResumePoint"]:
        point = self
        while point.parent:
            yield (point := point.parent)


class ResumePoints:
    """Keeps the points, and chooses which to drop.

    Args:
        full_pool: The full-attention pool, if the model has one. It is never pinned, and a point
            whose blocks it has evicted is of no use.
    """

    def __init__(self, full_pool: BlockPool | None) -> None:
        self._full_pool = full_pool
        self._points: dict[bytes, ResumePoint] = {}
        self._clock = 0

    def __len__(self) -> int:
        return len(self._points)

    def __iter__(self) -> Iterator[ResumePoint]:
        return iter(self._points.values())

    def get(self, key: bytes) -> ResumePoint | None:
        return self._points.get(key)

    def find_last(self, sequence: Sequence, max_position: int) -> ResumePoint | None:
        """Return the last point among the sequence's tokens, up to `max_position`."""
        if (position := min(max_position, len(sequence.token_ids))) >= BLOCK_SIZE:
            sequence.hash_prefix(position)
        hashes = sequence.block_hashes
        points = (p for p in self if p.position <= position and p.is_prefix_of(hashes))
        return max(points, key=lambda point: point.position, default=None)

    def propose(self, sequence: Sequence, position: int, role: Role) -> ResumePoint:
        """Return a point that is not yet kept. One in an output is to replace its predecessor."""
        parent = self.find_last(sequence, position - 1)
        if role.is_output and parent and _is_in_output(parent, sequence):
            parent = parent.parent
        return ResumePoint(position, role, sequence.block_hashes, parent, self._clock)

    def add(
        self, sequence: Sequence, position: int, role: Role, blocks: Mapping[BlockPool, list[int]]
    ) -> None:
        """Keep a point and pin its blocks, which are cached. An existing point is only renewed."""
        if point := self._points.get(key := sequence.hash_prefix(position)):
            point.last_used = self._clock
            point.role = max(point.role, role, key=_rank_role)
            return
        point = self.propose(sequence, position, role)
        point.blocks = dict(blocks)
        for pool, pool_blocks in blocks.items():
            for block in pool_blocks:
                pool.pin(block)
        last = self.find_last(sequence, position) if role.is_output else None
        if last and last is not point.parent:
            self._discard(last)
        for other in [p for p in self if p.parent is point.parent]:
            if point.is_prefix_of(other.block_hashes) and other.position > position:
                other.parent = point
            elif point.parent and not role.is_provisional and not other.role.is_provisional:
                point.parent.is_shared = True
        self._points[key] = point
        if len(self) > _MAX_NUM_POINTS:
            self.remove(self._sort_by_value()[0])

    def resume_from(self, point: ResumePoint) -> None:
        """Renew a point that a new prompt has reached, and drop those that this makes redundant.

        They are the outputs that followed it, which the prompt does not repeat, and the provisional
        points that lead to it. The point at the last user message stays. So does the first shared
        point, which is renewed too, for the conversation that comes after this one.
        """
        point.last_used = self._clock
        if shared := [ancestor for ancestor in point.list_ancestors() if ancestor.is_shared]:
            shared[-1].last_used = self._clock
        for other in [p for p in self if p.parent is point and p.role.is_output]:
            self.remove(other)
        while point.parent and point.parent.role.is_provisional:
            self.remove(point.parent)

    def remove(self, point: ResumePoint) -> None:
        """Drop a point. Its blocks stay in the prefix cache, as the first to be evicted."""
        del self._points[point.key]
        for other in self:
            if other.parent is point:
                other.parent = point.parent
        for pool, blocks in point.blocks.items():
            for block in reversed(blocks):
                pool.unpin(block)

    def end_request(self) -> None:
        """Age every point, and drop those whose prefix the full-attention pool has evicted."""
        self._clock += 1
        if pool := self._full_pool:
            for point in [
                p for key, p in self._points.items() if pool.get_cached_block(key) is None
            ]:
                self.remove(point)

    def evict(self, pool: BlockPool, in_favor_of: ResumePoint | None = None) -> bool:
        """Drop the least valuable point that pins a free block of `pool`, and return True.

        If the point `in_favor_of` has less value than any of those, return False instead.
        """
        for point in self._sort_by_value(in_favor_of):
            if point is in_favor_of:
                break
            if not all(pool.ref_counts[block] for block in point.blocks.get(pool, ())):
                self.remove(point)
                return True
        return False

    def _discard(self, point: ResumePoint) -> None:
        """Drop a point and empty its blocks, so that a long output keeps using the same memory."""
        self.remove(point)
        for pool, blocks in point.blocks.items():
            for block in blocks:
                if not pool.pin_counts[block] and not pool.ref_counts[block]:
                    pool.uncache(block)

    def _sort_by_value(self, proposed: ResumePoint | None = None) -> list[ResumePoint]:
        """Sort the points by what they would save, discounted by their age, with the least first.

        A point saves only the tokens since its parent. Dropping one therefore raises the value of
        the next, and an idle conversation keeps ever fewer points, further apart, until its last
        one goes. The square root keeps long, idle prompts from displacing short, active ones.
        """
        points = [*self]
        if proposed and proposed not in points:
            points.append(proposed)
        passed = {point.parent for point in points if not point.role.is_provisional}
        values = {}
        for point in points:
            num_tokens = point.position - (point.parent.position if point.parent else 0)
            weight = point.role.weight_if_passed if point in passed and not point.is_shared else 1
            values[point] = weight * math.sqrt(num_tokens) / (1 + self._clock - point.last_used)
        # If a provisional point turns out useless, the next prompt needs the one that it fell back
        # to, which must therefore outlast it. Equal values go in order of position, latest first.
        for point in points:
            if point.role.is_provisional:
                for ancestor in point.list_ancestors():
                    if point.role.is_output or not ancestor.role.is_provisional:
                        values[ancestor] = max(values[ancestor], values[point])
                    if not ancestor.role.is_provisional:
                        break
        return sorted(points, key=lambda point: (values[point], -point.position))


def _is_in_output(point: ResumePoint, sequence: Sequence) -> bool:
    plan = sequence.resume_plan
    return bool(plan and point.role.is_output and point.position > plan.prompt_len)


def _rank_role(role: Role) -> tuple[bool, bool, float]:
    return not role.is_provisional, not role.is_output, role.weight_if_passed
