"""Decides what each step computes. The unit is a request, with all of its sequences.

Requests are admitted in order of arrival and preempted youngest first. Each fits the cache when
alone, so the oldest always advances and none starves.
"""

import os
from collections import deque
from dataclasses import dataclass, field

from berth.inference.core.block_pool import BlockPool
from berth.inference.core.kv_cache_manager import KVCacheManager, Sequence
from berth.inference.executor_interface import (
    BLOCK_SIZE,
    Branch,
    EncoderStage,
    ForwardBatch,
    KVCacheMetadata,
    count_blocks,
)

_LONG_PROMPT_STEPS = 4
_LONG_PROMPT_SHARE = 1 / 8  # on a CPU 32 rows, which still keep the products busy


@dataclass(eq=False)
class Request:
    id: int
    prompt: list[int]
    max_tokens: int
    num_seqs: int = 1  # the most sequences it can still have at once; it may fall
    salt: bytes | None = b""
    # An encoder's share: how many stages precede the prompt, and the positions that they fill.
    stages: int = 0
    cross_tokens: int = 0
    features: object = None
    # Guesses at a lone sequence's next tokens. The next step checks as many as it has room for.
    draft: list[int] = field(default_factory=list)

    # The rest belongs to the scheduler.
    sequences: list[Sequence] = field(default_factory=list)
    cross_blocks: list[int] = field(default_factory=list)
    stages_done: int = 0
    # After preemption the first sequence alone recomputes this many tokens, which all share.
    rejoin_at: int | None = None
    cached_tokens: int = 0
    num_preemptions: int = 0


@dataclass
class ScheduledRequest:
    """One request's part of a step."""

    request: Request
    growth: list[tuple[Sequence, int]]  # rows for each sequence
    # Whether the rows reach every sequence's last token. Then each sequence has an output, in
    # order from `first_output`, and so has each token of the draft.
    decodes: bool
    first_output: int = 0

    @property
    def num_tokens(self) -> int:
        return sum(rows for _, rows in self.growth)


