"""A real Ray cluster, with several nodes on this machine."""

import contextlib
import os
from pathlib import Path
from unittest import mock

from ray.cluster_utils import Cluster

_SMALL_NODE = {"object_store_memory": 80 * 2**20, "memory": 8 * 2**30}


class LocalCluster:
    def __init__(self, cluster):
        self._cluster = cluster
        self.address = cluster.address

    def add(self, cpus, gpus=0, accelerator_type=None, env=None):
        resources = {f"accelerator_type:{accelerator_type}": 1} if accelerator_type else {}
        with mock.patch.dict(os.environ, env or {}):
            return self._cluster.add_node(
                num_cpus=cpus, num_gpus=gpus, resources=resources, **_SMALL_NODE
            )

    def remove(self, node):
        """Remove a node without warning, as a crash would."""
        self._cluster.remove_node(node, allow_graceful=False)

    def remove_workers(self):
        for node in list(self._cluster.worker_nodes):
            self._cluster.remove_node(node)


def is_offline():
    """Whether this process has no route out, as under tests/offline."""
    return not Path("/proc/net/route").read_text().splitlines()[1:]


@contextlib.contextmanager
def run_head_node():
    """Start a cluster whose head offers no CPU, as on KubeRay."""
    assert is_offline(), "Ray contacts outside addresses. Run this under tests/offline."
    fast_checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    arguments = {
        "num_cpus": 0,
        "include_dashboard": False,
        "_system_config": fast_checks,
        **_SMALL_NODE,
    }
    cluster = Cluster(initialize_head=True, head_node_args=arguments)
    try:
        yield LocalCluster(cluster)
    finally:
        cluster.shutdown()
