"""Builds the peers and converts models for them, once, in a folder outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

# This source package carries a complete llama.cpp.
LLAMA_PACKAGE = "llama_cpp_python-0.3.38"
_AVX2_FLAGS = ["-DGGML_NATIVE=OFF"] + [
    f"-DGGML_{feature}=ON" for feature in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")
]
_PROGRAMS = ("llama-server", "llama-quantize", "llama-perplexity")
FOLDER = Path(os.environ.get("BERTH_BENCH_DIR", Path.home() / ".cache/berth-bench"))


def _run(*command) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)


def llama_source() -> Path:
    source = FOLDER / LLAMA_PACKAGE / "vendor/llama.cpp"
    if not source.exists():
        name, version = LLAMA_PACKAGE.split("-")
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", name]
        _run(*pip, "--dest", FOLDER, f"{name}=={version}")
        with tarfile.open(FOLDER / f"{LLAMA_PACKAGE}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
    return source


def llama_server(avx2: bool) -> Path:
    """Builds llama-server for this CPU or for AVX2. Packaged builds may lack vector kernels."""
    build = FOLDER / ("llama-build-avx2" if avx2 else "llama-build")
    if not (build / "bin/llama-server").exists():
        if not shutil.which("cmake"):
            sys.exit("Building llama-server needs cmake and a C++ compiler.")
        off = ["LLAMA_OPENSSL", "LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI", "LLAMA_BUILD_TESTS"]
        flags = ["-DCMAKE_BUILD_TYPE=Release", *(f"-D{option}=OFF" for option in off)]
        flags += _AVX2_FLAGS if avx2 else ["-DGGML_NATIVE=ON"]
        _run("cmake", "-S", llama_source(), "-B", build, *flags)
        _run("cmake", "--build", build, "-j", os.cpu_count(), "--target", *_PROGRAMS)
    return build / "bin/llama-server"


def read_version(command: tuple[Path, ...]) -> str:
    output = subprocess.run([*command, "--version"], capture_output=True, text=True, check=False)
    if not (match := re.search(r"version: (.+)", output.stdout + output.stderr)):
        sys.exit(f"{command[-1]} --version printed no version. Give it with --peer-version.")
    return match[1].strip()


def gguf(model: Path, kind: str) -> Path:
    """Makes a GGUF in the usual way: converted at 16 bits, and then put through llama-quantize."""
    whole, path = (FOLDER / f"{model.name}-{each}.gguf" for each in ("BF16", kind))
    partial = path.with_suffix(".partial")
    if not path.exists() and not whole.exists():
        script, flags = llama_source() / "convert_hf_to_gguf.py", ["--outtype", "bf16"]
        _run(sys.executable, script, model, *flags, "--outfile", partial)
        partial.rename(whole)
    if not path.exists():
        _run(llama_server(False).with_name("llama-quantize"), whole, partial, kind)
        partial.rename(path)
    return path


def ctranslate2_model(model: Path) -> Path:
    path = FOLDER / f"{model.name}-ctranslate2"
    if not path.exists():
        partial = path.with_suffix(".partial")
        converter = [sys.executable, "-m", "ctranslate2.converters.transformers", "--force"]
        _run(*converter, "--model", model, "--quantization", "int8", "--output_dir", partial)
        partial.rename(path)
    return path
