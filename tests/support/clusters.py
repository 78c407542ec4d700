"""Real Ray, with several nodes on this machine."""

import contextlib
import os
import socket
from unittest import mock

from ray.cluster_utils import Cluster

_SMALL = {"object_store_memory": 80 * 2**20, "memory": 8 * 2**30}


class Nodes:
    def __init__(self, cluster):
        self._cluster = cluster
        self.address = cluster.address

    def add(self, cpus, gpus=0, kind=None, env=None):
        resources = {f"accelerator_type:{kind}": 1} if kind else {}
        with mock.patch.dict(os.environ, env or {}):
            return self._cluster.add_node(
                num_cpus=cpus, num_gpus=gpus, resources=resources, **_SMALL
            )

    def remove(self, node):
        """As a crash would."""
        self._cluster.remove_node(node, allow_graceful=False)

    def remove_workers(self):
        for node in list(self._cluster.worker_nodes):
            self._cluster.remove_node(node)


@contextlib.contextmanager
def head():
    """It has no CPU to give, as on KubeRay."""
    interfaces = [name for _, name in socket.if_nameindex()]
    routes = open("/proc/net/route").read().splitlines()[1:]  # noqa: PTH123, SIM115
    assert "lo" in interfaces and not routes, "Ray calls out: run this under tests/offline"
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    arguments = {"num_cpus": 0, "include_dashboard": False, "_system_config": quick, **_SMALL}
    cluster = Cluster(initialize_head=True, head_node_args=arguments)
    try:
        yield Nodes(cluster)
    finally:
        cluster.shutdown()
