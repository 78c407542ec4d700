"""What /metrics gives Prometheus."""

import collections
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from berth.controller.pool import ReplicaPool

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
# Answers are passed on unparsed. Within a JSON string these quotes would be escaped.
_USAGE = re.compile(rb'"(prompt|completion|cached)_tokens": ?([0-9]{1,12})')
_TOTALS = ("requests", "errors", "prompt_tokens", "completion_tokens", "cached_tokens")


def _usage(data: bytes) -> dict[str, int]:
    if (start := data.rfind(b'"usage"')) < 0:
        return {}
    return {kind.decode(): int(count) for kind, count in _USAGE.findall(data, start)}


class Metrics(Collector):
    def __init__(self, rotations: Callable[[], Sequence[ReplicaPool]]) -> None:
        self._rotations = rotations
        self._totals: dict[str, collections.Counter[str]] = defaultdict(collections.Counter)
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._requests = Counter(
            "berth_requests", "Requests, by HTTP status.", ["model", "status"], registry=registry
        )
        self._tokens = Counter(
            "berth_tokens",
            "Tokens in answers that report usage.",
            ["model", "kind"],
            registry=registry,
        )
        self._seconds, self._first_seconds = (
            Histogram(
                f"berth_{name}_seconds", about, ["model"], buckets=_SECONDS, registry=registry
            )
            for name, about in (("request", "Whole requests."), ("first_event", "Of streams."))
        )

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def totals(self, model: str) -> dict[str, int]:
        """A stream counts a token for each event, until its usage says better."""
        return {key: self._totals[model][key] for key in _TOTALS}

    def count(self, model: str, status: int, started: float) -> None:
        self._totals[model].update(requests=1, errors=int(status >= 400 and status != 499))
        self._requests.labels(model, status).inc()
        self._seconds.labels(model).observe(time.monotonic() - started)

    def watch(
        self, model: str, body: bytes | AsyncIterator[bytes], started: float
    ) -> bytes | AsyncIterator[bytes]:
        if isinstance(body, bytes):
            self._count_usage(model, _usage(body))
            return body
        self._first_seconds.labels(model).observe(time.monotonic() - started)
        return self._watch_stream(model, body)

    async def _watch_stream(self, model: str, events: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        totals, guessed, last = self._totals[model], 0, dict[str, int]()
        async for data in events:
            if usage := _usage(data):  # some servers give the sum so far in every event
                last, more = usage, max(0, usage.get("completion", 0) - guessed)
            else:
                more = data.count(b"data: {")
            guessed += more
            totals["completion_tokens"] += more
            yield data
        self._count_usage(model, last, guessed)

    def _count_usage(self, model: str, usage: dict[str, int], guessed: int = 0) -> None:
        for kind, count in usage.items():
            self._tokens.labels(model, kind).inc(count)
            self._totals[model][f"{kind}_tokens"] += count - guessed * (kind == "completion")

    def collect(self) -> Iterator[Metric]:
        labels = ["model", "replica"]
        queued = GaugeMetricFamily("berth_queued", "Requests that wait.", labels=["model"])
        ready = GaugeMetricFamily("berth_replica_ready", "1 while in rotation.", labels=labels)
        in_flight = GaugeMetricFamily("berth_replica_in_flight", "Requests.", labels=labels)
        served = CounterMetricFamily("berth_replica_served", "Requests answered.", labels=labels)
        restarts = CounterMetricFamily("berth_replica_restarts", "Restarts.", labels=labels)
        for rotation in self._rotations():
            queued.add_metric([rotation.name], len(rotation.queue))
            for member in rotation.replicas:
                own = [rotation.name, str(member.number)]
                ready.add_metric(own, member.replica.state == "ready")
                in_flight.add_metric(own, member.in_flight)
                served.add_metric(own, member.served)
                restarts.add_metric(own, member.replica.restarts)
        yield from (queued, ready, in_flight, served, restarts)
