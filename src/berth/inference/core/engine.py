"""The engine's inner loop: schedule a batch, execute it, and give each request its new tokens."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from berth.inference.config import CPU_MAX_NUM_SCORED_TOKENS, EngineConfig
from berth.inference.core.capacity import Capacity
from berth.inference.core.prompt_scorer import PromptScorer, ScoreCache
from berth.inference.core.request import (
    DecoderPasses,
    EncoderDecoderRequest,
    EngineRequest,
    RequestOutput,
)
from berth.inference.core.scheduler import Scheduler
from berth.inference.core.scheduler_request import ScheduledRequest, SchedulerRequest
from berth.inference.core.speculation.draft_model import DraftModelProposer
from berth.inference.core.speculation.head_proposer import HeadProposer
from berth.inference.core.speculation.ngram_proposer import NgramProposer
from berth.inference.core.speculation.proposer import Proposer
from berth.inference.core.speculation.speculator import Speculator
from berth.inference.executor_interface import (
    DeviceOutOfMemory,
    DraftHeadExecutor,
    EncoderSpec,
    Executor,
    KVCacheSpec,
    SamplerOutput,
    SamplingRow,
)
from berth.inference.executors.factory import load_executor
from berth.inference.sampling.beam_search import BeamSearch
from berth.inference.sampling.grammar_state import GrammarError
from berth.inference.sampling.policy import DecodingPolicy
from berth.inference.sampling.sampling_strategy import SamplingStrategy, SpeculativeStrategy
from berth.inference.sampling.strategy import PromptOnlyStrategy, SearchStrategy
from berth.protocol.engine_limits import CPU_MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS, count_blocks

# Beyond this many tokens, a CPU step is compute-bound, so a draft token costs what it could save.
MAX_SPECULATIVE_BATCH_TOKENS = 32
_OUT_OF_MEMORY_MESSAGE = (
    "The device ran out of memory during this request. Try again. If this happens often, stop "
    "other programs that use the device, or restart with a lower --kv-tokens."
)


@dataclass(slots=True)
class _RequestState:
    """An unfinished request: the scheduler's record of it, and the strategy that decodes it."""

    request: SchedulerRequest
    strategy: SearchStrategy
    decoder_passes: DecoderPasses | None = None  # It is None for a decoder-only model.
    grammar_error: str | None = None
    prefilled_at: float = 0


