"""One model's replicas, and the requests that wait for them."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from berth.api.errors import ApiError
from berth.fleet.replica import Replica
from berth.fleet.upstream import EngineClient
from berth.gateway.affinity import Homes
from berth.gateway.policy import Candidate, choose

_RESTART_WAIT_SECONDS = 30  # for a request that finds no replica ready


@dataclass(eq=False)
class Member:
    replica: Replica
    in_flight: int = 0
    sequences: int = 0
    served: int = 0
    last_chosen: int = 0
    lost: EngineClient | None = None  # the run of its engine that last dropped a request


@dataclass(eq=False)
class Ticket:
    keys: list[int]
    sequences: int
    failed_on: EngineClient | None = None
    granted: "asyncio.Future[tuple[Member, EngineClient]]" = field(init=False)


class Rotation:
    def __init__(self, name: str, replicas: Sequence[Replica], max_queue: int) -> None:
        self.name = name
        self.members = [Member(replica) for replica in replicas]
        self.queue: list[Ticket] = []
        self._max_queue = max_queue
        self._homes = Homes()
        self._was_ready = False
        self._last_ready = 0.0
        self._turns = itertools.count(1)

    @property
    def is_ready(self) -> bool:
        return any(member.replica.client for member in self.members)

    @property
    def has_been_ready(self) -> bool:
        return any(member.replica.description for member in self.members)

    @property
    def has_failed(self) -> bool:
        return all(member.replica.state in ("failed", "stopped") for member in self.members)

    def has_other_than(self, client: EngineClient) -> bool:
        return any(member.replica.client not in (None, client) for member in self.members)

    def unavailable(self) -> ApiError:
        if self.has_failed:
            message = f"{self.name} has no replica left; /status says why."
            return ApiError(message, status=503, code="model_failed")
        message = f"{self.name} has no replica ready yet; try again shortly."
        return ApiError(message, status=503, code="not_ready", retry_seconds=5)

    @contextlib.asynccontextmanager
    async def slot(self, ticket: Ticket) -> AsyncIterator[tuple[Member, EngineClient]]:
        """Waits its turn. A second attempt goes to the front."""
        if not self.has_been_ready:
            raise self.unavailable()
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
                    f"{self.name} is busy, and {self._max_queue} requests are waiting already."
                )
                raise ApiError(message, status=429, code="overloaded", retry_seconds=1)
            while not ticket.granted.done():
                await asyncio.wait([ticket.granted], timeout=_RESTART_WAIT_SECONDS / 10)
                waited = time.monotonic() - max(arrived, self._last_ready)
                if (
                    not ticket.granted.done()
                    and not self.is_ready
                    and waited > _RESTART_WAIT_SECONDS
                ):
                    raise self.unavailable()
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
        if self.queue and self.has_failed:
            for ticket in self.queue:
                ticket.granted.set_exception(self.unavailable())
            self.queue.clear()
        while self.queue and (candidates := self._candidates(self.queue[0])):
            ticket = self.queue.pop(0)
            index = choose(candidates, self._homes.find(ticket.keys), ticket.sequences)
            self._homes.note(ticket.keys, index)
            member = self.members[index]
            member.in_flight += 1
            member.sequences += ticket.sequences
            member.last_chosen = next(self._turns)
            assert member.replica.client
            ticket.granted.set_result((member, member.replica.client))

    def _candidates(self, ticket: Ticket) -> list[Candidate]:
        ready = [(i, member) for i, member in enumerate(self.members) if member.replica.client]
        # Each doubt is heeded only while it leaves some replica.
        ready = [(i, m) for i, m in ready if m.replica.client is not ticket.failed_on] or ready
        ready = [(i, m) for i, m in ready if m.replica.client is not m.lost] or ready
        ready = [(i, m) for i, m in ready if m.replica.answering] or ready
        return [
            Candidate(index, m.sequences, max(1, m.replica.plan.kv_tokens), m.last_chosen)
            for index, m in ready
            if m.in_flight < m.replica.plan.slots
        ]
