"""The step loop's body: schedule, execute, decode. One thread at a time may use an Engine."""

from berth.inference.cache.paged import PagedCache
from berth.inference.decoding.beams import BeamSearch
from berth.inference.decoding.decoder import Decoder
from berth.inference.decoding.guide import GrammarFailed
from berth.inference.decoding.hypothesis import Rules
from berth.inference.decoding.job import EncodedJob, Job, Progress
from berth.inference.decoding.sampling import Sampler, Speculator
from berth.inference.scheduler import Request, Scheduler, Work
from berth.inference.step import MAX_SEQUENCES, DeviceFull, Encoding, Executor, Query, blocks_for

# Enough rows to make weights cheap to stream, few enough that a prompt chunk is a short pause.
STEP_ROWS = 256
ACCELERATOR_STEP_ROWS = 2048
# Up to about so many rows, a step on a CPU costs less for each row that it gains.
SPECULATIVE_ROWS = 12
_DEVICE_FULL = (
    "The device ran out of memory during this request. Try again; if it happens often, stop what "
    "else uses the device, or start with a lower --kv-tokens."
)


class Engine:
    def __init__(
        self,
        executor: Executor,
        cache_blocks: int,
        step_rows: int = STEP_ROWS,
        encoding: Encoding | None = None,
        speculative_rows: int = 0,
    ) -> None:
        self._speculative_rows = speculative_rows
        self._executor = executor
        self._encoding = encoding
        cross_blocks = encoding.at_once * blocks_for(encoding.positions) if encoding else 0
        cache = PagedCache(dict.fromkeys(executor.cache_kinds, cache_blocks))
        self.scheduler = Scheduler(
            cache, step_rows, min(MAX_SEQUENCES, step_rows - 1), cross_blocks
        )
        self._jobs: dict[int, tuple[Request, Decoder]] = {}
        self._encoded: dict[int, EncodedJob] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def held_blocks(self) -> int:
        """None are, once all requests have ended. Any thread may ask."""
        pools = (*self.scheduler.cache.pools.values(), self.scheduler.cross_pool)
        return sum(pool.size - pool.available for pool in pools)

    def add(self, job_id: int, job: Job | EncodedJob) -> None:
        if isinstance(job, EncodedJob):
            self._add_encoded(job_id, job)
            return
        options = job.options
        request = Request(job_id, job.prompt, options.max_tokens, options.width, job.salt)
        self.scheduler.add(request)
        rules = Rules(options, job.prompt, job.spell)
        decoder: Decoder = BeamSearch(rules) if options.searches else Sampler(rules)
        if self._speculative_rows and options.width == 1 and not options.guide:
            decoder = Speculator(rules, job.prompt)
        self._jobs[job_id] = request, decoder

    def _add_encoded(self, job_id: int, job: EncodedJob) -> None:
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

    def _next_pass(self, work: Work) -> Progress | None:
        """None unless that was its last."""
        request = work.request
        try:
            prompt, decoder = next(self._encoded[request.id].passes)
        except StopIteration as end:
            self.scheduler.complete(work, [])
            del self._jobs[request.id], self._encoded[request.id]
            return Progress(request.id, (), True, 0, result=end.value)
        self.scheduler.start_over(work, prompt)
        self._jobs[request.id] = request, decoder
        return None

    def cancel(self, job_id: int) -> None:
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
                request.draft = decoder.drafter.guess(most) if most > 0 else []

    def step(self) -> list[Progress]:
        self._guess()
        step, scheduled = self.scheduler.schedule()
        queries: list[tuple[int, Query]] = []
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
            answers = self._executor.run(step, queries)
        except DeviceFull:
            involved = [work.request.id for work in scheduled]
            involved += [step.stage.request_id] if step.stage else []
            for job_id in involved:
                self.cancel(job_id)
            return [Progress(job_id, (), True, 0, _DEVICE_FULL) for job_id in involved]

        progress: list[Progress] = []
        for work, span in zip(scheduled, spans, strict=True):
            if not work.decodes:
                self.scheduler.complete(work, [])
                continue
            request, decoder = self._jobs[work.request.id]
            error = errors.get(request.id)
            if not all(candidates.tokens for candidates in answers[span]):
                error = "The model gave no token a finite score."
            branches, updates = ([], []) if error else decoder.advance(answers[span])
            if request.id in self._encoded and not branches and not error:
                progress += filter(None, [self._next_pass(work)])
                continue
            self.scheduler.complete(work, branches)
            if request.id not in self._encoded:
                request.width = decoder.width
            if not branches:
                del self._jobs[request.id]
                self._encoded.pop(request.id, None)
            if updates or not branches:
                progress.append(
                    Progress(request.id, updates, not branches, request.cached_tokens, error)
                )
        return progress