def max_new_tokens_in_cache(cache_blocks: int, prompt_tokens: int, width: int) -> int:
    """The longest answer that is sure to fit, should the sequences share only their prompt."""
    shared = prompt_tokens // BLOCK_SIZE
    if shared > cache_blocks:
        return 0
    # The last token is never computed, so it takes no slot.
    slots = (shared + (cache_blocks - shared) // width) * BLOCK_SIZE
    return max(slots - prompt_tokens + 1, int(count_blocks(prompt_tokens) <= cache_blocks))


class Scheduler:
    def __init__(
        self, cache: KVCacheManager, step_rows: int, max_sequences: int, cross_blocks: int = 0
    ) -> None:
        assert max_sequences < step_rows, "a step full of decoding must leave room for prompts"
        self.kv_cache = cache
        self.cross_pool = BlockPool(cross_blocks)
        self._step_rows = step_rows
        self._max_sequences = max_sequences
        # Both oldest first, and every running request is older than every waiting one.
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()

    def add(self, request: Request) -> None:
        if (
            not request.prompt
            or request.num_seqs > self._max_sequences
            or request.max_tokens
            > max_new_tokens_in_cache(self.kv_cache.size, len(request.prompt), request.num_seqs)
            or count_blocks(request.cross_tokens) > self.cross_pool.size
        ):
            raise ValueError("this request could never run")
        request.sequences = [self.kv_cache.new_sequence(request.prompt, request.salt)]
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Ends a request at any point, finished or not."""
        (self.running if request in self.running else self.waiting).remove(request)
        self._release(request)

    def schedule(self) -> tuple[ForwardBatch, list[ScheduledRequest]]:
        """Plans the next step. Once it has run, every Work must be passed to `complete`."""
        self._admit()
        planned = self._share_rows()
        step = ForwardBatch({kind: KVCacheMetadata() for kind in self.kv_cache.pools})
        scheduled = []
        # Oldest first, so a victim never has rows in the step. Preemption shortens the list.
        for request in self.running:
            work = planned.get(request)
            if work and self._make_room(work):
                self._list(work, step)
                scheduled.append(work)
        # One stage a step: decoding waits for a layer of an encoder, never for all of it.
        if encoding := next((r for r in self.running if r.stages_done < r.stages), None):
            step.encoder_stage = EncoderStage(
                encoding.id, encoding.stages_done, encoding.cross_blocks, encoding.features
            )
            encoding.stages_done += 1
        return step, scheduled

    def complete(self, work: ScheduledRequest, branches: list[Branch]) -> None:
        """Records a step's result. For work that decodes, no branches ends the request."""
        request = work.request
        accepted = list(branches[0].tokens[:-1]) if branches else []
        assert accepted == request.draft[: len(accepted)]
        request.draft = []
        for sequence, rows in work.growth:
            sequence.tokens += accepted
            self.kv_cache.commit(sequence, min(sequence.computed + rows, len(sequence.tokens)))
        if not work.decodes:
            return
        if not branches:
            self.remove(request)
            return

        # A parent's first child is the parent itself; only further children fork.
        parents, continued = request.sequences, set()
        request.sequences = []
        for branch in branches:
            parent = parents[branch.parent]
            request.sequences.append(self.kv_cache.fork(parent) if parent in continued else parent)
            continued.add(parent)
        for sequence, branch in zip(request.sequences, branches, strict=True):
            sequence.tokens.append(branch.tokens[-1])
        for parent in parents:
            if parent not in continued:
                self.kv_cache.release(parent)

    def start_over(self, work: ScheduledRequest, prompt: list[int]) -> None:
        """In place of `complete`: the request goes on with another prompt, and keeps its encoder's
        blocks. That prompt and its answer must be within the length that it was added with."""
        request, first = work.request, work.request.sequences[0]
        kept = len(request.sequences) == 1 and len(prompt) > len(first.tokens)
        if kept and prompt[: len(first.tokens)] == first.tokens:
            self.kv_cache.commit(first, len(first.tokens))
            first.tokens = list(prompt)
            return
        for sequence, rows in work.growth:
            self.kv_cache.commit(sequence, sequence.computed + rows)
            self.kv_cache.release(sequence)
        request.sequences = [self.kv_cache.new_sequence(prompt, request.salt)]

    def _admit(self) -> None:
        if not self.waiting:
            return
        sequences = sum(request.num_seqs for request in self.running)
        promised = sum(self._blocks_wanted(request) for request in self.running)
        while self.waiting:
            request = self.waiting[0]
            cross_blocks = count_blocks(request.cross_tokens)
            sequences += request.num_seqs
            if sequences > self._max_sequences or cross_blocks > self.cross_pool.available:
                return
            cached_tokens = request.cached_tokens
            self._catch_up(request)
            promised += self._blocks_wanted(request)
            if self.running and promised > self.kv_cache.num_free_blocks:
                self._release(request)
                request.cached_tokens = cached_tokens
                return
            request.cross_blocks = [self.cross_pool.allocate() for _ in range(cross_blocks)]
            self.running.append(self.waiting.popleft())

    def _blocks_wanted(self, request: Request) -> int:
        """Blocks to reach its present length, and one more for each sequence to go on in."""
        sequences = request.sequences
        if request.rejoin_at is None:
            held = sum(count_blocks(sequence.computed) for sequence in sequences)
        else:
            shared = request.rejoin_at // BLOCK_SIZE
            held = count_blocks(sequences[0].computed) + shared * (len(sequences) - 1)
        return sum(count_blocks(len(s.tokens)) for s in sequences) - held + request.num_seqs

    def _catch_up(self, request: Request) -> None:
        """Skips whatever is already computed: at admission, and again before each chunk, since
        requests that arrived together may share a prefix."""
        leader, *others = request.sequences
        if request.rejoin_at is not None:
            self.kv_cache.reuse_prefix(leader, request.rejoin_at)
            if leader.computed < request.rejoin_at:
                return
            for sequence in others:
                self.kv_cache.share(sequence, leader)
            request.rejoin_at = None
        for sequence in request.sequences:
            skipped = self.kv_cache.reuse_prefix(sequence, len(sequence.tokens) - 1)
            if not request.num_preemptions:
                request.cached_tokens += skipped

    def _share_rows(self) -> dict[Request, ScheduledRequest]:
        """Next tokens first. Half of what is left is kept for the oldest prompt, and the rest goes
        to the shortest, so that a long prompt neither starves nor holds the others up."""
        planned, behind = {}, []
        for request in self.running:
            if request.stages_done < request.stages:
                continue
            if all(sequence.pending == 1 for sequence in request.sequences):
                planned[request] = ScheduledRequest(
                    request, [(s, 1) for s in request.sequences], decodes=True
                )
            else:
                self._catch_up(request)
                behind.append(request)
        spare = self._step_rows - sum(work.num_tokens for work in planned.values())

        if behind:
            pending = {request: sum(s.pending for s in request.sequences) for request in behind}
            spare = min(spare, self._prompt_rows(pending, self._step_rows - spare))
            kept = min(pending[behind[0]], -(-spare // 2))
            for request in sorted(behind, key=pending.__getitem__):
                if request is behind[0]:
                    kept = 0
                work = self._chunk(request, spare - kept)
                if work.growth:
                    planned[request] = work
                    spare -= work.num_tokens

        for request, work in planned.items():
            if request.draft:
                (sequence,) = request.sequences
                room = len(request.prompt) + request.max_tokens - len(sequence.tokens) - 1
                del request.draft[min(spare, room) if work.decodes else 0 :]
                work.growth = [(sequence, work.num_tokens + len(request.draft))]
                spare -= len(request.draft)
        return planned

    def _prompt_rows(self, pending: dict[Request, int], decoding_rows: int) -> int:
        """A step takes as long as its rows, and a long prompt would fill every step for a long
        time. So while anything else runs, long prompts get only a small part of a full step."""
        long_tokens = _LONG_PROMPT_STEPS * self._step_rows
        short_rows = sum(n for r, n in pending.items() if len(r.sequences[0].tokens) <= long_tokens)
        if not decoding_rows and not short_rows:
            return self._step_rows
        return short_rows + max(decoding_rows, int(_LONG_PROMPT_SHARE * self._step_rows), 1)

    def _chunk(self, request: Request, rows: int) -> ScheduledRequest:
        if request.rejoin_at is not None:
            behind = [(request.sequences[0], request.rejoin_at - request.sequences[0].computed)]
        elif sum(sequence.pending for sequence in request.sequences) <= rows:
            return ScheduledRequest(
                request, [(s, s.pending) for s in request.sequences], decodes=True
            )
        else:
            # Last tokens wait for each other: a decoder needs all of its logits in one step.
            behind = [(sequence, sequence.pending - 1) for sequence in request.sequences]
        growth = []
        for sequence, wanted in behind:
            if taken := min(wanted, rows):
                growth.append((sequence, taken))
                rows -= taken
        return ScheduledRequest(request, growth, decodes=False)

    def _make_room(self, work: ScheduledRequest) -> bool:
        """Preempts younger requests until the work fits. False if it had to go itself."""
        while not self.kv_cache.can_grow(work.growth):
            victim = self.running.pop()
            assert self.running, "a request did not fit the cache alone"
            victim.num_preemptions += 1
            self._release(victim)
            self.waiting.appendleft(victim)
            if victim is work.request:
                return False
        return True

    def _release(self, request: Request) -> None:
        for sequence in request.sequences:
            self.kv_cache.release(sequence)
        while request.cross_blocks:
            self.cross_pool.release(request.cross_blocks.pop())
        request.stages_done = 0
        if len(request.sequences) > 1:
            common = os.path.commonprefix([s.tokens[:-1] for s in request.sequences])
            request.rejoin_at = len(common)

    def _list(self, work: ScheduledRequest, step: ForwardBatch) -> None:
        request = work.request
        work.first_output = len(step.logits_indices)
        step.request_starts += [len(step.input_ids)] * work.num_tokens
        step.cross_kv_metadata.table_starts += [
            len(step.cross_kv_metadata.block_tables)
        ] * work.num_tokens
        step.cross_kv_metadata.block_tables += request.cross_blocks
        for sequence, rows in work.growth:
            start = sequence.computed
            self.kv_cache.grow(sequence, rows, step.kv_metadata)
            step.input_ids += (sequence.tokens[start : start + rows] + request.draft)[:rows]
            step.positions += range(start, start + rows)
            if work.decodes:
                end = len(step.input_ids)
                step.logits_indices += range(end - 1 - len(request.draft), end)
