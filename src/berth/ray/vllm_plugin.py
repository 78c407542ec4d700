"""Gives a vLLM that spans nodes the placement group that Ray Serve has reserved for it.

vLLM looks for the group that its own process is in. As a child of the actor it is in none, and
would wait for a second set of GPUs. It loads this in each of its processes; others are unchanged.
"""

import os

GROUP_VARIABLE = "BERTH_PLACEMENT_GROUP"


def register() -> None:
    if group_id := os.environ.get(GROUP_VARIABLE):
        import ray
        from ray.util.placement_group import PlacementGroup

        group = PlacementGroup(ray.PlacementGroupID.from_hex(group_id))
        ray.util.get_current_placement_group = lambda: group
