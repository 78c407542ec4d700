"""One model's replicas, and the queue of requests that wait until one has room."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from berth.controller.balancing import Candidate, PrefixAffinity, choose_replica
from berth.controller.handle import ReplicaClient, ReplicaHandle
from berth.protocol.errors import ApiError

# A replica that drops a request has probably died, which `LocalReplica` takes a moment to detect.
SUSPECT_SECONDS = 4
DEFAULT_READY_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 3


@dataclass(eq=False)
class PoolEntry:
    """A pool's entry for one replica, with the load that the pool has given it.

    Attributes:
        num_seqs: The sequences in the requests in flight, counting each beam and each choice.
        recently_failed_client: The replica's client, for a few seconds after it drops a request.
            A restarted engine has a new client, and so is not avoided.
    """

    replica: ReplicaHandle
    number: int
    num_requests: int = 0  # in flight
    num_seqs: int = 0
    served: int = 0
    last_chosen: int = 0
    recently_failed_client: ReplicaClient | None = None


@dataclass(eq=False)
class PendingRequest:
    """What the pool needs to know about a request in order to choose its replica."""

    prefix_keys: list[int]
    num_seqs: int
    failed_on: ReplicaClient | None = None  # where the first attempt failed, if this is a retry
    granted: "asyncio.Future[tuple[PoolEntry, ReplicaClient]]" = field(init=False)


class ReplicaPool:
    """Assigns requests to replicas in order of arrival, and queues them while all are full.

    A replica is full at `max_num_seqs` requests, however many sequences they have. The engine's
    scheduler limits the sequences.
    """

    def __init__(self, name: str, replicas: Sequence[ReplicaHandle], max_queue: int) -> None:
        self.name = name
        self.replicas: list[PoolEntry] = []
        self.queue: list[PendingRequest] = []
        # How long a request waits while no replica is ready, as during a restart.
        self.ready_timeout_seconds: float = DEFAULT_READY_TIMEOUT_SECONDS
        self._max_queue = max_queue
        self._affinity = PrefixAffinity()
        self._replica_numbers = itertools.count(1)
        self._grant_numbers = itertools.count(1)
        self._has_been_ready = False
        self._ready_at_last_dispatch = False
        self._last_ready_time = 0.0
        for replica in replicas:
            self.add(replica)

    def add(self, replica: ReplicaHandle) -> None:
        self.replicas.append(PoolEntry(replica, next(self._replica_numbers)))

    def remove(self, replica: ReplicaHandle) -> None:
        """Stop sending requests to a replica. Those in flight continue."""
        self.replicas = [entry for entry in self.replicas if entry.replica is not replica]

    @property
    def is_ready(self) -> bool:
        return any(entry.replica.client for entry in self.replicas)

    @property
    def is_available(self) -> bool:
        """Whether a request would be served. On Ray, that includes a pool scaled to zero."""
        return self.is_ready

    @property
    def has_been_ready(self) -> bool:
        return self._has_been_ready

    @property
    def has_failed(self) -> bool:
        """Whether no replica is running or will be restarted."""
        return all(entry.replica.state in ("failed", "stopped") for entry in self.replicas)

    def has_other_replica(self, client: ReplicaClient) -> bool:
        """Whether a replica is ready other than the one that `client` talks to."""
        return any(entry.replica.client not in (None, client) for entry in self.replicas)

    def unavailable_error(self) -> ApiError:
        if self.has_failed:
            message = f"Every replica of model {self.name!r} has failed. See /status for the cause."
            return ApiError(message, status=503, code="model_failed")
        message = f"Model {self.name!r} has no replica ready. Try again shortly."
        return ApiError(message, status=503, code="not_ready", retry_after_seconds=5)

    @contextlib.asynccontextmanager
    async def acquire(
        self, request: PendingRequest
    ) -> AsyncIterator[tuple[PoolEntry, ReplicaClient]]:
        """Wait for room on a replica, and hold it until the context exits. A retry goes first."""
        if not self.has_been_ready:
            raise self.unavailable_error()
        granted = request.granted = asyncio.get_running_loop().create_future()
        self.queue.insert(0 if request.failed_on else len(self.queue), request)
        try:
            self.dispatch()
            if not granted.done():
                await self._wait_in_queue(request)
            yield granted.result()
        finally:
            if not granted.done():
                self.queue.remove(request)
            elif not granted.exception():
                entry, _ = granted.result()
                entry.num_requests -= 1
                entry.num_seqs -= request.num_seqs
                self.dispatch()

    async def _wait_in_queue(self, request: PendingRequest) -> None:
        if not request.failed_on and len(self.queue) > self._max_queue:
            message = (
                f"Model {self.name!r} is busy, and {self._max_queue} requests are already waiting "
                "(--max-queue). Try again shortly."
            )
            raise ApiError(message, status=429, code="overloaded", retry_after_seconds=1)
        arrived = time.monotonic()
        while True:
            await asyncio.wait([request.granted], timeout=_POLL_SECONDS)
            if request.granted.done():
                return
            unready_seconds = time.monotonic() - max(arrived, self._last_ready_time)
            if not self.is_ready and unready_seconds > self.ready_timeout_seconds:
                raise self.unavailable_error()

    def mark_suspect(self, entry: PoolEntry) -> None:
        """Avoid a replica for a few seconds, because it has dropped a request."""

        def clear() -> None:
            entry.recently_failed_client = None
            self.dispatch()

        if entry.recently_failed_client is None:
            entry.recently_failed_client = entry.replica.client
            asyncio.get_running_loop().call_later(SUSPECT_SECONDS, clear)

    def dispatch(self) -> None:
        """Assign queued requests to replicas. Call this whenever a replica's state changes."""
        if self._ready_at_last_dispatch:
            self._last_ready_time = time.monotonic()
        self._ready_at_last_dispatch = self.is_ready
        self._has_been_ready |= self._ready_at_last_dispatch
        if self.queue and self.has_failed:
            for request in self.queue:
                request.granted.set_exception(self.unavailable_error())
            self.queue.clear()
        while self.queue and (candidates := self._find_candidates(self.queue[0])):
            request = self.queue.pop(0)
            preferred_replica = self._affinity.find(request.prefix_keys)
            number = choose_replica(candidates, preferred_replica, request.num_seqs)
            self._affinity.record(request.prefix_keys, number)
            entry = next(entry for entry in self.replicas if entry.number == number)
            entry.num_requests += 1
            entry.num_seqs += request.num_seqs
            entry.last_chosen = next(self._grant_numbers)
            assert entry.replica.client
            request.granted.set_result((entry, entry.replica.client))

    def _find_candidates(self, request: PendingRequest) -> list[Candidate]:
        ready = [e for e in self.replicas if e.replica.client]
        # Avoid the replica that this request failed on, then those that have recently failed, then
        # unresponsive ones. A filter that would leave no replica is skipped.
        ready = [e for e in ready if e.replica.client is not request.failed_on] or ready
        ready = [e for e in ready if e.replica.client is not e.recently_failed_client] or ready
        ready = [e for e in ready if e.replica.responsive] or ready
        return [
            Candidate(e.number, e.num_seqs, max(1, e.replica.plan.kv_tokens), e.last_chosen)
            for e in ready
            if e.num_requests < e.replica.plan.max_num_seqs  # This limits requests, not sequences.
        ]
