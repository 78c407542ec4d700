"""The step loop's body: schedule, execute, decode. One thread at a time may use an Engine."""

from berth.inference.cache.paged import PagedCache
from berth.inference.decoding.beams import BeamSearch
from berth.inference.decoding.decoder import Decoder
from berth.inference.decoding.hypothesis import Rules
from berth.inference.decoding.job import Job, Progress
from berth.inference.decoding.sampling import Sampler
from berth.inference.scheduler import Request, Scheduler
from berth.inference.step import Executor, Query

# Enough rows to make weights cheap to stream, few enough that a prompt chunk is a short pause.
STEP_ROWS = 256
MAX_SEQUENCES = 192


class Engine:
    def __init__(self, executor: Executor, cache_blocks: int, step_rows: int = STEP_ROWS) -> None:
        self._executor = executor
        cache = PagedCache(dict.fromkeys(executor.cache_kinds, cache_blocks))
        self.scheduler = Scheduler(cache, step_rows, min(MAX_SEQUENCES, step_rows - 1))
        self._jobs: dict[int, tuple[Request, Decoder]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def add(self, job_id: int, job: Job) -> None:
        options = job.options
        request = Request(job_id, job.prompt, options.max_tokens, options.width, job.salt)
        self.scheduler.add(request)
        rules = Rules(options, job.prompt, job.spell)
        self._jobs[job_id] = request, BeamSearch(rules) if options.searches else Sampler(rules)

    def cancel(self, job_id: int) -> None:
        if job := self._jobs.pop(job_id, None):
            self.scheduler.remove(job[0])

    def step(self) -> list[Progress]:
        step, scheduled = self.scheduler.schedule()
        queries: list[tuple[int, Query]] = []
        spans = []
        for work in scheduled:
            start = len(queries)
            if work.decodes:
                _, decoder = self._jobs[work.request.id]
                queries += [(work.first_output + i, query) for i, query in decoder.queries()]
            spans.append(slice(start, len(queries)))
        answers = self._executor.run(step, queries)

        progress = []
        for work, span in zip(scheduled, spans, strict=True):
            if not work.decodes:
                self.scheduler.complete(work, [])
                continue
            request, decoder = self._jobs[work.request.id]
            if all(candidates.tokens for candidates in answers[span]):
                (branches, updates), error = decoder.advance(answers[span]), None
            else:
                branches, updates, error = [], [], "The model gave no token a finite score."
            self.scheduler.complete(work, branches)
            request.width = decoder.width
            if not branches:
                del self._jobs[request.id]
            if updates or not branches:
                progress.append(
                    Progress(request.id, updates, not branches, request.cached_tokens, error)
                )
        return progress
