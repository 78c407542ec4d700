"""The interface of a replica, whether it runs on this machine or on another node."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from berth.engines.base import ReplicaPlan, TranslatedRequest
from berth.errors import BerthError, InputError
from berth.protocol.reply import AnyRequest, Reply
from berth.utils.text import sanitize_line

ReplicaState = Literal["starting", "ready", "restarting", "failed", "stopped"]


@dataclass(frozen=True)
class ReplicaFailure:
    """How an engine process ended. `str()` gives a sentence that lacks only its subject."""

    summary: str  # such as "exited with status 1"
    cause: str | None = None
    log_tail: tuple[str, ...] = ()
    is_bad_input: bool = False  # The model's files are at fault, so a restart would not help.
    is_port_conflict: bool = False

    def __str__(self) -> str:
        return f"{self.summary}." + (f" Likely cause: {self.cause}." if self.cause else "")


class ReplicaClient(ABC):
    """Sends requests to one engine process. A restarted engine has a new client.

    `EngineClient` implements this for a local replica, and `RemoteClient` for one on Ray.
    """

    def __init__(self) -> None:
        self.closed = asyncio.Event()  # set once the engine process is known to have ended

    @abstractmethod
    def send(
        self, request: AnyRequest, translated: TranslatedRequest
    ) -> contextlib.AbstractAsyncContextManager[Reply]:
        """Send a request for any task. Leaving the context cancels whatever work remains."""

    async def wait_closed(self, seconds: float) -> None:
        """Wait for `closed`, but for no longer than `seconds`."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.closed.wait(), seconds)


@dataclass(eq=False, kw_only=True)
class ReplicaStatus:
    """A replica's health, as plain data that can be sent between nodes."""

    state: ReplicaState = "starting"
    responsive: bool = True  # False while the engine does not answer the watchdog's probes
    description: str = ""  # for the start-up line; empty until the replica has been ready
    pid: int | None = None
    restarts: int = 0
    failure: ReplicaFailure | None = None  # the latest one
    node_info: Mapping[str, str] = field(default_factory=dict)  # `node` and `node_id`, on Ray


@dataclass(eq=False)
class ReplicaHandle(ReplicaStatus):
    """What a pool and the status routes know about a `LocalReplica` or a `RemoteReplica`."""

    name: str
    plan: ReplicaPlan
    client: ReplicaClient | None = None  # set only while the replica is ready


def format_failure(model_name: str, replica: ReplicaHandle) -> str:
    """Describe a replica that will not be restarted, with the end of its engine's log."""
    failure = replica.failure or ReplicaFailure("was stopped before it was ready")
    headline = sanitize_line(f"Giving up on {replica.name} of {model_name!r}, which {failure}")
    if not failure.log_tail:
        return headline
    return "\n  ".join([f"{headline} Its log ends with:", *failure.log_tail])


def startup_error(model_name: str, replica: ReplicaHandle) -> BerthError:
    """Build the error for a model whose last replica failed without ever being ready."""
    if replica.failure and replica.failure.is_bad_input and replica.failure.log_tail:
        return InputError(replica.failure.log_tail[-1].removeprefix("berth: "))
    return BerthError(format_failure(model_name, replica), code="engine_failed")
