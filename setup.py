"""Builds the CPU kernels. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "berth.inference.executors.cpu._kernels",
            sources=sorted(map(str, Path("csrc").glob("*.c"))),
            depends=sorted(map(str, Path("csrc").rglob("*.h"))),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            # No -march: the instruction set is chosen at import. No contraction: fusing a multiply
            # and an add in one tile shape but not another would make rows depend on the batch.
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-ffp-contract=off",
                "-fno-math-errno",
                "-fno-trapping-math",
                "-fvisibility=hidden",
                "-pthread",
            ],
            extra_link_args=["-pthread"],
            libraries=["m"],
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
