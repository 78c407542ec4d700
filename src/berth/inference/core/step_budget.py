"""Divides each step among decodes and prefills, by tokens and by predicted time.

Decodes come first, and short prompts fill the token budget, since large batches are efficient. A
long prompt would delay other requests for many steps in a row, so its chunks are limited by time:

- A step spends a bounded time on long prompts, because a request that arrives must wait for it.
- Beside other requests, each long prompt gets as much time as all of those together. Long prompts
  earn credit while the others run, and spend it when it covers an efficient chunk.

Times are in units of one sequence's decode step, so the policy is the same on any device.
"""

from berth.inference.core.prefill_chunks import chunk_prefills
from berth.inference.core.scheduler_request import ScheduledRequest, SchedulerRequest
from berth.inference.core.step_time import StepTimeModel
from berth.protocol.engine_limits import MAX_NUM_SEQS

# The most time that a step spends on long prompts. A request for 16 tokens takes about 17 decode
# steps alone, and so about 2.2 times as long if it must first wait for such a step.
MAX_LONG_PREFILL_TIME = 20
# Efficiency outranks that bound. A chunk's time for each token is at most this multiple of a full
# step's, which matters where reading a very long context's keys and values takes much of a step.
_MAX_CHUNK_OVERHEAD = 1.12
# A chunk is at most this many times the largest measured step. A new engine's first chunks are
# therefore small, which also measures what a decode step costs.
_MAX_EXTRAPOLATION = 4
_SHORT_PROMPT_STEPS = 2  # A prompt that fits in this many steps is never long.
# Long prompts take turns of this many chunks. Two that share a prefix compute up to a block of it
# twice at each change, because only full blocks are cached.
_CHUNKS_PER_TURN = 4
# The sizes of a step with a long prompt, in 256ths of the token budget. On a CPU these are numbers
# of rows that fill the tiles of a matrix product.
_STEP_SIZES = (*range(12, 96, 12), *range(96, 240, 24), 256)


