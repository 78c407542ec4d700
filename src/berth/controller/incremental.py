"""Places a model on a server that is already running.

Room is reckoned from what was free at the start, less the plans of what is loaded. A new reading
would miss caches that are promised and not yet touched.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.recipes import Recipe
from berth.config.serve_config import ServeConfig
from berth.controller.prepare import (
    Planner,
    PreparedPlan,
    machine_for,
    place_with,
    resolve_checkpoint,
)
from berth.engines.base.adapter import ServedModelConfig
from berth.planner import on_demand
from berth.planner.inputs import EngineInstall, ModelRequest
from berth.planner.plan import ModelPlan, Plan
from berth.planner.planning import make_plan


@dataclass(frozen=True)
class ModelSpec:
    """The terms on which a model is loaded."""

    recipe: Recipe
    served: ServedModelConfig
    plan: ModelPlan  # the least that it settles for
    builds: Sequence[EngineInstall]


class _NoRoom(Exception):
    pass


class IncrementalPlanner:
    """Its methods block, and may read files and run programs."""

    def __init__(self, order: ServeConfig, first: PreparedPlan) -> None:
        self._order = order
        self.inventory = first.inventory

    def lease(
        self, recipe: Recipe, before: ModelSpec | None, pinned: Sequence[ModelPlan]
    ) -> ModelSpec:
        """Raises InputError unless it fits beside the pinned models."""
        source = before.served.checkpoint if before else resolve_checkpoint(recipe)
        builds = machine_for(replace(self._order, recipes=(recipe,)), [source])[1]
        room = on_demand.subtract_plans(self.inventory, pinned)

        def plan(requests: Sequence[ModelRequest]) -> Plan:
            (request,) = requests
            if before and not request.config.replicas:  # it keeps its number, if there is room
                same = _counted(request, before.plan)
                request = same if on_demand.fits([same], room, builds) else request
            return on_demand.plan_on_demand(request, room, builds, pinned=bool(pinned))

        placement = self._place(recipe, source, builds, plan)
        placement.complete(remote=False)
        return ModelSpec(recipe, placement.served[0], placement.models[0], builds)

    def beside(self, lease: ModelSpec, others: Sequence[ModelPlan]) -> PreparedPlan | None:
        room = on_demand.subtract_plans(self.inventory, others)

        def plan(requests: Sequence[ModelRequest]) -> Plan:
            wanted = [
                on_demand.with_headroom(_counted(request, lease.plan)) for request in requests
            ]
            if not on_demand.fits(wanted, room, lease.builds):
                raise _NoRoom
            return make_plan(wanted, room, lease.builds)

        try:
            placement = self._place(lease.recipe, lease.served.checkpoint, lease.builds, plan)
        except _NoRoom:
            return None
        return placement if on_demand.is_as_good(placement.models[0], lease.plan) else None

    def _place(
        self, recipe: Recipe, source: Checkpoint, builds: Sequence[EngineInstall], planner: Planner
    ) -> PreparedPlan:
        order = replace(self._order, recipes=(recipe,))
        return place_with(order, [source], builds, planner, is_here=True)


def _counted(request: ModelRequest, plan: ModelPlan) -> ModelRequest:
    if len(plan.replicas) == 1:
        return request
    return replace(request, config=replace(request.config, replicas=len(plan.replicas)))
