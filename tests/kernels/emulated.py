"""Instruction sets that this CPU may lack. `make test-kernels` runs these, on x86-64.

They need Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, qemu-user and libsimde-dev.
"""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BINDINGS = ("module.c", "program.c", "arrays.c")


def verdicts(folder, compiler, *flags, runner=()):
    sources = [path for path in ROOT.glob("csrc/*.c") if path.name not in BINDINGS]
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


def test_neon_under_qemu(tmp_path):
    found = verdicts(tmp_path, "aarch64-linux-gnu-gcc", runner=["qemu-aarch64"])
    assert found == {"neon": "agrees", "portable": "agrees", "faulty": "choice of tokens"}


def test_vnni_through_simde(tmp_path):
    found = verdicts(tmp_path, "cc", "-DEMULATED", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi")
    assert [found[name] for name in ("avx512-vnni", "avx-vnni", "avx2")] == ["agrees"] * 3
