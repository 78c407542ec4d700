"""Checks the instruction sets that this CPU may lack. `make test-kernels` runs this on x86-64.

The tests need Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, clang, qemu-user and
libsimde-dev. ARM_GCC and ARM_CLANG name other versions of the two compilers.
"""

import json
import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
BINDINGS = ("module", "program", "buffers", "record_")  # These files need Python.
FLAGS = ["-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-pthread"]
ARM_GCC = shlex.split(os.environ.get("ARM_GCC", "aarch64-linux-gnu-gcc"))
ARM_CLANG = [*shlex.split(os.environ.get("ARM_CLANG", "clang")), "--target=aarch64-linux-gnu"]
ARM_SETS = ["neon-i8mm", "neon-dotprod", "neon"]


def build(folder, compiler, programs):
    """Compile the kernels once, and link them into each of the programs in this folder."""
    sources = [path for path in CSRC.glob("*.c") if not path.name.startswith(BINDINGS)]
    for source in sources:
        subprocess.run([*compiler, *FLAGS, "-c", source], check=True, cwd=folder)
    objects = [f"{source.stem}.o" for source in sources]
    for name in programs:
        command = [*compiler, *FLAGS, "-static", "-o", name, HERE / f"{name}.c", *objects, "-lm"]
        subprocess.run(command, check=True, cwd=folder)


def read_lines(*command):
    return subprocess.check_output(command, text=True).splitlines()


def run_check(*command):
    return dict(line.split(": ") for line in read_lines(*command))


@pytest.fixture(scope="module", params=[ARM_GCC, ARM_CLANG], ids=["gcc", "clang"])
def arm_build(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    build(folder, [*request.param, "-O3"], ["check", "products"])
    return folder


@pytest.fixture(scope="module")
def arm_products(arm_build):
    lines = read_lines("qemu-aarch64", "-cpu", "max", arm_build / "products")
    return [json.loads(line) for line in lines]


def results_by_layout(products, kernels, is_exact):
    results = {
        product["layout"]: np.frombuffer(bytes.fromhex(product["bits"]), ">f4")
        for product in products
        if (product["kernels"], product["is_exact"]) == (kernels, is_exact)
    }
    assert results and all(np.isfinite(array).all() and array.any() for array in results.values())
    return results


def assert_same_bits(products, kernels, reference, is_exact):
    actual = results_by_layout(products, kernels, is_exact)
    expected = results_by_layout(products, reference, is_exact)
    assert [name for name in expected if actual[name].tobytes() != expected[name].tobytes()] == []


@pytest.mark.parametrize(
    ("cpu", "supported"),
    [
        ("max", ARM_SETS),
        ("neoverse-n1", ["neon-dotprod", "neon"]),
        ("a64fx", ["neon"]),  # Armv8.2, in which the dot product is optional
        ("cortex-a53", ["neon"]),
    ],
)
def test_an_arm_cpu_gets_the_kernels_that_it_supports_fastest_first(arm_build, cpu, supported):
    results = run_check("qemu-aarch64", "-cpu", cpu, arm_build / "check")
    assert list(results.items()) == [
        *((name, "agrees" if name in supported else "unsupported") for name in ARM_SETS),
        ("portable", "agrees"),
        ("faulty", "sampling"),
    ]


@pytest.mark.parametrize("kernels", ARM_SETS)
def test_arm_products_are_the_same_for_any_number_of_rows(arm_products, kernels):
    varying_counts = {
        product["layout"]: product["varying_count"]
        for product in arm_products
        if product["kernels"] == kernels and not product["is_exact"]
    }
    assert set(varying_counts.values()) == {0}, varying_counts


@pytest.mark.parametrize("kernels", ARM_SETS[:-1])
def test_arm_products_agree_with_each_other_to_the_bit(arm_products, kernels):
    assert_same_bits(arm_products, kernels, "neon", is_exact=False)


@pytest.mark.parametrize("kernels", ARM_SETS)
def test_arm_products_differ_from_portable_ones_only_by_fused_rounding(arm_products, kernels):
    assert_same_bits(arm_products, kernels, "portable", is_exact=True)
    actual = results_by_layout(arm_products, kernels, is_exact=False)
    for layout, expected in results_by_layout(arm_products, "portable", is_exact=False).items():
        typical = np.abs(expected).mean()
        np.testing.assert_allclose(actual[layout], expected, 1e-6, 2e-6 * typical, err_msg=layout)


@pytest.mark.parametrize(
    ("sysctls", "expected"),
    [
        ({"FEAT_DotProd": 1, "FEAT_I8MM": 1}, "dotprod 1, i8mm 1"),
        ({"FEAT_DotProd": 1, "FEAT_I8MM": 0}, "dotprod 1, i8mm 0"),
        ({}, "dotprod 0, i8mm 0"),
    ],
)
def test_macos_is_asked_for_arm_features_by_sysctl(tmp_path, sysctls, expected):
    (tmp_path / "sys").mkdir()
    (tmp_path / "sys/sysctl.h").touch()
    program = tmp_path / "macos_features"
    subprocess.run(["cc", "-I", tmp_path, "-o", program, HERE / "macos_features.c"], check=True)
    environment = {f"hw.optional.arm.{name}": str(value) for name, value in sysctls.items()}
    assert subprocess.check_output([program], env=environment, text=True) == expected


def test_vnni_matches_the_portable_kernels_under_simde(tmp_path):
    compiler = ["cc", "-O2", "-DEMULATED", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi"]
    build(tmp_path, compiler, ["check"])
    results = run_check(tmp_path / "check")
    assert [results[name] for name in ("avx512-vnni", "avx-vnni", "avx2")] == ["agrees"] * 3
