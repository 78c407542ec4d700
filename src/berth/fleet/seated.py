"""What the gateway needs of a replica, whether it runs here or on another node."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from berth.api.backend import AnyRequest, Reply
from berth.engines.dialects.dialect import Translation
from berth.fleet.replica import Failure, State
from berth.planner.plan import ReplicaPlan


class Client(Protocol):
    """For one run of an engine."""

    def generate(
        self, request: AnyRequest, asked: Translation
    ) -> AbstractAsyncContextManager[Reply]: ...

    async def closed_within(self, seconds: float) -> None: ...


class Seated(Protocol):
    title: str
    plan: ReplicaPlan
    state: State
    answering: bool
    description: str
    failure: Failure | None
    restarts: int
    whereabouts: Mapping[str, str]  # its node, on a cluster

    @property
    def client(self) -> Client | None:
        """While it is ready."""

    @property
    def pid(self) -> int | None: ...
