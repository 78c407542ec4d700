"""What the gateway needs of a replica, whether it runs here or on another node."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from berth.controller.replica import ReplicaFailure, ReplicaState
from berth.engines.base.translate import TranslatedRequest
from berth.planner.plan import ReplicaPlan
from berth.protocol.reply import AnyRequest, Reply


class ReplicaClient(Protocol):
    """For one run of an engine."""

    def generate(
        self, request: AnyRequest, asked: TranslatedRequest
    ) -> AbstractAsyncContextManager[Reply]: ...

    async def wait_closed(self, seconds: float) -> None: ...


class ReplicaHandle(Protocol):
    title: str
    plan: ReplicaPlan
    state: ReplicaState
    answering: bool
    description: str
    failure: ReplicaFailure | None
    restarts: int
    node_info: Mapping[str, str]  # its node, on a cluster

    @property
    def client(self) -> ReplicaClient | None:
        """While it is ready."""

    @property
    def pid(self) -> int | None: ...
