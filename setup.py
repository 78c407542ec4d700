"""Builds the CPU kernels. Everything else is in pyproject.toml."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError


class BuildIfPossible(build_ext):
    """With no compiler, Berth installs without its kernels. An error in them still fails."""

    def build_extensions(self):
        if os.environ.get("BERTH_REQUIRE_KERNELS") or self._can_compile():
            self._compile_files_in_parallel()
            super().build_extensions()
        else:
            self.warn("There is no C compiler, or no Python.h, so the CPU kernels are left out.")
            self.extensions = []

    def _compile_files_in_parallel(self):
        """Each instruction set takes seconds, and setuptools would compile them one at a time."""
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda file: compile_in_turn([file], **options)[0], sources))

        self.compiler.compile = compile_at_once

    def _can_compile(self):
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "probe.c")).write_text("#include <Python.h>\n")
            try:
                self.compiler.compile([str(source)], output_dir=folder)
            except (BaseError, CCompilerError, OSError):
                return False
        return True


setup(
    cmdclass={"build_ext": BuildIfPossible},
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
                "-g0",  # Python's own flags ask for debug data, which adds half to the build time.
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
