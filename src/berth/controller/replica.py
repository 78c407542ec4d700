"""One replica on this machine: an engine process that is started, watched and restarted."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from berth.config.settings import ServerConfig
from berth.controller.engine_client import EngineClient
from berth.controller.handle import ReplicaFailure, ReplicaHandle, ReplicaState
from berth.controller.process import EngineLog, ProcessTree, run_supervised
from berth.controller.watchdog import wait_until_stalled
from berth.engines.base import Endpoint, ReplicaPlan, describe_exit
from berth.engines.registry import ADAPTERS

logger = logging.getLogger(__name__)

_MIN_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30
_STABLE_SECONDS = 60  # An engine that stays ready for this long resets the failure counts.
_MAX_INITIAL_ATTEMPTS = 3  # for a replica that has never been ready
_MAX_STARTS_WITHOUT_RESPONSE = 6
_MAX_PORT_CONFLICTS = 5
_PROGRESS_LOG_SECONDS = 15
_PROBE_SECONDS = 5
_LOG_TAIL_LINES = 20
_NO_PROGRESS_STALL_FACTOR = 10  # An engine with no progress counter gets this many times as long.

_reserved_ports: set[int] = set()


@dataclass(frozen=True)
class ReplicaContext:
    """What a replica needs from its owner."""

    config: ServerConfig
    environ: Mapping[str, str]  # The engine inherits these variables.
    on_change: Callable[[], None]  # called when a replica's `state` or `responsive` changes
    is_stopping: Callable[[], bool]  # While this is true, an engine that exits is not restarted.
    gpu_locks: Mapping[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))


class _EngineOutcome(NamedTuple):
    """How one engine process ended, and what it did before that."""

    failure: ReplicaFailure
    ready_seconds: float = 0
    has_responded: bool = False


class LocalReplica(ReplicaHandle):
    """A replica whose engine is a child process. Only `run` changes its state."""

    def __init__(self, name: str, plan: ReplicaPlan, context: ReplicaContext) -> None:
        super().__init__(name, plan)
        self._adapter = ADAPTERS[plan.engine]
        self._context = context
        self.has_been_ready = False

    async def run(self) -> None:
        """Keep the engine running, with exponential backoff, until it has failed for good.

        To stop the replica, cancel this. It returns only when every process has exited.
        """
        consecutive_failures = starts_without_response = port_conflicts = 0
        try:
            while True:
                failure, ready_seconds, has_responded = await self._run_engine()
                self.failure = failure
                if self._context.is_stopping():
                    return
                if failure.is_port_conflict and port_conflicts < _MAX_PORT_CONFLICTS:
                    port_conflicts += 1
                    logger.warning("%s found its port taken, and will try another.", self.name)
                    continue
                was_stable = ready_seconds > _STABLE_SECONDS
                consecutive_failures = 0 if was_stable else consecutive_failures + 1
                was_useful = was_stable or has_responded
                starts_without_response = 0 if was_useful else starts_without_response + 1
                port_conflicts = 0 if ready_seconds else port_conflicts
                if self._should_give_up(failure, starts_without_response):
                    self._set_state("failed")
                    return
                backoff = _MIN_BACKOFF_SECONDS * 2 ** min(consecutive_failures, 16)
                delay = min(_MAX_BACKOFF_SECONDS, backoff)
                self._set_state("restarting")
                logger.warning("%s %s. It restarts in %g s.", self.name, failure.summary, delay)
                await asyncio.sleep(delay)
                self.restarts += 1
        finally:
            if self.state != "failed":
                self._set_state("stopped")

    def _should_give_up(self, failure: ReplicaFailure, starts_without_response: int) -> bool:
        if self.has_been_ready:  # Its settings are known to work.
            return starts_without_response >= _MAX_STARTS_WITHOUT_RESPONSE
        return failure.is_bad_input or starts_without_response >= _MAX_INITIAL_ATTEMPTS

    async def _run_engine(self) -> _EngineOutcome:
        """Start the engine once, and return when it has exited or has had to be stopped."""
        plan, ready_seconds = self.plan, 0.0
        async with contextlib.AsyncExitStack() as locks, contextlib.AsyncExitStack() as running:
            # An engine may profile a GPU's free memory as it starts, so replicas that share a GPU
            # start one at a time. Taking the locks in sorted order prevents deadlock.
            for gpu in sorted(set(plan.device_ids) - {"cpu"}):
                await locks.enter_async_context(self._context.gpu_locks[gpu])
            endpoint = Endpoint(running.enter_context(_reserve_port()), secrets.token_urlsafe())
            log = EngineLog(self.name, endpoint.key)
            command = [*plan.command, "--port", str(endpoint.port)]
            environ = {**self._context.environ, **plan.env}
            environ[self._adapter.api_key_variable] = endpoint.key
            is_on_ray = plan.placement_group is not None
            supervised = run_supervised(command, environ, plan.cpus, log.add, double_fork=is_on_ray)
            try:
                tree = await running.enter_async_context(supervised)
            except OSError as error:
                return _EngineOutcome(ReplicaFailure(f"could not be started ({error.strerror})"))
            client = EngineClient(self._adapter.translator(), endpoint)
            # The client closes before the processes stop, so its requests are retried at once.
            running.push_async_callback(client.close)
            try:
                problem = await self._wait_until_ready(client, tree, log)
                if self.state == "ready":
                    await locks.aclose()
                    ready_time = time.monotonic()
                    problem = await self._watch(client, tree)
                    ready_seconds = time.monotonic() - ready_time
            finally:
                self.client = self.pid = None
                if self.state == "ready":
                    self._set_state("restarting")
        status, lines = tree.exited.result(), log.lines()
        diagnosis = self._adapter.diagnose(plan, status, lines)
        is_port_conflict = diagnosis.is_port_conflict and not ready_seconds
        failure = ReplicaFailure(
            summary=problem or describe_exit(status),
            cause=diagnosis.cause,
            log_tail=tuple(lines[-_LOG_TAIL_LINES:]),
            is_bad_input=diagnosis.is_bad_input and not is_port_conflict,
            is_port_conflict=is_port_conflict,
        )
        return _EngineOutcome(failure, ready_seconds, client.num_progress_events > 0)

    async def _wait_until_ready(
        self, client: EngineClient, tree: ProcessTree, log: EngineLog
    ) -> str | None:
        """Poll until the engine is ready or has exited. Return a reason only if it went silent."""
        started = last_report = time.monotonic()
        while not tree.exited.done():
            health = await client.probe("/health", _PROBE_SECONDS, with_key=False)
            self.pid = self.pid or tree.command_pid()
            if health and health.status == 200 and await _is_our_engine(client, tree):
                self.description = self._adapter.describe(self.plan, health.body)
                self.client = client
                self.responsive = self.has_been_ready = True
                logger.info("%s is ready, after %.1f s.", self.name, time.monotonic() - started)
                self._set_state("ready")
                return None
            now = time.monotonic()
            if now - log.last_line_time > (limit := self._context.config.start_seconds):
                return f"was silent for {limit:g} s without becoming ready (--start-seconds)"
            if now - last_report > _PROGRESS_LOG_SECONDS:
                logger.info("%s is still loading, after %.0f s.", self.name, now - started)
                last_report = now
            # Poll often at first, since a small model is ready in under a second.
            await asyncio.wait([tree.exited], timeout=min(1, 0.05 + (now - started) / 50))
        return None

    async def _watch(self, client: EngineClient, tree: ProcessTree) -> str | None:
        """Wait until the engine has exited. If it stalls instead, return the reason."""
        stall_seconds = self._context.config.stall_seconds
        if not self._adapter.reports_progress(self.plan):
            stall_seconds *= _NO_PROGRESS_STALL_FACTOR
        stalled = wait_until_stalled(client, tree, stall_seconds, self._set_responsive)
        watchdog: asyncio.Future[Any] = asyncio.create_task(stalled)
        try:
            await asyncio.wait([watchdog, tree.exited], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watchdog.cancel()
        if tree.exited.done():
            return None
        return f"had work and produced nothing for {watchdog.result():.0f} s (--stall-seconds)"

    def _set_state(self, state: ReplicaState) -> None:
        self.state = state
        self._context.on_change()

    def _set_responsive(self, responsive: bool) -> None:
        if responsive != self.responsive:
            self.responsive = responsive
            self._context.on_change()


@contextlib.contextmanager
def _reserve_port() -> Iterator[int]:
    """Find a free port, and keep it from other replicas, since an engine is slow to bind it."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port: int = probe.getsockname()[1]
        if port not in _reserved_ports:
            break
    _reserved_ports.add(port)
    try:
        yield port
    finally:
        _reserved_ports.remove(port)


async def _is_our_engine(client: EngineClient, tree: ProcessTree) -> bool:
    """Check that the program on the port is the engine, and not another that took the port first.

    An engine in a container is not in the process tree. It is recognized by rejecting a request
    without its key, and accepting one with it. A program that asks for no key is never sent it.
    """
    if tree.listens_on(client.endpoint.port):
        return True
    anonymous = await client.probe("/v1/completions", _PROBE_SECONDS, with_key=False, body=b"[]")
    if not anonymous or anonymous.status != 401:
        return False
    authorized = await client.probe("/v1/completions", _PROBE_SECONDS, body=b"[]")
    return authorized is not None and authorized.status != 401