class StepBudget:
    """The policy that decides how many tokens each running request gets in a step."""

    def __init__(
        self, max_num_batched_tokens: int, max_num_scored_tokens: int, step_time: StepTimeModel
    ) -> None:
        self._max_num_batched_tokens = max_num_batched_tokens
        self._max_num_scored_tokens = max_num_scored_tokens
        self._step_time = step_time
        self._step_sizes = sorted({-(-max_num_batched_tokens * n // 256) for n in _STEP_SIZES})
        # A prompt stays long until its prefill ends, as its last chunks are its slowest.
        self._long_prompts: list[SchedulerRequest] = []  # Oldest first.
        self._credit = 0.0  # The time that long prompts may spend. It is negative for a debt.
        self._num_long_chunks = 0

    def divide(self, running: list[SchedulerRequest]) -> list[ScheduledRequest]:
        """Plan the next step for the requests, which are oldest first. It has no draft tokens."""
        decodes, prefills = [], []
        for request in running:
            if request.next_encoder_stage < request.num_encoder_stages:
                continue
            if request.is_decoding:
                chunks = [(seq, 1) for seq in request.sequences]
                decodes.append(ScheduledRequest(request, chunks, needs_logits=True))
            else:
                prefills.append(request)
        self._long_prompts = [request for request in prefills if self._is_long(request)]
        if not self._long_prompts:
            self._credit, self._num_long_chunks = 0, 0
        if not prefills:
            return decodes

        short_prompts = [request for request in prefills if request not in self._long_prompts]
        num_tokens = self._max_num_batched_tokens - _count_tokens(decodes)
        num_scored = self._limit_scored_tokens(running)
        long_chunks, short_chunks = [], []
        if self._long_prompts:
            if not decodes and not short_prompts:
                self._credit = MAX_LONG_PREFILL_TIME
            # Short prompts keep at least half of each limit.
            shares_scoring = any(request.unscored_positions for request in short_prompts)
            long_chunks = self._chunk_long_prompts(
                decodes,
                num_tokens // 2 if short_prompts else num_tokens,
                num_scored // 2 if shares_scoring else num_scored,
            )
        if short_prompts:
            # The shortest go first, and the oldest is protected so that it cannot starve.
            short_chunks = chunk_prefills(
                sorted(short_prompts, key=lambda request: request.num_uncomputed),
                num_tokens - _count_tokens(long_chunks),
                num_scored - sum(scheduled.num_scored_tokens for scheduled in long_chunks),
                protected=short_prompts[0],
            )
        if self._long_prompts:
            self._update_credit(long_chunks, decodes + short_chunks)
        return decodes + short_chunks + long_chunks

    def _is_long(self, request: SchedulerRequest) -> bool:
        """Return whether a prefill is too slow for one step. Its cached tokens do not count."""
        seq, full_step = request.sequences[0], self._max_num_batched_tokens
        if request in self._long_prompts:
            return True
        if len(seq.token_ids) <= _SHORT_PROMPT_STEPS * full_step or not request.is_prefilling:
            return False
        chunk_len = min(request.num_uncomputed, full_step)
        middle_chunk = (seq.num_computed + max(seq.num_uncomputed - chunk_len, 0) // 2, chunk_len)
        seconds = self._step_time.predict([middle_chunk], 0) * request.num_uncomputed / chunk_len
        return seconds > MAX_LONG_PREFILL_TIME * self._predict_decode_seconds()

    def _chunk_long_prompts(
        self, decodes: list[ScheduledRequest], max_tokens: int, max_scored_tokens: int
    ) -> list[ScheduledRequest]:
        """Return the largest efficient chunks that the credit covers, which may be none.

        If even full credit covers none, they are the smallest efficient ones.
        """
        if self._credit <= 0:
            return []
        if self._step_time.num_measured_steps:
            max_measured = max(self._step_time.max_measured_tokens, 1)
            max_tokens = min(max_tokens, _MAX_EXTRAPOLATION * max_measured)
        # The oldest prompt and the shortest take turns. Splitting every step between the two would
        # read both of their contexts each time.
        prompts = self._long_prompts
        if self._num_long_chunks // _CHUNKS_PER_TURN % 2:
            prompts = sorted(prompts, key=lambda request: request.num_uncomputed)
        if not (largest := chunk_prefills(prompts, max_tokens, max_scored_tokens)[:1]):
            return []
        max_time_per_token = _MAX_CHUNK_OVERHEAD * self._predict(largest) / _count_tokens(largest)
        decode_time, num_decode_tokens = self._predict(decodes), _count_tokens(decodes)

        best: list[ScheduledRequest] = []
        for step_size in self._step_sizes:
            num_tokens = min(step_size - num_decode_tokens, max_tokens)
            if not (chunks := chunk_prefills(prompts, max(num_tokens, 0), max_scored_tokens)):
                continue
            time = self._predict(decodes + chunks) - decode_time
            if time > self._credit and (best or self._credit < MAX_LONG_PREFILL_TIME):
                break
            if num_tokens == max_tokens or time <= max_time_per_token * _count_tokens(chunks):
                best = chunks
        return best

    def _update_credit(
        self, long_chunks: list[ScheduledRequest], others: list[ScheduledRequest]
    ) -> None:
        """Charge the long prompts for the time that they add to a step, and credit the rest."""
        others_time = self._predict(others)
        spent = self._predict(others + long_chunks) - others_time
        self._num_long_chunks += bool(long_chunks)
        if others:
            earned = others_time * len(self._long_prompts)
            self._credit = min(self._credit - spent + earned, MAX_LONG_PREFILL_TIME)
        else:
            # A request that arrives during this step waits for it, so the step counts as a debt.
            self._credit = -spent

    def _predict(self, planned: list[ScheduledRequest]) -> float:
        """Predict the time of a step, in decode steps."""
        spans = [span for scheduled in planned for span in scheduled.spans]
        num_rows = sum(s.num_scored_tokens + s.needs_logits * len(s.chunks) for s in planned)
        seconds = self._step_time.predict(spans, num_rows) if spans else 0
        return seconds / self._predict_decode_seconds()

    def _predict_decode_seconds(self) -> float:
        return self._step_time.predict([(0, 1)], 1)

    def _limit_scored_tokens(self, running: list[SchedulerRequest]) -> int:
        """Return the most prompt tokens to score in this step.

        Memory is planned for the logits of MAX_NUM_SEQS sequences. Scoring uses the share of it
        that the running sequences leave, and always gets one row.
        """
        num_free_seqs = MAX_NUM_SEQS - sum(request.num_seqs for request in running)
        return max(1, -(-self._max_num_scored_tokens * num_free_seqs // MAX_NUM_SEQS))


def _count_tokens(planned: list[ScheduledRequest]) -> int:
    return sum(scheduled.num_tokens for scheduled in planned)
