import os

import pytest

from berth.hardware.cpu import probe_cpu

V2 = {"proc/self/cgroup": "0::/jobs/mine\n"}
V1 = {"proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n"}
V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.fixture
def probe(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)

    def with_files(files):
        for name, text in files.items():
            path = tmp_path / ("" if name.startswith(("proc", "sys")) else "sys/fs/cgroup") / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return probe_cpu(tmp_path)

    return with_files


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({**V2, "jobs/mine/cpu.max": "max 100000\n"}, 8),
        ({**V2, "jobs/mine/cpu.max": "600000 100000\n", "jobs/cpu.max": "350000 100000\n"}, 3),
        ({**V2, "cpu.max": "50000 100000\n"}, 1),
        ({**V2, "cpu.max": "6400000 100000\n"}, 8),
        ({**V1, **V1_PERIOD, "cpu/cpu.cfs_quota_us": "-1"}, 8),
        ({**V1, **V1_PERIOD, "cpu/cpu.cfs_quota_us": "200000"}, 2),
        (
            {
                f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": str(n % 4)
                for n in range(8)
            },
            4,
        ),
    ],
)
def test_cores_are_limited_by_quotas_and_counted_without_siblings(probe, files, cores):
    assert probe(files).cores == cores


@pytest.mark.parametrize(
    "files",
    [
        {**V2, "jobs/mine/memory.max": "max", "jobs/mine/memory.current": "5"}
        | {"jobs/memory.max": "1000", "jobs/memory.current": "700"}
        | {"jobs/memory.stat": "anon 500\ninactive_file 150\nactive_file 50\n"},
        {**V1, "memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "700"}
        | {"memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n"},
    ],
)
def test_free_memory_is_within_the_cgroup_limit_and_includes_page_cache(probe, files):
    assert probe(files).free_bytes == 500


def make_numa_files(allowed="0-1"):
    files = {"proc/self/status": f"Mems_allowed_list:\t{allowed}\n"}
    files["proc/meminfo"] = "MemTotal: 2000 kB\nMemAvailable: 1200 kB\n"
    for node, cpus in enumerate(["0-3,8-11", "4-7,12-15"]):
        memory = f"Node {node} MemTotal: 1000 kB\nNode {node} MemFree: 500 kB\n"
        files[f"sys/devices/system/node/node{node}/cpulist"] = cpus
        files[f"sys/devices/system/node/node{node}/meminfo"] = memory + "Active(file): 100 kB\n"
    return files


def test_numa_nodes_list_only_the_cpus_in_the_affinity_mask(probe):
    nodes = [(node.cpus, node.free_bytes) for node in probe(make_numa_files()).nodes]
    assert nodes == [((0, 1, 2, 3), 600 * 1024), ((4, 5, 6, 7), 600 * 1024)]


def test_a_numa_binding_limits_memory_to_its_node(probe):
    cpu = probe(make_numa_files(allowed="1"))
    assert (cpu.memory_bytes, cpu.free_bytes, len(cpu.nodes)) == (1000 * 1024, 600 * 1024, 1)


def test_only_instruction_sets_that_affect_speed_are_listed(probe):
    cpu = probe({"proc/cpuinfo": "model name\t: A CPU\nflags\t: fpu avx2 amx_int8\n"})
    assert (cpu.name, cpu.instruction_sets) == ("A CPU", ("avx2", "amx_int8"))
