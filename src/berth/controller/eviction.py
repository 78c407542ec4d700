"""Finds memory for a model, and evicts other models if there is not enough."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from berth.controller.incremental import IncrementalPlanner
from berth.controller.instance import InstanceState, ModelInstance
from berth.controller.prepare import PreparedPlan
from berth.errors import InputError
from berth.planner.plan import ModelPlan
from berth.utils.text import sanitize_line

logger = logging.getLogger(__name__)

Resident = TypeVar("Resident")
Placement = TypeVar("Placement")

# How long to wait for some model to become idle, before a busy one is drained.
EVICTION_GRACE_SECONDS = 5


class MemoryAllocator:
    """Records which instances hold memory, and makes room for one new instance at a time."""

    def __init__(self, planner: IncrementalPlanner, max_loaded: int | None) -> None:
        self.reservations: dict[ModelInstance, ModelPlan] = {}
        self._planner = planner
        self._max_loaded = max_loaded
        self._load_lock = asyncio.Lock()  # It is first come, first served, so no model starves.
        self.usage_changed = asyncio.Event()  # set when an instance becomes idle or is released

    async def reserve(self, instance: ModelInstance) -> ModelPlan:
        """Download the model, evict what is in its way, and return its plan in the freed memory."""
        await self._planner.download(instance.spec)
        async with self._load_lock:
            victims, placement = await self._plan_eviction(instance)
            for victim in victims:
                victim.unload(f"to make room for {instance.name}")
            for victim in victims:
                await victim.wait_for_state(InstanceState.STOPPED)
            for warning in placement.warnings:
                logger.warning("WARNING: %s", sanitize_line(warning))
            self.reservations[instance] = placement.models[0]
            return placement.models[0]

    def release(self, instance: ModelInstance) -> None:
        """Take back the instance's memory, if it has any."""
        self.reservations.pop(instance, None)
        self.usage_changed.set()

    async def _plan_eviction(
        self, instance: ModelInstance
    ) -> tuple[list[ModelInstance], PreparedPlan]:
        """Choose victims: outgoing instances, then idle ones, the least recently used first."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + EVICTION_GRACE_SECONDS

        def is_outgoing(other: ModelInstance) -> bool:
            """Whether `other` is being unloaded already, or is what `instance` replaces."""
            return bool(other.unload_reason) or other.name == instance.name

        def eviction_order(other: ModelInstance) -> tuple[float, ...]:
            is_busy = other.num_requests > 0
            return not other.unload_reason, not is_outgoing(other), is_busy, other.last_used

        async def place_beside(others: list[ModelInstance]) -> PreparedPlan | None:
            names = {instance.name, *(other.name for other in others)}
            if self._max_loaded and len(names) > self._max_loaded:
                return None
            return await self._planner.place(instance.spec, [plans[other] for other in others])

        while True:
            self.usage_changed.clear()
            plans = dict(self.reservations)  # Instances may stop while the planner runs.
            pinned = [i for i in plans if i.spec.config.is_pinned and not is_outgoing(i)]
            candidates = sorted((i for i in plans if i not in pinned), key=eviction_order)
            pinned_names = {other.name for other in pinned}
            if choice := await select_victims(list(plans), candidates, place_beside):
                is_free = all(is_outgoing(each) or not each.num_requests for each in choice[0])
                if is_free or loop.time() >= deadline:
                    return choice
            # A pinned model has two instances while it is reloaded, and one will soon be released.
            elif len(pinned) == len(pinned_names):
                raise InputError(
                    f"There is no room for {instance.name!r} beside the pinned models "
                    f"{sorted(pinned_names)}. Unload one, lower --context, or raise --max-loaded."
                )
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline if choice else None):
                    await self.usage_changed.wait()


async def select_victims(
    residents: Sequence[Resident],
    candidates: Sequence[Resident],
    place_beside: Callable[[list[Resident]], Awaitable[Placement | None]],
) -> tuple[list[Resident], Placement] | None:
    """Return the residents to evict and the resulting placement, or None if no eviction helps.

    Candidates are taken in order until the new model fits. Any whose memory turns out not to be
    needed, such as a model on another GPU, are then spared.
    """

    async def place_without(victims: Sequence[Resident]) -> Placement | None:
        return await place_beside([resident for resident in residents if resident not in victims])

    for count in range(len(candidates) + 1):
        victims = list(candidates[:count])
        if placement := await place_without(victims):
            for spared in reversed(victims[:-1]):
                fewer = [victim for victim in victims if victim is not spared]
                if better := await place_without(fewer):
                    victims, placement = fewer, better
            return victims, placement
    return None
