"""Gives a vLLM that spans nodes the placement group that Ray Serve has reserved for it.

vLLM looks for the placement group that its own process is in. As a child of the actor it is in
none, so it would wait for a second set of GPUs.
"""

import os

PLACEMENT_GROUP_VARIABLE = "BERTH_PLACEMENT_GROUP"


def register() -> None:
    """Called in every vLLM process. It changes nothing unless Berth started that process."""
    if group_id := os.environ.get(PLACEMENT_GROUP_VARIABLE):
        import ray
        from ray.util.placement_group import PlacementGroup

        group = PlacementGroup(ray.PlacementGroupID.from_hex(group_id))
        ray.util.get_current_placement_group = lambda: group
