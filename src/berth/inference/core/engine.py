"""The step loop's body: schedule, execute, decode. One thread at a time may use an Engine."""

from berth.inference.core.kv_cache_manager import KVCacheManager
from berth.inference.core.request import EncoderDecoderRequest, EngineRequest, RequestOutput
from berth.inference.core.scheduler import Request, ScheduledRequest, Scheduler
from berth.inference.executor_interface import (
    MAX_NUM_SEQS,
    DeviceOutOfMemory,
    EncoderSpec,
    Executor,
    SamplingMetadata,
    count_blocks,
)
from berth.inference.sampling.beam_search import BeamSearch
from berth.inference.sampling.grammar_state import GrammarFailed
from berth.inference.sampling.hypothesis import Rules
from berth.inference.sampling.sampler import Sampler, Speculator
from berth.inference.sampling.strategy import SearchStrategy

# Enough rows to make weights cheap to stream, few enough that a prompt chunk is a short pause.
STEP_ROWS = 256
ACCELERATOR_STEP_ROWS = 2048
# Up to about so many rows, a step on a CPU costs less for each row that it gains.
MAX_SPECULATIVE_BATCH_TOKENS = 12
_DEVICE_FULL = (
    "The device ran out of memory during this request. Try again; if it happens often, stop what "
    "else uses the device, or start with a lower --kv-tokens."
)


class EngineCore:
    def __init__(
        self,
        executor: Executor,
        cache_blocks: int,
        max_num_batched_tokens: int = STEP_ROWS,
        encoder_spec: EncoderSpec | None = None,
        max_speculative_batch_tokens: int = 0,
    ) -> None:
        self._speculative_rows = max_speculative_batch_tokens
        self._executor = executor
        self._encoding = encoder_spec
        cross_blocks = (
            encoder_spec.max_num_outputs * count_blocks(encoder_spec.num_positions)
            if encoder_spec
            else 0
        )
        cache = KVCacheManager(dict.fromkeys(executor.kv_cache_specs, cache_blocks))
        self.scheduler = Scheduler(
            cache,
            max_num_batched_tokens,
            min(MAX_NUM_SEQS, max_num_batched_tokens - 1),
            cross_blocks,
        )
        self._jobs: dict[int, tuple[Request, SearchStrategy]] = {}
        self._encoded: dict[int, EncoderDecoderRequest] = {}

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._jobs)

    @property
    def held_blocks(self) -> int:
        """None are, once all requests have ended. Any thread may ask."""
        pools = (*self.scheduler.kv_cache.pools.values(), self.scheduler.cross_pool)
        return sum(pool.size - pool.available for pool in pools)

    def add_request(self, job_id: int, job: EngineRequest | EncoderDecoderRequest) -> None:
        if isinstance(job, EncoderDecoderRequest):
            self._add_encoded(job_id, job)
            return
        options = job.options
        request = Request(job_id, job.prompt, options.max_tokens, options.width, job.cache_salt)
        self.scheduler.add(request)
        rules = Rules(options, job.prompt, job.spell)
        decoder: SearchStrategy = BeamSearch(rules) if options.searches else Sampler(rules)
        if self._speculative_rows and options.width == 1 and not options.guide:
            decoder = Speculator(rules, job.prompt)
        self._jobs[job_id] = request, decoder

    def _add_encoded(self, job_id: int, job: EncoderDecoderRequest) -> None:
        assert self._encoding
        stages, positions, _, context = self._encoding
        prompt, decoder = next(job.passes)
        # It is added as if from one token, since a later pass may share no more than that.
        request = Request(
            job_id, prompt[:1], context, job.width, None, stages, positions, job.features
        )
        self.scheduler.add(request)
        request.sequences[0].tokens = list(prompt)
        self._jobs[job_id], self._encoded[job_id] = (request, decoder), job

    def _next_pass(self, work: ScheduledRequest) -> RequestOutput | None:
        """None unless that was its last."""
        request = work.request
        try:
            prompt, decoder = next(self._encoded[request.id].passes)
        except StopIteration as end:
            self.scheduler.complete(work, [])
            del self._jobs[request.id], self._encoded[request.id]
            return RequestOutput(request.id, (), True, 0, result=end.value)
        self.scheduler.start_over(work, prompt)
        self._jobs[request.id] = request, decoder
        return None

    def abort(self, job_id: int) -> None:
        self._encoded.pop(job_id, None)
        if job := self._jobs.pop(job_id, None):
            self.scheduler.remove(job[0])

    def _guess(self) -> None:
        """Only with rows to spare: in a busy step, a guess costs as much as a token."""
        running = self.scheduler.running
        if not running or len(running) > self._speculative_rows // 2:
            return
        rows = sum(sequence.pending for request in running for sequence in request.sequences)
        most = (self._speculative_rows - rows) // len(running)
        for request in running:
            decoder = self._jobs[request.id][1]
            if isinstance(decoder, Speculator):
                request.draft = decoder.drafter.propose(most) if most > 0 else []

    def step(self) -> list[RequestOutput]:
        self._guess()
        step, scheduled = self.scheduler.schedule()
        queries: list[tuple[int, SamplingMetadata]] = []
        spans, errors = [], {}
        for work in scheduled:
            start = len(queries)
            if work.decodes:
                _, decoder = self._jobs[work.request.id]
                if isinstance(decoder, Speculator):
                    decoder.draft = work.request.draft
                try:
                    queries += [(work.first_output + i, query) for i, query in decoder.queries()]
                except GrammarFailed as failure:
                    errors[work.request.id] = f"The schema cannot be followed further: {failure}."
            spans.append(slice(start, len(queries)))
        try:
            answers = self._executor.execute_model(step, queries)
        except DeviceOutOfMemory:
            involved = [work.request.id for work in scheduled]
            involved += [step.encoder_stage.request_id] if step.encoder_stage else []
            for job_id in involved:
                self.abort(job_id)
            return [RequestOutput(job_id, (), True, 0, _DEVICE_FULL) for job_id in involved]

        progress: list[RequestOutput] = []
        for work, span in zip(scheduled, spans, strict=True):
            if not work.decodes:
                self.scheduler.complete(work, [])
                continue
            request, decoder = self._jobs[work.request.id]
            error = errors.get(request.id)
            if not all(candidates.token_ids for candidates in answers[span]):
                error = "The model gave no token a finite score."
            branches, updates = ([], []) if error else decoder.advance(answers[span])
            if request.id in self._encoded and not branches and not error:
                progress += filter(None, [self._next_pass(work)])
                continue
            self.scheduler.complete(work, branches)
            if request.id not in self._encoded:
                request.num_seqs = decoder.width
            if not branches:
                del self._jobs[request.id]
                self._encoded.pop(request.id, None)
            if updates or not branches:
                progress.append(
                    RequestOutput(request.id, updates, not branches, request.cached_tokens, error)
                )
        return progress
