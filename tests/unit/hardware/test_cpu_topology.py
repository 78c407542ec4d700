"""What the probe and the built-in engine make of real machines' cores, caches and NUMA nodes."""

import json
import os
import platform
import subprocess
from functools import cache

import psutil
import pytest

from berth.hardware.cpu import probe_cpu
from berth.hardware.hardware_file import read_hardware_file
from berth.hardware.inventory import Inventory
from berth.inference.executors.cpu.placement import choose_thread_cpus, choose_weight_nodes
from berth.utils.cpu_topology import read_cores, read_node_cpus
from berth.utils.units import format_ranges, parse_ranges
from tests.support.cpu_topologies import MACHINES
from tests.support.drivers import write_files

M2_PRO = """\
hw.ncpu: 12
hw.optional.arm.FEAT_I8MM: 1
hw.perflevel0.physicalcpu: 8
hw.perflevel0.physicalcpu_max: 8
hw.perflevel0.name: Performance
hw.perflevel1.physicalcpu: 4
hw.perflevel1.physicalcpu_max: 4
hw.perflevel1.name: Efficiency
hw.nperflevels: 2
"""


@pytest.fixture(scope="module")
def write_machine(tmp_path_factory):
    @cache
    def write(name):
        write_files(root := tmp_path_factory.mktemp("machine"), MACHINES[name][1])
        return root

    return write


@pytest.fixture
def boot(write_machine, monkeypatch):
    """Return a machine's root folder, and make its CPUs, or those of a cpuset, the allowed ones."""

    def with_cpuset(name, cpuset=""):
        allowed = set(parse_ranges(cpuset)) or MACHINES[name][0]
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: allowed, raising=False)
        monkeypatch.setattr(platform, "system", lambda: "Linux")
        return write_machine(name)

    return with_cpuset


@pytest.mark.parametrize(
    ("name", "cpuset", "cores", "slow_cores", "nodes"),
    [
        ("Ryzen 9 5900X", "", 12, None, ["0-11"]),
        ("Ryzen 9 5900X", "0-1,12-14", 3, None, ["0-1,14"]),
        ("Core i9-13900K", "", 24, None, ["0,2,4,6,8,10,12,14,16-31"]),
        ("Core Ultra 7 155H", "", 14, 2, ["0-1,3,6,8,10,12-19"]),
        ("Core Ultra 7 155H", "20-21", 2, None, ["20-21"]),
        ("RK3588", "", 4, 4, ["4-7"]),
        ("RK3588", "0-3", 4, None, ["0-3"]),
        ("Helio G85", "", 8, None, ["0-7"]),
        ("GB10", "", 20, None, ["0-19"]),
        ("2 x Xeon Silver 4110", "0-5", 6, None, ["0,2,4", "1,3,5"]),
        ("2 x EPYC 9654", "", 192, None, ["0-95", "96-191"]),
    ],
)
def test_usable_cores(boot, tmp_path, name, cpuset, cores, slow_cores, nodes):
    cpu = probe_cpu(boot(name, cpuset))
    assert (cpu.cores, cpu.slow_cores) == (cores, slow_cores)
    assert [format_ranges(node.cpus) for node in cpu.nodes] == nodes
    (tmp_path / "box.json").write_text(json.dumps(Inventory(cpu).to_json()))
    assert read_hardware_file(tmp_path / "box.json") == Inventory(cpu)


@pytest.mark.parametrize(("output", "expected"), [(M2_PRO, (8, 4)), ("hw.ncpu: 24", (12, None))])
def test_a_mac_leaves_out_its_efficiency_cores(tmp_path, monkeypatch, output, expected):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12)
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: output)
    cpu = probe_cpu(tmp_path)
    assert (cpu.cores, cpu.slow_cores) == expected


@pytest.mark.parametrize(
    ("name", "cpuset", "threads", "expected"),
    [
        ("Ryzen 9 5900X", "", 12, ["0-5,12-17"] * 6 + ["6-11,18-23"] * 6),
        ("Ryzen 9 5900X", "", 6, []),
        ("Ryzen 9 5900X", "", 24, []),
        ("Core i9-13900K", "", 24, []),
        ("Core Ultra 7 155H", "", 14, ["0-19"] * 14),
        ("RK3588", "", 2, ["4-7"] * 2),
        ("RK3588", "", 8, []),
        ("2 x Xeon Silver 4110", "0-3", 4, ["0,2", "0,2", "1,3", "1,3"]),
        ("2 x EPYC 9654", "96-111", 16, ["96-103"] * 8 + ["104-111"] * 8),
    ],
)
def test_threads_stay_on_fast_cores_and_within_a_cache(boot, name, cpuset, threads, expected):
    cpus = choose_thread_cpus(read_cores(boot(name, cpuset)), threads)
    assert [format_ranges(sorted(each)) for each in cpus] == expected


@pytest.mark.parametrize(
    ("name", "cpuset", "threads", "expected"),
    [
        ("Ryzen 9 5900X", "", 12, []),
        ("2 x EPYC 9654", "96-191", 96, ["96-191"]),
        ("2 x EPYC 9654", "", 192, ["0-95,192-287", "96-191,288-383"]),
        ("2 x EPYC 9654", "", 4, []),
    ],
)
def test_weights_go_to_the_nodes_that_read_them(boot, name, cpuset, threads, expected):
    root = boot(name, cpuset)
    nodes = choose_weight_nodes(read_cores(root), threads, len(read_node_cpus(root)))
    assert [format_ranges(sorted(each)) for each in nodes] == expected
