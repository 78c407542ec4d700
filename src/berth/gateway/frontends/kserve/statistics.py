"""Per-model request counts and durations, as Triton's statistics extension reports them."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from berth.gateway.frontends.kserve.tensors import MODEL_VERSION
from berth.protocol.errors import ApiError
from berth.utils.validation import Json

_COMPUTE_PHASES = ("compute_input", "compute_infer", "compute_output")


class PhaseTimer:
    """Times the consecutive phases of one request."""

    def __init__(self) -> None:
        self.batch_size = 1
        self.phases_ns = {"queue": 0}
        self._phase_start_ns = time.perf_counter_ns()

    def end_phase(self, phase: str, queued_seconds: float = 0) -> None:
        """Record the time since the last phase ended, less the time spent in the queue."""
        now_ns, queued_ns = time.perf_counter_ns(), int(queued_seconds * 1e9)
        self.phases_ns["queue"] += queued_ns
        self.phases_ns[phase] = now_ns - self._phase_start_ns - queued_ns
        self._phase_start_ns = now_ns


class ModelStatistics:
    """The totals of one model's KServe requests."""

    def __init__(self) -> None:
        self._last_inference_ms = 0
        self._failures = Counter(count=0, ns=0)
        self._by_batch_size = defaultdict[int, Counter[str]](Counter)  # a count, and ns by phase

    @contextlib.contextmanager
    def measure(self) -> Iterator[PhaseTimer]:
        """Record one request, as a success or, if the block raises ApiError, as a failure."""
        timer = PhaseTimer()
        try:
            yield timer
        except ApiError:
            timer.end_phase("fail")
            self._failures.update(count=1, ns=sum(timer.phases_ns.values()))
            raise
        timer.end_phase("compute_output")
        self._last_inference_ms = time.time_ns() // 10**6
        # Protobuf's JSON form omits a zero, and clients then fail on the missing key.
        phases_ns = {phase: max(1, ns) for phase, ns in timer.phases_ns.items()}
        self._by_batch_size[timer.batch_size].update(phases_ns, count=1)

    def report(self, model_name: str) -> Json:
        """Return the model's entry in a statistics response."""

        def describe(totals: Counter[str], *phases: str) -> Json:
            return {phase: {"count": totals["count"], "ns": totals[phase]} for phase in phases}

        totals = sum(self._by_batch_size.values(), Counter[str]())
        totals["success"] = sum(totals[phase] for phase in ("queue", *_COMPUTE_PHASES))
        durations = describe(totals, "success", "queue", *_COMPUTE_PHASES)
        batches = sorted(self._by_batch_size.items())
        return {
            "name": model_name,
            "version": MODEL_VERSION,
            "last_inference": self._last_inference_ms,
            "inference_count": sum(size * batch["count"] for size, batch in batches),
            "execution_count": totals["count"],
            "inference_stats": durations | {"fail": dict(self._failures)},
            "batch_stats": [
                {"batch_size": size, **describe(batch, *_COMPUTE_PHASES)} for size, batch in batches
            ],
        }
