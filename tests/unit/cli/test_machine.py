import re

from typer.testing import CliRunner

from berth import launch
from berth.cli import app
from berth.hardware.inventory import Cpu, Device, Inventory, Links, NumaNode

GIB = 2**30


def test_devices_lists_numa_nodes_links_and_hidden_gpus(monkeypatch):
    numa_nodes = (NumaNode(0, (0, 1), GIB, GIB), NumaNode(1, (2, 3), GIB, GIB))
    gpus = tuple(Device(f"cuda:{n}", "H100", GIB, GIB, links=Links("nvlink")) for n in (0, 1))
    hidden = Device("cuda:2", "L4\x1b[2J", GIB, GIB, hidden_by="a mask")
    inventory = Inventory(Cpu(4, 2 * GIB, GIB, "Xeon", (), numa_nodes), gpus, (hidden,))
    monkeypatch.setattr(launch, "list_devices", lambda engine_paths: inventory)

    output = CliRunner().invoke(app, ["devices"]).output

    assert re.search(r"NUMA node 1 .* CPUs 2-3\n", output)
    assert re.search(r"cuda:0 .* discrete, linked to cuda:1\n", output)
    assert "Hidden: cuda:2" in output and "\x1b" not in output
