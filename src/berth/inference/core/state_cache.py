"""The slots of a hybrid model's recurrent states.

Nothing here copies a state. A run reads one slot and writes another, so a fork, a saved state and
a draft each cost only the choice of a target. A sequence holds its source until the step is
committed, which keeps other requests from writing a slot that the batch still reads.
"""

from collections import Counter

from berth.inference.core.cache import SequenceCache
from berth.inference.core.resume_points import ResumePoint, ResumePoints
from berth.inference.core.scheduler_request import ScheduledRequest, SchedulerRequest
from berth.inference.core.sequence import Chunk, Sequence
from berth.inference.executor_interface import NO_STATE, ForwardBatch, StateRun
from berth.protocol.engine_limits import BLOCK_SIZE, NUM_SAVED_STATES_PER_CONVERSATION


class StateCache(SequenceCache):
    """Gives each sequence a slot, and uses the spare slots for saved states and for drafts.

    A slot is set aside for each sequence that a running request may have, so states never cause a
    preemption. A saved state is a slot in the prefix cache, under the hash of its last block.
    """

    def __init__(self, num_slots: int, points: ResumePoints) -> None:
        super().__init__(num_slots)
        self._points = points
        self._num_spare = self._num_draft_slots = 0  # What the current step may still take.
        self._num_required = 0  # The slots that the request being allocated cannot do without.

    def count_reserved_blocks(self, request: SchedulerRequest) -> int:
        return request.num_seqs

    @property
    def num_reservable_blocks(self) -> int:
        return self.pool.num_blocks

    def begin_step(self, running: list[SchedulerRequest]) -> None:
        pool = self.pool
        self._num_spare = pool.num_blocks - sum(request.num_seqs for request in running)
        # A draft saves a few milliseconds, and must not cost a conversation its saved states.
        num_free = pool.num_free_blocks - NUM_SAVED_STATES_PER_CONVERSATION
        self._num_draft_slots = min(self._num_spare, max(pool.num_unpinned_free_blocks, num_free))

    def reserve_draft_slot(self) -> bool:
        """Set aside a slot for the state after one request's drafts, if there is one to spare."""
        if not self._num_draft_slots:
            return False
        self._num_draft_slots -= 1
        self._num_spare -= 1
        return True

    def can_allocate(self, chunks: list[Chunk]) -> bool:
        """Return whether the chunks fit.

        They always do for a step's first request. A later one may find the pool full while another
        request still reads the saved state that they share, and then it fits in the next step.
        """
        return self._count_required(chunks) <= self.pool.num_free_blocks

    def allocate(self, scheduled: ScheduledRequest, batch: ForwardBatch) -> None:
        self._num_required = self._count_required(scheduled.chunks)
        first_token, num_readers = len(batch.input_ids), Counter[int]()
        for sequence, num_tokens in scheduled.chunks:
            position, source = sequence.num_computed, sequence.state_slot
            num_readers[source] += 1
            if source == NO_STATE or num_readers[source] < self.pool.ref_counts[source]:
                slots = [self._take_required()]
            else:
                slots = [self._take_last_holders_target(source)]
            stops = self._choose_stops(sequence, position + num_tokens, slots)
            sequence.pending_states = tuple(zip(stops, slots, strict=True))
            for stop, target in sequence.pending_states:
                batch.state_runs.append(StateRun(first_token, stop - position, source, target))
                first_token, position, source = first_token + stop - position, stop, target

    def find_last_state(self, sequence: Sequence, max_position: int) -> int:
        """Return the last position up to `max_position` at which the step wrote a state."""
        return max(stop for stop, _ in sequence.pending_states if stop <= max_position)

    def find_first_block(self, position: int) -> int:
        return position // BLOCK_SIZE - 1

    def load(self, sequence: Sequence, position: int) -> None:
        slot = self.pool.get_cached_block(sequence.hash_prefix(position))
        assert slot is not None
        self._replace_slot(sequence, slot)

    def share(self, sequence: Sequence, source: Sequence) -> None:
        self._replace_slot(sequence, source.state_slot)

    def commit(self, sequence: Sequence, num_computed: int) -> None:
        plan, pending = sequence.resume_plan, sequence.pending_states
        saved = plan.list_points(sequence.num_computed, num_computed) if plan else {}
        sequence.pending_states = ()
        for position, slot in pending:
            if position in saved:
                slot = self.pool.cache_full_block(slot, sequence.hash_prefix(position))
            if position == num_computed:
                self._replace_slot(sequence, slot)
            self.pool.release(slot)

    def free(self, sequence: Sequence) -> None:
        for _, slot in sequence.pending_states:
            self.pool.release(slot)
        sequence.pending_states = ()
        self._replace_slot(sequence, NO_STATE)

    def _count_required(self, chunks: list[Chunk]) -> int:
        """Count a slot for each chunk and each draft, less the sources that can be overwritten."""
        readers = Counter(seq.state_slot for seq, _ in chunks if seq.state_slot != NO_STATE)
        num_in_place = sum(self.pool.ref_counts[slot] == n for slot, n in readers.items())
        num_drafts = sum(num_tokens > seq.num_uncomputed for seq, num_tokens in chunks)
        return len(chunks) + num_drafts - num_in_place

    def _choose_stops(self, sequence: Sequence, end: int, slots: list[int]) -> list[int]:
        """Return the positions at which a chunk's runs end, and add a slot for each but one.

        Drafts get one run and one slot, however many they are: a state for each would multiply the
        memory that a step writes. If only some are accepted, the sequence keeps the state before
        them, and the next step computes those tokens again.
        """
        stops = [end]
        if end > len(sequence.token_ids):
            stops.append(len(sequence.token_ids))
            slots.append(self._take_required())
        if plan := sequence.resume_plan:
            points = plan.list_points(sequence.num_computed, end)
            for position in sorted(points.keys() - stops, reverse=True):
                point = self._points.propose(sequence, position, points[position])
                if (slot := self._take_spare(point)) is not None:
                    stops.append(position)
                    slots.append(slot)
        return sorted(stops)

    def _take_last_holders_target(self, source: int) -> int:
        """Return the source itself, unless it is a saved state that is worth another slot."""
        if key := self.pool.get_hash(source):
            if point := self._points.get(key):
                if (slot := self._take_spare(point)) is not None:
                    return slot
                self._points.remove(point)
            self.pool.uncache(source)
        self.pool.retain(source)
        return source

    def _take_required(self) -> int:
        self._num_required -= 1
        return self.pool.allocate()

    def _take_spare(self, point: ResumePoint) -> int | None:
        """Take a slot so that `point` can be kept, unless that would cost a more valuable one."""
        pool = self.pool
        if not self._num_spare or pool.num_free_blocks <= self._num_required:
            return None
        if not pool.num_unpinned_free_blocks and not self._points.evict(pool, in_favor_of=point):
            return None
        self._num_spare -= 1
        return pool.allocate()

    def _replace_slot(self, sequence: Sequence, slot: int) -> None:
        if slot != NO_STATE:
            self.pool.retain(slot)
        if sequence.state_slot != NO_STATE:
            self.pool.release(sequence.state_slot)
        sequence.state_slot = slot