class EngineCore:
    """Runs tokenized requests in continuous batches. One thread at a time may use it.

    `num_blocks` gives the size of each of the executor's pools, or one size for all of them.
    Draft tokens fill a batch up to `max_speculative_batch_tokens`; 0 turns speculation off.
    They come from n-gram lookup, `draft_head` and `proposers`. Without a `clock`, step times are
    predicted but never measured, so every run is scheduled alike.
    """

    def __init__(
        self,
        executor: Executor,
        num_blocks: int | Mapping[KVCacheSpec, int],
        max_num_batched_tokens: int = CPU_MAX_NUM_BATCHED_TOKENS,
        encoder_spec: EncoderSpec | None = None,
        max_speculative_batch_tokens: int = 0,
        max_num_scored_tokens: int = CPU_MAX_NUM_SCORED_TOKENS,
        num_state_slots: int = EngineConfig.num_state_slots,
        max_num_seqs: int = MAX_NUM_SEQS,
        proposers: Sequence[Proposer] = (),
        clock: Callable[[], float] | None = None,
        draft_head: DraftHeadExecutor | None = None,
    ) -> None:
        self.executor, self._clock = executor, clock
        self._encoder_spec = spec = encoder_spec
        if isinstance(num_blocks, int):
            num_blocks = dict.fromkeys(executor.kv_cache_specs, num_blocks)
        capacity = Capacity(
            num_blocks,
            max_num_batched_tokens,
            max_num_seqs,
            num_state_slots if executor.has_recurrent_state else None,
            spec.max_num_outputs * count_blocks(spec.num_positions) if spec else 0,
        )
        self.scheduler = Scheduler(capacity, max_num_scored_tokens)
        self._speculator: Speculator | None = None
        if limit := max_speculative_batch_tokens:
            if draft_head:
                pool = self.scheduler.kv_cache.paged[KVCacheSpec()].pool
                proposers = [HeadProposer(draft_head, pool, max_num_batched_tokens), *proposers]
            proposers = [NgramProposer(), *proposers]
            self._speculator = Speculator(proposers, limit, self.scheduler.step_time, clock)
        self._states: dict[int, _RequestState] = {}
        self._scorers: dict[int, PromptScorer] = {}  # For the requests with `prompt_logprobs`.
        self._score_cache = ScoreCache()

    @classmethod
    def from_config(cls, config: EngineConfig) -> Self:
        """Load the model's weights and allocate its KV cache."""
        # Speculation must not change the output. That needs the batch-invariant CPU executor.
        speculates = config.speculation and config.executor == "cpu"
        draft_limit = MAX_SPECULATIVE_BATCH_TOKENS if speculates else 0
        proposers: list[Proposer] = []
        if speculates and config.draft:  # It loads first, so that a mismatch is reported at once.
            proposers.append(DraftModelProposer.from_config(config))
        executor, token_budget = load_executor(config), config.max_num_batched_tokens
        return cls(
            executor,
            {spec: config.count_pool_blocks(spec) for spec in executor.kv_cache_specs},
            token_budget,
            executor.encoder_spec,
            draft_limit,
            config.max_num_scored_tokens,
            config.num_state_slots,
            config.max_num_seqs,
            proposers,
            clock=time.perf_counter,
            draft_head=executor.draft_head,
        )

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._states)

    def add_request(self, request_id: int, request: EngineRequest | EncoderDecoderRequest) -> None:
        """Queue a request. Raises `ValueError` if its id is in use or it can never be scheduled."""
        if request_id in self._states:
            raise ValueError(f"Request id {request_id} is already in use.")
        if isinstance(request, EncoderDecoderRequest):
            self._states[request_id] = self._add_encoder_decoder_request(request_id, request)
        else:
            self._states[request_id] = self._add_decoder_request(request_id, request)

    def abort(self, request_id: int) -> None:
        """Drop a request and free its blocks. A finished or unknown id is ignored."""
        self._scorers.pop(request_id, None)
        if state := self._states.pop(request_id, None):
            self.scheduler.remove_request(state.request)
        if self._speculator:
            self._speculator.remove_request(request_id)

    def step(self) -> list[RequestOutput]:
        """Run one batch, and return an output for each request that has new text or finished."""
        self._propose_drafts()
        for scorer in self._scorers.values():
            scorer.reuse_cached_scores()
        batch, scheduled_requests = self.scheduler.schedule()
        if self._speculator:
            self._speculator.predict_step(batch, scheduled_requests)
        sampling_rows: list[SamplingRow] = []
        spans = []  # Each scheduled request's slice of the rows, and so of the sampler outputs.
        for scheduled in scheduled_requests:
            start = len(sampling_rows)
            if scheduled.num_scored_tokens:
                sampling_rows += self._scorers[scheduled.request.id].make_sampling_rows(scheduled)
            if scheduled.needs_logits:
                sampling_rows += self._make_sampling_rows(scheduled)
            spans.append(slice(start, len(sampling_rows)))

        started_at = self._clock() if self._clock else 0
        try:
            sampler_outputs = self.executor.execute_model(batch, sampling_rows)
        except DeviceOutOfMemory:
            failed_ids = [scheduled.request.id for scheduled in scheduled_requests]
            if batch.encoder_stage:
                failed_ids.append(batch.encoder_stage.request_id)
            for request_id in failed_ids:
                self.abort(request_id)
            return [RequestOutput(i, (), True, error=_OUT_OF_MEMORY_MESSAGE) for i in failed_ids]
        if self._clock:
            seconds = self._clock() - started_at
            self.scheduler.record_step_time(batch, scheduled_requests, seconds)

        outputs = []
        for scheduled, span in zip(scheduled_requests, spans, strict=True):
            if output := self._update_request(scheduled, sampler_outputs[span]):
                outputs.append(output)
        if self._speculator:
            self._speculator.observe(batch, scheduled_requests)
            for output in outputs:
                if output.finished:
                    self._speculator.remove_request(output.request_id)
        return outputs

    def _add_decoder_request(self, request_id: int, engine_request: EngineRequest) -> _RequestState:
        prompt, params = engine_request.prompt_token_ids, engine_request.params
        policy = DecodingPolicy(params, prompt, engine_request.detokenize, engine_request.grammar)
        num_seqs = params.num_seqs if policy.max_tokens else 1
        request = SchedulerRequest(
            request_id,
            prompt,
            policy.max_tokens,
            num_seqs,
            engine_request.cache_salt,
            continues_turn=engine_request.continues_turn,
        )
        self.scheduler.add_request(request)
        if (num_top_logprobs := params.prompt_logprobs) is not None:
            self._scorers[request_id] = PromptScorer(request, num_top_logprobs, self._score_cache)
        if not policy.max_tokens:
            return _RequestState(request, PromptOnlyStrategy(params.n))
        if params.is_beam_search:
            return _RequestState(request, BeamSearch(policy))
        if self._speculator and params.num_seqs == 1:
            return _RequestState(request, SpeculativeStrategy(policy))
        return _RequestState(request, SamplingStrategy(policy))

    def _add_encoder_decoder_request(
        self, request_id: int, engine_request: EncoderDecoderRequest
    ) -> _RequestState:
        """Queue a request's encoder and its first decoder pass.

        Later passes have other prompts, so the request is sized for the worst case: sequences that
        share one token and fill the context. Its keys and values depend on the encoder's input, so
        it stays out of the prefix cache.
        """
        assert self._encoder_spec, "This model has no encoder."
        prompt, strategy = next(engine_request.passes)
        request = SchedulerRequest(
            request_id,
            prompt[:1],
            self._encoder_spec.max_decoder_len,
            engine_request.num_seqs,
            cache_salt=None,
            num_encoder_stages=self._encoder_spec.num_stages,
            num_cross_attn_blocks=count_blocks(self._encoder_spec.num_positions),
            encoder_features=engine_request.features,
        )
        self.scheduler.add_request(request)
        request.sequences[0].token_ids = list(prompt)
        return _RequestState(request, strategy, engine_request.passes)

    def _propose_drafts(self) -> None:
        if not self._speculator:
            return
        running, strategies = self.scheduler.running, {}
        accepts_drafts = self.scheduler.accepts_drafts
        for request in running:
            request.draft_token_ids = []
            state = self._states[request.id]
            if isinstance(state.strategy, SpeculativeStrategy) and accepts_drafts:
                strategies[request] = state.strategy
        self._speculator.propose(running, strategies)

    def _make_sampling_rows(self, scheduled: ScheduledRequest) -> list[SamplingRow]:
        """Return a request's sampling metadata, each with its row in the batch's logits."""
        state, first_row = self._states[scheduled.request.id], scheduled.first_logits_row
        if isinstance(state.strategy, SpeculativeStrategy):
            # The scheduler may have shortened the draft.
            state.strategy.truncate_draft(len(state.request.draft_token_ids))
        try:
            return [(first_row + row, each) for row, each in state.strategy.make_sampling_rows()]
        except GrammarError as error:
            state.grammar_error = (
                f"Generation cannot continue under the request's grammar or schema: {error}. "
                "Simplify it."
            )
            return []

    def _update_request(
        self, scheduled: ScheduledRequest, sampler_outputs: list[SamplerOutput]
    ) -> RequestOutput | None:
        """Record a request's part of a step. The outputs for its prompt's tokens come first."""
        if num_scored := scheduled.num_scored_tokens:
            request_id, scored = scheduled.request.id, sampler_outputs[:num_scored]
            if not all(output.token_ids for output in scored):
                self.abort(request_id)
                error = "The model's logits for the prompt are not finite."
                return RequestOutput(request_id, (), True, error=error)
            self._scorers[request_id].advance(scored)
            sampler_outputs = sampler_outputs[num_scored:]
        if scheduled.needs_logits:
            return self._advance(scheduled, sampler_outputs)
        self.scheduler.update_from_output(scheduled, [])  # A partial prefill commits its blocks.
        return None

    def _advance(
        self, scheduled: ScheduledRequest, sampler_outputs: list[SamplerOutput]
    ) -> RequestOutput | None:
        """Give a request's strategy its new tokens, and tell the scheduler what continues."""
        request, state = scheduled.request, self._states[scheduled.request.id]
        state.prefilled_at = state.prefilled_at or time.monotonic()
        error, result = state.grammar_error, None
        if request.draft_token_ids:
            # A row after a draft token is no reason to fail, since the output may never reach it.
            sampler_outputs[1:] = takewhile(lambda output: output.token_ids, sampler_outputs[1:])
        if not all(output.token_ids for output in sampler_outputs):
            error = "The model produced no allowed token with a finite score."
        branches, completions = ([], []) if error else state.strategy.advance(sampler_outputs)

        if state.decoder_passes is None:  # This is a text request, which has only one pass.
            request.num_seqs = state.strategy.num_seqs
        elif not branches and not error:
            try:
                prompt, state.strategy = next(state.decoder_passes)
            except StopIteration as last_pass:
                result = last_pass.value
            else:
                self.scheduler.restart(scheduled, prompt)
                return None

        self.scheduler.update_from_output(scheduled, branches)
        finished, scorer = not branches, self._scorers.get(request.id)
        if finished:
            del self._states[request.id]
            self._scorers.pop(request.id, None)
        elif not completions:
            return None
        return RequestOutput(
            request.id,
            completions,
            finished,
            request.num_cached_tokens,
            error,
            result,
            is_client_error=state.grammar_error is not None,
            prompt_logprobs=scorer.scores if scorer else (),
            prefilled_at=state.prefilled_at,
        )
