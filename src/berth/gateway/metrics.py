"""The gateway's Prometheus metrics, and the per-model totals that `/status` reports."""

import collections
import re
import time
from collections.abc import AsyncIterator, Iterator
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from berth.controller.manager import ModelManager

CLIENT_CLOSED_STATUS = 499  # nginx's status for a client that disconnected before the response
_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)  # in seconds
_TOTALS = ("requests", "errors", "prompt_tokens", "completion_tokens", "cached_tokens")
# Replies pass through unparsed, and decoding every chunk only to count tokens would undo that.
# Generated text cannot match this pattern, because quotes inside a JSON string are escaped.
_TOKEN_COUNT = re.compile(rb'"(prompt|completion|cached)_tokens": ?([0-9]{1,12})')


def _find_usage(data: bytes) -> dict[str, int]:
    """Return the token counts, by kind, of the last `usage` object in OpenAI-format bytes."""
    if (start := data.rfind(b'"usage"')) < 0:
        return {}
    return {kind.decode(): int(count) for kind, count in _TOKEN_COUNT.findall(data, start)}


class Metrics(Collector):
    """Counts requests and tokens as they pass, and reads the replicas' state at each scrape."""

    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self._totals = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        counter = partial(Counter, registry=registry)
        histogram = partial(Histogram, labelnames=["model"], buckets=_BUCKETS, registry=registry)
        requests = counter(
            "berth_requests", "Requests by HTTP status; 499 is a disconnect.", ["model", "status"]
        )
        tokens = counter(
            "berth_tokens", "Prompt, completion and cached tokens in replies.", ["model", "kind"]
        )
        request_seconds = histogram(
            "berth_request_seconds", "Time from a request's arrival to the end of its response."
        )
        first_event_seconds = histogram(
            "berth_first_event_seconds",
            "Time from a streaming request's arrival to its first event.",
        )
        # Each of these takes the values of the labels. The library's own lookup is much slower.
        self._requests, self._tokens = cache(requests.labels), cache(tokens.labels)
        self._request_seconds = cache(request_seconds.labels)
        self._first_event_seconds = cache(first_event_seconds.labels)

    def render(self) -> bytes:
        """Return every metric in Prometheus's text format."""
        return generate_latest(self._registry)

    def get_totals(self, model: str) -> dict[str, int]:
        """Return a model's request and token counts, with estimates for its running streams."""
        return {key: self._totals[model][key] for key in _TOTALS}

    def observe_request(self, model: str, status: int, start_time: float) -> None:
        """Record that a request has ended."""
        is_error = status >= 400 and status != CLIENT_CLOSED_STATUS
        self._totals[model].update(requests=1, errors=int(is_error))
        self._requests(model, status).inc()
        self._request_seconds(model).observe(time.monotonic() - start_time)

    def observe_body(
        self, model: str, body: bytes | AsyncIterator[bytes], start_time: float
    ) -> bytes | AsyncIterator[bytes]:
        """Return the same body, counting its tokens. Call this once the first event has arrived."""
        if isinstance(body, bytes):
            self._add_usage(model, _find_usage(body))
            return body
        self._first_event_seconds(model).observe(time.monotonic() - start_time)
        return self._observe_stream(model, body)

    async def _observe_stream(self, model: str, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Estimate one token for each event, so that the totals move while a stream runs."""
        totals, estimated_tokens, last_usage = self._totals[model], 0, dict[str, int]()
        async for data in body:
            # Some engines report a running total in every event.
            if b'"usage"' in data and (usage := _find_usage(data)):
                last_usage = usage
                new_tokens = max(0, usage.get("completion", 0) - estimated_tokens)
            else:
                new_tokens = data.count(b"data: {")
            estimated_tokens += new_tokens
            totals["completion_tokens"] += new_tokens
            yield data
        if "completion" in last_usage:  # the engine's count replaces the estimate
            totals["completion_tokens"] -= estimated_tokens
        self._add_usage(model, last_usage)

    def _add_usage(self, model: str, usage: dict[str, int]) -> None:
        for kind, count in usage.items():
            self._tokens(model, kind).inc(count)
            self._totals[model][f"{kind}_tokens"] += count

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that are read from the replica pools. Each scrape calls this."""
        gauge = partial(GaugeMetricFamily, labels=["model", "replica"])
        counter = partial(CounterMetricFamily, labels=["model", "replica"])
        queued = gauge("berth_queued", "Requests that are waiting for a replica.", labels=["model"])
        ready = gauge("berth_replica_ready", "1 if the replica can take requests, or else 0.")
        in_flight = gauge("berth_replica_in_flight", "Requests that the replica is running.")
        served = counter("berth_replica_served", "Requests that the replica has completed.")
        restarts = counter("berth_replica_restarts", "Times that the replica's engine restarted.")
        for model in self._manager.list():
            queued.add_metric([model.name], len(model.pool.queue))
            for entry in model.pool.replicas:
                labels = [model.name, str(entry.number)]
                ready.add_metric(labels, entry.replica.state == "ready")
                in_flight.add_metric(labels, entry.num_requests)
                served.add_metric(labels, entry.served)
                restarts.add_metric(labels, entry.replica.restarts)
        yield from (queued, ready, in_flight, served, restarts)
