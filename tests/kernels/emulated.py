"""Checks the instruction sets that this CPU may lack. `make test-kernels` runs this on x86-64.

The tests need Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, qemu-user and libsimde-dev.
"""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BINDINGS = ("module", "program", "buffers", "record_")  # These files need Python.


def build_and_check(folder, compiler, *flags, runner=()):
    sources = [path for path in ROOT.glob("csrc/*.c") if not path.name.startswith(BINDINGS)]
    common = [
        "-std=gnu11",
        "-O2",
        "-ffp-contract=off",
        "-pthread",
        "-static",
        "-o",
        folder / "check",
    ]
    subprocess.run(
        [compiler, *common, *flags, ROOT / "tests/kernels/check.c", *sources, "-lm"], check=True
    )
    lines = subprocess.check_output([*runner, folder / "check"], text=True).splitlines()
    return dict(line.split(": ") for line in lines)


def test_neon_matches_the_portable_kernels_under_qemu(tmp_path):
    results = build_and_check(tmp_path, "aarch64-linux-gnu-gcc", runner=["qemu-aarch64"])
    assert results == {
        "neon-dotprod": "agrees",
        "neon": "agrees",
        "portable": "agrees",
        "faulty": "sampling",
    }


def test_vnni_matches_the_portable_kernels_under_simde(tmp_path):
    results = build_and_check(
        tmp_path, "cc", "-DEMULATED", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi"
    )
    assert [results[name] for name in ("avx512-vnni", "avx-vnni", "avx2")] == ["agrees"] * 3
