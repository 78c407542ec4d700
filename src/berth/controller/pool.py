"""One model's replicas, and the requests that wait for them."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from berth.controller.balancing import Candidate, choose_replica
from berth.controller.handle import ReplicaClient, ReplicaHandle
from berth.gateway.affinity import Homes
from berth.protocol.errors import ApiError

_RESTART_WAIT_SECONDS = 30  # for a request that finds no replica ready


@dataclass(eq=False)
class ReplicaStats:
    replica: ReplicaHandle
    number: int
    in_flight: int = 0
    sequences: int = 0
    served: int = 0
    last_chosen: int = 0
    suspect: ReplicaClient | None = None  # the run of its engine that last dropped a request


@dataclass(eq=False)
class PendingRequest:
    prefix_keys: list[int]
    sequences: int
    failed_on: ReplicaClient | None = None
    granted: "asyncio.Future[tuple[ReplicaStats, ReplicaClient]]" = field(init=False)


class ReplicaPool:
    def __init__(self, name: str, replicas: Sequence[ReplicaHandle], max_queue: int) -> None:
        self.name = name
        self.replicas: list[ReplicaStats] = []
        self.patience_seconds: float = _RESTART_WAIT_SECONDS
        self._numbers = itertools.count(1)
        self._had_ready = False
        self.queue: list[PendingRequest] = []
        self._max_queue = max_queue
        self._homes = Homes()
        self._was_ready = False
        self._last_ready = 0.0
        self._turns = itertools.count(1)
        for replica in replicas:
            self.add(replica)

    def add(self, replica: ReplicaHandle) -> None:
        self.replicas.append(ReplicaStats(replica, next(self._numbers)))

    def remove(self, replica: ReplicaHandle) -> None:
        """Its requests in flight go on."""
        self.replicas = [member for member in self.replicas if member.replica is not replica]

    @property
    def is_ready(self) -> bool:
        return any(member.replica.client for member in self.replicas)

    @property
    def is_available(self) -> bool:
        """Whether a request would be served."""
        return self.is_ready

    @property
    def has_been_ready(self) -> bool:
        return self._had_ready

    @property
    def has_failed(self) -> bool:
        return all(member.replica.state in ("failed", "stopped") for member in self.replicas)

    def has_other_replica(self, client: ReplicaClient) -> bool:
        return any(member.replica.client not in (None, client) for member in self.replicas)

    def unavailable_error(self) -> ApiError:
        if self.has_failed:
            message = f"{self.name} has no replica left; /status says why."
            return ApiError(message, status=503, code="model_failed")
        message = f"{self.name} has no replica ready yet; try again shortly."
        return ApiError(message, status=503, code="not_ready", retry_after_seconds=5)

    @contextlib.asynccontextmanager
    async def acquire(
        self, ticket: PendingRequest
    ) -> AsyncIterator[tuple[ReplicaStats, ReplicaClient]]:
        """Waits its turn. A second attempt goes to the front."""
        if not self.has_been_ready:
            raise self.unavailable_error()
        arrived = time.monotonic()
        ticket.granted = asyncio.get_running_loop().create_future()
        self.queue.insert(0 if ticket.failed_on else len(self.queue), ticket)
        try:
            self.dispatch()
            if (
                not ticket.granted.done()
                and not ticket.failed_on
                and len(self.queue) > self._max_queue
            ):
                message = (
                    f"{self.name} is busy, and {self._max_queue} requests are waiting already "
                    "(--max-queue)."
                )
                raise ApiError(message, status=429, code="overloaded", retry_after_seconds=1)
            while not ticket.granted.done():
                await asyncio.wait([ticket.granted], timeout=_RESTART_WAIT_SECONDS / 10)
                waited = time.monotonic() - max(arrived, self._last_ready)
                if (
                    not ticket.granted.done()
                    and not self.is_ready
                    and waited > self.patience_seconds
                ):
                    raise self.unavailable_error()
            yield ticket.granted.result()
        finally:
            if not ticket.granted.done():
                self.queue.remove(ticket)
            elif not ticket.granted.exception():
                member = ticket.granted.result()[0]
                member.in_flight -= 1
                member.sequences -= ticket.sequences
                self.dispatch()

    def dispatch(self) -> None:
        """To be called whenever a slot may have come free, or a replica has changed."""
        if self._was_ready:
            self._last_ready = time.monotonic()
        self._was_ready = self.is_ready
        self._had_ready |= self._was_ready
        if self.queue and self.has_failed:
            for ticket in self.queue:
                ticket.granted.set_exception(self.unavailable_error())
            self.queue.clear()
        while self.queue and (candidates := self._candidates(self.queue[0])):
            ticket = self.queue.pop(0)
            number = choose_replica(
                candidates, self._homes.find(ticket.prefix_keys), ticket.sequences
            )
            self._homes.note(ticket.prefix_keys, number)
            member = next(member for member in self.replicas if member.number == number)
            member.in_flight += 1
            member.sequences += ticket.sequences
            member.last_chosen = next(self._turns)
            assert member.replica.client
            ticket.granted.set_result((member, member.replica.client))

    def _candidates(self, ticket: PendingRequest) -> list[Candidate]:
        ready = [member for member in self.replicas if member.replica.client]
        # Each doubt is heeded only while it leaves some replica.
        ready = [m for m in ready if m.replica.client is not ticket.failed_on] or ready
        ready = [m for m in ready if m.replica.client is not m.suspect] or ready
        ready = [m for m in ready if m.replica.answering] or ready
        return [
            Candidate(m.number, m.sequences, max(1, m.replica.plan.kv_tokens), m.last_chosen)
            for m in ready
            if m.in_flight < m.replica.plan.max_num_seqs
        ]
