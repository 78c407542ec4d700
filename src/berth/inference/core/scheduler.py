"""The continuous batching scheduler, with chunked prefill and preemption by recomputation.

It schedules whole requests, each with all of its sequences. Requests are admitted in order of
arrival, and the youngest is preempted first. Every request fits in the KV cache on its own, so the
oldest one is never preempted and none starves. `StepBudget` decides how many tokens each one gets.
"""

import operator
import os
from collections import deque

from berth.inference.core.capacity import Capacity
from berth.inference.core.kv_cache_manager import KVCacheManager
from berth.inference.core.request import SchedulerStats
from berth.inference.core.scheduler_request import ScheduledRequest, SchedulerRequest
from berth.inference.core.step_budget import StepBudget
from berth.inference.core.step_time import StepTimeModel
from berth.inference.executor_interface import EncoderStage, ForwardBatch
from berth.inference.sampling.strategy import Branch


class Scheduler:
    """Chooses the tokens of each step and allocates their KV cache slots.

    A step is one call of `schedule`, a forward pass, and then one call of `update_from_output` or
    `restart` for each scheduled request.
    """

    def __init__(self, capacity: Capacity, max_num_scored_tokens: int = 1) -> None:
        self.capacity, self.kv_cache = capacity, KVCacheManager(capacity)
        window = max((spec.sliding_window or 0 for spec in capacity.num_blocks), default=0)
        self.step_time = StepTimeModel(capacity.max_num_batched_tokens, window)
        self._budget = StepBudget(
            capacity.max_num_batched_tokens, max_num_scored_tokens, self.step_time
        )
        # Both are oldest first, and every running request is older than every waiting one.
        self.running: list[SchedulerRequest] = []
        self.waiting: deque[SchedulerRequest] = deque()
        self._num_preemptions = self._num_draft_tokens = self._num_accepted_tokens = 0
        self._is_queue_blocked = False  # Whether the first waiting request is known not to fit.

    @property
    def accepts_drafts(self) -> bool:
        """Whether the next step may have draft tokens, which it may not if a prompt needs it."""
        if self.waiting and not self._is_queue_blocked:
            return False
        return not any(request.is_prefilling for request in self.running)

    def add_request(self, request: SchedulerRequest) -> None:
        """Queue a request. Raises `ValueError` if it could not run even on its own."""
        prompt, capacity = request.prompt_token_ids, self.capacity
        _, max_tokens = capacity.find_tightest_pool(len(prompt), request.num_seqs)
        if (
            not prompt
            or request.num_seqs > capacity.max_running_seqs
            or max(request.max_tokens, 1) > max_tokens
            or request.num_cross_attn_blocks > capacity.num_cross_attn_blocks
        ):
            raise ValueError(f"Request {request.id} is empty, or too large ever to be scheduled.")
        self.kv_cache.add_request(request)
        self.waiting.append(request)

    def remove_request(self, request: SchedulerRequest) -> None:
        """Remove a request, finished or not, and free its blocks."""
        (self.running if request in self.running else self.waiting).remove(request)
        self.kv_cache.remove_request(request)
        self._is_queue_blocked = False

    def schedule(self) -> tuple[ForwardBatch, list[ScheduledRequest]]:
        """Build the next batch, and return it with each request's part of it."""
        self._admit_waiting()
        self._is_queue_blocked = bool(self.waiting)
        batch = self.kv_cache.begin_step(self.running)
        for request in self.running:
            if not request.is_decoding:
                self._skip_cached_tokens(request)
        plan = self._budget.divide(self.running)
        self._add_drafts(plan)
        planned = {scheduled.request: scheduled for scheduled in plan}
        scheduled_requests = []
        # Preemption pops from the end of this list, so it never hits a request in the batch.
        for request in self.running:
            scheduled = planned.get(request)
            if not scheduled or self.kv_cache.must_wait(scheduled.chunks):
                continue
            if self._preempt_to_fit(scheduled):
                self._add_to_batch(scheduled, batch)
                scheduled_requests.append(scheduled)
        # A step runs one encoder stage, so that decoding never waits for a whole encoder.
        for request in self.running:
            if (stage := request.next_encoder_stage) < request.num_encoder_stages:
                blocks, features = request.cross_attn_blocks, request.encoder_features
                batch.encoder_stage = EncoderStage(request.id, stage, blocks, features)
                request.next_encoder_stage += 1
                break
        return batch, scheduled_requests

    def record_step_time(
        self, batch: ForwardBatch, scheduled_requests: list[ScheduledRequest], seconds: float
    ) -> None:
        """Fit `step_time` to the executor's time for a batch, before its outputs are recorded."""
        if scheduled_requests and not batch.encoder_stage:
            spans = [span for scheduled in scheduled_requests for span in scheduled.spans]
            self.step_time.observe(spans, len(batch.logits_indices), seconds)

    def update_from_output(self, scheduled: ScheduledRequest, branches: list[Branch]) -> None:
        """Record a step's result, and fork or free sequences to match the branches.

        A partial prefill has no branches. A request that got logits and has none is finished.
        """
        request, kv_cache = scheduled.request, self.kv_cache
        accepted: list[int] = []
        if request.draft_token_ids and branches:
            accepted += branches[0].token_ids[:-1]
            assert accepted == request.draft_token_ids[: len(accepted)]
            self._num_draft_tokens += len(request.draft_token_ids)
            self._num_accepted_tokens += len(accepted)
        request.draft_token_ids = []
        for seq, num_tokens in scheduled.chunks:
            seq.token_ids += accepted
            kv_cache.commit(seq, min(seq.num_computed + num_tokens, len(seq.token_ids)))
        if not scheduled.needs_logits:
            return
        if not branches:
            self.remove_request(request)
            return

        # A parent's first branch reuses the parent's sequence. Only further branches fork.
        parents, continued = request.sequences, set()
        request.sequences = []
        for branch in branches:
            parent = parents[branch.parent]
            request.sequences.append(kv_cache.fork(parent) if parent in continued else parent)
            continued.add(parent)
        for seq, branch in zip(request.sequences, branches, strict=True):
            seq.token_ids.append(branch.token_ids[-1])
        for parent in parents:
            if parent not in continued:
                kv_cache.free(parent)

    def restart(self, scheduled: ScheduledRequest, prompt: list[int]) -> None:
        """Record a step's result, and continue the request from a new prompt.

        The request keeps its encoder output. The new prompt and its output must fit within the
        total length that the request was added with.
        """
        request, first = scheduled.request, scheduled.request.sequences[0]
        # A prompt that strictly extends the only sequence can keep that sequence's blocks.
        if len(request.sequences) == 1 and prompt[:-1][: len(first.token_ids)] == first.token_ids:
            self.kv_cache.commit(first, len(first.token_ids))
            first.token_ids = list(prompt)
            return
        for seq, num_tokens in scheduled.chunks:
            self.kv_cache.commit(seq, seq.num_computed + num_tokens)
            self.kv_cache.free(seq)
        request.sequences = [self.kv_cache.create_sequence(prompt, request.cache_salt)]

    def preempt_youngest(self) -> SchedulerRequest:
        """Free the blocks of the youngest running request, and put it first among the waiting."""
        request = self.running.pop()
        request.num_preemptions += 1
        self._num_preemptions += 1
        self._free_blocks(request)
        self.waiting.appendleft(request)
        return request

    def make_stats(self) -> SchedulerStats:
        """Take a snapshot of the statistics. Any thread may call this."""
        pools = [cache.pool for cache in self.kv_cache.caches]
        paged = [cache.pool for cache in self.kv_cache.paged.values()]
        return SchedulerStats(
            num_running_requests=len(self.running),
            num_waiting_requests=len(self.waiting),
            num_used_blocks=sum(pool.num_blocks - pool.num_free_blocks for pool in pools),
            kv_cache_usage=max((1 - p.num_free_blocks / p.num_blocks for p in paged), default=0),
            num_preemptions=self._num_preemptions,
            num_draft_tokens=self._num_draft_tokens,
            num_accepted_tokens=self._num_accepted_tokens,
        )

    def _admit_waiting(self) -> None:
        """Start waiting requests in order, until one does not fit beside those that run."""
        if not self.waiting:
            return
        num_seqs = sum(request.num_seqs for request in self.running)
        kv_cache = self.kv_cache
        reserved = kv_cache.count_reserved_blocks(self.running)
        while self.waiting:
            request = self.waiting[0]
            num_seqs += request.num_seqs
            if num_seqs > self.capacity.max_running_seqs:
                return
            num_cached_tokens = request.num_cached_tokens
            self._skip_cached_tokens(request)
            needed = map(operator.add, reserved, kv_cache.count_reserved_blocks([request]))
            if self.running and not kv_cache.can_reserve(list(needed)):
                self._free_blocks(request)
                request.num_cached_tokens = num_cached_tokens
                return
            kv_cache.admit(request)
            reserved = list(map(operator.add, reserved, kv_cache.count_reserved_blocks([request])))
            self.running.append(self.waiting.popleft())

    def _skip_cached_tokens(self, request: SchedulerRequest) -> None:
        """Advance a request over the tokens that are already in the KV cache.

        This runs at admission and again before each prefill chunk, because requests that arrived
        together may share a prefix.
        """
        first, *others = request.sequences
        if request.shared_prefix_len is not None:
            self.kv_cache.reuse_prefix(first, request.shared_prefix_len)
            if first.num_computed < request.shared_prefix_len:
                return
            for seq in others:
                self.kv_cache.share(seq, first)
            request.shared_prefix_len = None
        for seq in request.sequences:
            # A token whose logits are needed is always computed, as the last one is.
            unscored = request.unscored_positions
            max_tokens = unscored.start if unscored else len(seq.token_ids) - 1
            num_skipped = self.kv_cache.reuse_prefix(seq, max_tokens)
            if not request.num_preemptions and len(seq.token_ids) == len(request.prompt_token_ids):
                request.num_cached_tokens += num_skipped

    def _add_drafts(self, planned: list[ScheduledRequest]) -> None:
        """Add the draft tokens for which the step has room, and drop the others.

        Drafts take nothing that another request needs. They get only the tokens that are left
        over, none in a step that a prompt waits for, and no block that would cause a preemption.
        """
        if not (drafting := [request for request in self.running if request.draft_token_ids]):
            return
        chunks = [chunk for scheduled in planned for chunk in scheduled.chunks]
        budget = self.capacity.max_num_batched_tokens - sum(n for _, n in chunks)
        ready = {s.request: s for s in planned if s.needs_logits} if self.accepts_drafts else {}
        for request in drafting:
            draft, seq = request.draft_token_ids, request.sequences[0]
            room = len(request.prompt_token_ids) + request.max_tokens - len(seq.token_ids) - 1
            del draft[min(budget, room) if request in ready else 0 :]
            budget -= len(draft)
        drafted = {request.sequences[0]: len(request.draft_token_ids) for request in drafting}
        fits = self.kv_cache.can_allocate([(seq, n + drafted.get(seq, 0)) for seq, n in chunks])
        for request in drafting:
            if fits and request.draft_token_ids and self.kv_cache.reserve_for_drafts():
                ((seq, num_tokens),) = ready[request].chunks
                ready[request].chunks = [(seq, num_tokens + len(request.draft_token_ids))]
            else:
                request.draft_token_ids.clear()

    def _preempt_to_fit(self, scheduled: ScheduledRequest) -> bool:
        """Preempt the youngest requests until this one fits. Returns False if it was preempted."""
        while not self.kv_cache.can_allocate(scheduled.chunks):
            victim = self.preempt_youngest()
            assert self.running, "A request did not fit in the KV cache on its own."
            if victim is scheduled.request:
                return False
        return True

    def _free_blocks(self, request: SchedulerRequest) -> None:
        """Free all of a request's blocks, and leave it ready to be recomputed."""
        self.kv_cache.release(request)
        request.next_encoder_stage = 0
        if len(request.sequences) > 1:
            prefix = os.path.commonprefix([seq.token_ids[:-1] for seq in request.sequences])
            request.shared_prefix_len = len(prefix)

    def _add_to_batch(self, scheduled: ScheduledRequest, batch: ForwardBatch) -> None:
        request, draft = scheduled.request, scheduled.request.draft_token_ids
        if scheduled.num_scored_tokens:
            offset = request.unscored_positions.start - request.sequences[0].num_computed
            first = len(batch.input_ids) + offset
            batch.logits_indices += range(first, first + scheduled.num_scored_tokens)
        scheduled.first_logits_row = len(batch.logits_indices)
        batch.request_start_per_token += [len(batch.input_ids)] * scheduled.num_tokens
        self.kv_cache.allocate(scheduled, batch)
        for seq, num_tokens in scheduled.chunks:
            start = seq.num_computed
            batch.input_ids += (seq.token_ids[start : start + num_tokens] + draft)[:num_tokens]
            batch.positions += range(start, start + num_tokens)
            if scheduled.needs_logits:
                end = len(batch.input_ids)
                batch.logits_indices += range(end - 1 - len(draft), end)
