"""One replica, kept alive: started, watched, restarted, or given up on."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from berth.config.settings import ServerConfig
from berth.controller.engine_client import EngineClient
from berth.controller.engine_log import EngineLog
from berth.controller.ports import reserve_port
from berth.controller.process import ProcessTree, run_supervised
from berth.controller.watchdog import wait_until_stalled
from berth.engines import ADAPTERS
from berth.engines.base import errors
from berth.engines.base.adapter import Endpoint
from berth.errors import InputError
from berth.planner.plan import ReplicaPlan

ReplicaState = Literal["starting", "ready", "restarting", "failed", "stopped"]

_FIRST_DELAY_SECONDS = 0.25
_MOST_DELAY_SECONDS = 30
_STEADY_SECONDS = 60  # of being up, after which earlier failures are forgotten
_MOST_FIRST_STARTS = 3
_MOST_BARREN_RUNS = 6  # in a row, with no request answered
_MOST_PORT_CLASHES = 5
_PROGRESS_SECONDS = 15
_PROBE_SECONDS = 5
_TAIL_LINES = 20
_BLINDING_FLAGS = ("--disable-log-stats", "--no-slots")  # only answers then show progress


@dataclass(frozen=True)
class ReplicaContext:
    service: ServerConfig
    environ: Mapping[str, str]
    report: Callable[[str], None]
    on_change: Callable[[], None]
    is_stopping: Callable[[], bool]


@dataclass(frozen=True)
class ReplicaFailure:
    what: str
    cause: str | None
    log_tail: tuple[str, ...]
    bad_input: bool = False  # the model's files are at fault, so no other start would do better
    port_taken: bool = False

    def __str__(self) -> str:
        return f"{self.what}." + (f" Likely cause: {self.cause}." if self.cause else "")


class LocalReplica:
    """Only `keep_alive` changes its state."""

    def __init__(
        self,
        title: str,
        plan: ReplicaPlan,
        around: ReplicaContext,
        locks: Sequence[asyncio.Lock] = (),
    ) -> None:
        """`locks` are held while it starts."""
        self.title = title
        self.plan = plan
        self.adapter = ADAPTERS[plan.device_backend.install.engine]
        self._around = around
        self._locks = locks
        self._tree: ProcessTree | None = None
        self.state: ReplicaState = "starting"
        self.client: EngineClient | None = None  # while it is ready
        self.answering = True
        self.description = ""  # once it has been ready
        self.failure: ReplicaFailure | None = None  # the latest
        self.restarts = 0
        self.node_info: Mapping[str, str] = {}

    @property
    def pid(self) -> int | None:
        return self._tree.command_pid() if self._tree else None

    async def keep_alive(self) -> None:
        """Returns when it has failed for good."""
        setbacks = barren = clashes = 0
        try:
            while True:
                failure, up_seconds, answered = await self._run_once()
                self.failure, steady = failure, up_seconds > _STEADY_SECONDS
                if self._around.is_stopping():
                    return
                if failure.port_taken and (clashes := clashes + 1) <= _MOST_PORT_CLASHES:
                    self._around.report(f"{self.title} found its port taken, and gets another.")
                    continue
                setbacks = 0 if steady else setbacks + 1
                barren = 0 if steady or answered else barren + 1
                clashes = 0 if up_seconds else clashes
                most = _MOST_BARREN_RUNS if self.description else _MOST_FIRST_STARTS
                if barren >= most or (failure.bad_input and not self.description):
                    self._become("failed")
                    return
                delay = min(_MOST_DELAY_SECONDS, _FIRST_DELAY_SECONDS * 2 ** min(setbacks, 16))
                self._become("restarting")
                self._around.report(f"{self.title} {failure.what}. It restarts in {delay:g} s.")
                await asyncio.sleep(delay)
                self.restarts += 1
        finally:
            if self.state != "failed":
                self._become("stopped")

    def _become(self, state: ReplicaState) -> None:
        self.state = state
        self._around.on_change()

    def _note_answering(self, answering: bool) -> None:
        if answering != self.answering:
            self.answering = answering
            self._around.on_change()

    async def _run_once(self) -> tuple[ReplicaFailure, float, bool]:
        """How it ended, for how long it was ready, and whether it answered any request."""
        plan, problem, up_seconds = self.plan, None, 0.0
        async with contextlib.AsyncExitStack() as turn, contextlib.AsyncExitStack() as running:
            for lock in self._locks:
                await turn.enter_async_context(lock)
            binding = Endpoint(running.enter_context(reserve_port()), secrets.token_urlsafe())
            log = EngineLog(self.title, binding.key, self._around.report)
            command = [*plan.command, "--port", str(binding.port)]
            environ = {
                **self._around.environ,
                **plan.env,
                self.adapter.api_key_variable: binding.key,
            }
            try:
                tree = await running.enter_async_context(
                    run_supervised(
                        command, environ, plan.cpus, log.add, doubled=bool(plan.placement_group)
                    )
                )
            except OSError as error:
                return (
                    ReplicaFailure(f"could not be started ({error.strerror})", None, ()),
                    0,
                    False,
                )
            client = EngineClient(self.adapter.dialect, binding)
            running.push_async_callback(client.close)  # first, so that its requests move at once
            self._tree = tree
            try:
                if (
                    not (problem := await self._until_ready(client, tree, log, binding))
                    and self.client
                ):
                    await turn.aclose()
                    ready_at = time.monotonic()
                    problem = await self._until_over(client, tree)
                    up_seconds = time.monotonic() - ready_at
            finally:
                self.client = None
                if self.state == "ready":
                    self._become("restarting")
        self._tree = None
        return (
            self._post_mortem(problem, tree.exited.result(), log, up_seconds),
            up_seconds,
            bool(client.received),
        )

    def _post_mortem(
        self, problem: str | None, status: int, log: EngineLog, up_seconds: float
    ) -> ReplicaFailure:
        lines = log.lines()
        clashed = not up_seconds and any(map(errors.PORT_TAKEN.search, lines))
        refused = self.adapter.name == "builtin" and status == InputError.exit_status
        cause = errors.likely_cause(self.plan, status, lines)
        what = problem or errors.describe_exit(status)
        return ReplicaFailure(
            what, cause, tuple(lines[-_TAIL_LINES:]), refused and not clashed, clashed
        )

    async def _until_ready(
        self, client: EngineClient, tree: ProcessTree, log: EngineLog, binding: Endpoint
    ) -> str | None:
        """Returns what went wrong, unless it became ready or exited."""
        started = reported = time.monotonic()
        while not tree.exited.done():
            health = await client.probe("/health", _PROBE_SECONDS, keyed=False)
            if health and health[0] == 200 and await _is_ours(client, tree, binding):
                self.description = self.adapter.describe(self.plan, health[1])
                self.client, self.answering = client, True
                self._around.report(
                    f"{self.title} is ready, after {time.monotonic() - started:.1f} s."
                )
                self._become("ready")
                return None
            now = time.monotonic()
            if now - log.last_heard > (limit := self._around.service.start_seconds):
                return f"was silent for {limit:g} s without becoming ready (--start-seconds)"
            if now - reported > _PROGRESS_SECONDS:
                self._around.report(f"{self.title} is still loading, after {now - started:.0f} s.")
                reported = now
            await asyncio.wait([tree.exited], timeout=min(1, 0.05 + (now - started) / 50))
        return None

    async def _until_over(self, client: EngineClient, tree: ProcessTree) -> str | None:
        patience = self._around.service.stall_seconds
        if self.plan.flags.find(*_BLINDING_FLAGS):
            patience *= 10
        watching = asyncio.ensure_future(
            wait_until_stalled(client, self.adapter.dialect, tree, patience, self._note_answering)
        )
        try:
            endings: list[asyncio.Future[Any]] = [watching, tree.exited]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
        if tree.exited.done():
            return None
        return f"had work and produced nothing for {watching.result():.0f} s (--stall-seconds)"


async def _is_ours(client: EngineClient, tree: ProcessTree, binding: Endpoint) -> bool:
    """Another program may have taken the port. An engine in a container is known by its key."""
    if tree.listens_on(binding.port):
        return True
    statuses = []
    for keyed in (False, True):
        answer = await client.probe("/v1/completions", _PROBE_SECONDS, keyed=keyed, body=b"[]")
        statuses.append(answer and answer[0])
        if statuses[0] != 401:
            return False
    return statuses[1] not in (None, 401)
