"""Places a model on a server that is already running.

Room is reckoned from what was free at the start, less the plans of what is loaded. A new reading
would miss caches that are promised and not yet touched.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from berth.checkpoints.source import Source
from berth.engines.adapter import Served
from berth.placement.place import Placement, Planner, locate_recipe, machine_for, place_with
from berth.planner import turns
from berth.planner.inputs import Build, ModelRequest
from berth.planner.plan import ModelPlan, Plan
from berth.planner.planning import make_plan
from berth.settings.order import Order
from berth.settings.recipes import Recipe


@dataclass(frozen=True)
class Lease:
    """The terms on which a model is loaded."""

    recipe: Recipe
    served: Served
    plan: ModelPlan  # the least that it settles for
    builds: Sequence[Build]


class _NoRoom(Exception):
    pass


class Placer:
    """Its methods block, and may read files and run programs."""

    def __init__(self, order: Order, first: Placement) -> None:
        self._order = order
        self.inventory = first.inventory

    def lease(self, recipe: Recipe, before: Lease | None, pinned: Sequence[ModelPlan]) -> Lease:
        """Raises InputError unless it fits beside the pinned models."""
        source = before.served.source if before else locate_recipe(recipe)
        builds = machine_for(replace(self._order, recipes=(recipe,)), [source])[1]
        room = turns.without(self.inventory, pinned)

        def plan(requests: Sequence[ModelRequest]) -> Plan:
            (request,) = requests
            if before and not request.runtime.replicas:  # it keeps its number, if there is room
                same = _counted(request, before.plan)
                request = same if turns.fits([same], room, builds) else request
            return turns.plan_beside(request, room, builds, pinned=bool(pinned))

        placement = self._place(recipe, source, builds, plan)
        placement.complete(remote=False)
        return Lease(recipe, placement.served[0], placement.models[0], builds)

    def beside(self, lease: Lease, others: Sequence[ModelPlan]) -> Placement | None:
        room = turns.without(self.inventory, others)

        def plan(requests: Sequence[ModelRequest]) -> Plan:
            wanted = [turns.sparing(_counted(request, lease.plan)) for request in requests]
            if not turns.fits(wanted, room, lease.builds):
                raise _NoRoom
            return make_plan(wanted, room, lease.builds)

        try:
            placement = self._place(lease.recipe, lease.served.source, lease.builds, plan)
        except _NoRoom:
            return None
        return placement if turns.is_as_good(placement.models[0], lease.plan) else None

    def _place(
        self, recipe: Recipe, source: Source, builds: Sequence[Build], planner: Planner
    ) -> Placement:
        order = replace(self._order, recipes=(recipe,))
        return place_with(order, [source], builds, planner, is_here=True)


def _counted(request: ModelRequest, plan: ModelPlan) -> ModelRequest:
    if len(plan.replicas) == 1:
        return request
    return replace(request, runtime=replace(request.runtime, replicas=len(plan.replicas)))
