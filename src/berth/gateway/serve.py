"""Brings the plan's replicas up on this machine, behind the gateway, and keeps them there."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator

from berth.engines import ADAPTERS
from berth.errors import BerthError, InputError
from berth.fleet.replica import Replica, Surroundings
from berth.fleet.seated import Seated
from berth.gateway.front import Front, Report
from berth.gateway.lifetimes import Server
from berth.gateway.rotation import Rotation
from berth.gateway.router import Model
from berth.gateway.threads import abandonable
from berth.placement.place import Placement, place
from berth.settings.order import Order
from berth.text import printable
from berth.units import counted


class Gateway:
    def __init__(self, order: Order, report: Report) -> None:
        self._order = order
        self._report = report
        self.front = Front(order.service, report)
        self._router = self.front.router
        self._announced: set[object] = set()
        self._settled = asyncio.Event()  # each model has been ready, or has failed
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self, *, need_all: bool) -> Server:
        """Returns when each model has a replica ready, or has failed beside one that has."""
        order, front, router = self._order, self.front, self._router
        await front.open_grpc()
        placement = await abandonable(self._prepare)
        await front.open_grpc(for_speech=placement.has_speech)
        # vLLM measures a card as it starts, so those that share one take turns.
        locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        for number, (model, served) in enumerate(
            zip(placement.models, placement.served, strict=True), 1
        ):
            environ = {**order.environ, **served.hosting.variables}
            around = Surroundings(
                order.service, environ, front.say, self._on_change, lambda: router.draining
            )
            replicas = []
            for index, plan in enumerate(model.replicas, 1):
                title = f"replica {f'{number}.' if placement.models[1:] else ''}{index}"
                cards = sorted(set(plan.device_ids) - {"cpu"})
                replicas.append(Replica(title, plan, around, [locks[card] for card in cards]))
            rotation = Rotation(model.name, replicas, served.max_queue(order.service))
            router.entries.append(Model(model, served, rotation, ADAPTERS[model.engine].dialect))
            front.say(f"Starting {counted(len(replicas), 'replica')} of {model.name}.")
            self._keepers += [asyncio.create_task(replica.keep_alive()) for replica in replicas]
        await self._settled.wait()
        failed = [model for model in router.entries if not model.rotation.has_been_ready]
        if failed and (need_all or len(failed) == len(router.entries)):
            raise start_failure(failed[0].plan.name, failed[0].rotation.members[-1].replica)
        return Server(front.url, front.ports, placement, front.grpc_port)

    async def stay(self) -> None:
        await asyncio.Event().wait()

    async def drain(self) -> None:
        await self.front.drain()

    async def stop_replicas(self) -> None:
        self._router.draining = True
        for task in self._keepers:
            task.cancel()
        for outcome in await asyncio.gather(*self._keepers, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    def _prepare(self) -> Placement:
        """Refuses what cannot run before downloading its weights."""
        placement = place(self._order)
        placement.complete(remote=False)
        self._report(f"{placement}\n")
        placement.complete(remote=True)
        return placement

    def _on_change(self) -> None:
        rotations = [model.rotation for model in self._router.entries]
        for model in self._router.entries:
            model.rotation.dispatch()
            for replica in (member.replica for member in model.rotation.members):
                if replica.state == "ready" and self._is_news(model.rotation):
                    self.front.announce(model, replica.description)
                # If it is the last of all to fail at the start, `start` says so.
                others_live = any(r.has_been_ready or not r.has_failed for r in rotations)
                if replica.state == "failed" and self._is_news(replica) and others_live:
                    self._report(_obituary(model.plan.name, replica))
        if all(rotation.has_been_ready or rotation.has_failed for rotation in rotations):
            self._settled.set()

    def _is_news(self, subject: object) -> bool:
        is_new = subject not in self._announced
        self._announced.add(subject)
        return is_new


@contextlib.asynccontextmanager
async def open_gateway(order: Order, report: Report) -> AsyncIterator[Gateway]:
    """The ports come first: a busy one fails at once, and pollers get 503 during a download."""
    gateway = Gateway(order, report)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(gateway.front.close)
        stack.push_async_callback(gateway.stop_replicas)
        await gateway.front.listen()
        yield gateway


def _obituary(name: str, replica: Seated) -> str:
    assert replica.failure
    lead = f"{name} has given up on {replica.title}, which {replica.failure}"
    tail = [f"  {line}" for line in replica.failure.log_tail]
    return "\n".join([printable(lead) + " Its log ends:" * bool(tail), *tail])


def start_failure(name: str, replica: Seated) -> BerthError:
    if replica.failure and replica.failure.bad_input and replica.failure.log_tail:
        return InputError(replica.failure.log_tail[-1].removeprefix("berth: "))
    return BerthError(_obituary(name, replica))
