"""The commands that install an engine for a device."""

from berth.config.settings import EngineName

_CONDA = "conda install -c conda-forge"
_ROCM_WHEELS = "https://wheels.vllm.ai/rocm/"
_COMMANDS: dict[tuple[EngineName, str], str] = {
    ("vllm", "cuda"): "pip install vllm",
    ("vllm", "rocm"): f"uv tool install --python 3.12 vllm --extra-index-url {_ROCM_WHEELS}",
    ("llamacpp", "cuda"): f"{_CONDA} 'llama.cpp=*=cuda*'",
    ("llamacpp", "metal"): "brew install llama.cpp",
}
_TORCH_WHEELS = " --index-url https://download.pytorch.org/whl"
_TORCH_SOURCES = {"cuda": "", "rocm": f"{_TORCH_WHEELS}/rocm6.4", "xpu": f"{_TORCH_WHEELS}/xpu"}
_VULKAN = f"{_CONDA} llama.cpp"  # on Linux it has the CPU and Vulkan back ends
_VLLM_BUILDS = "https://docs.vllm.ai/en/latest/getting_started/installation/"
NO_KERNELS = (
    "The built-in engine has no CPU kernels, as Berth was installed without a C compiler or "
    "Python's headers. Install them (on Debian, gcc and python3-dev), and then Berth again with "
    "`pip install --force-reinstall --no-cache-dir`. vLLM, llama.cpp and --executor torch need "
    "neither."
)


def torch_advice(backend: str) -> str:
    """A build for another device must be replaced, and pip would not do that by itself."""
    if backend in ("cpu", "metal"):
        return "Run `pip install torch` in Berth's environment"
    if backend not in _TORCH_SOURCES:
        return f"PyTorch has no build for {backend}"
    command = f"pip install --force-reinstall torch{_TORCH_SOURCES[backend]}"
    return f"Run `{command}` in Berth's environment"


def install_advice(engine: EngineName, backend: str) -> str:
    if engine == "builtin":
        return torch_advice(backend)
    if command := _COMMANDS.get((engine, backend)):
        return f"Run `{command}`, or give a build's --engine-path"
    if engine == "llamacpp":
        return f"Run `{_VULKAN}`, or give a build's --engine-path"
    if backend in ("cpu", "xpu"):
        return f"Install vLLM's {backend.upper()} build, as in {_VLLM_BUILDS}"
    command = _COMMANDS.get(("llamacpp", backend), _VULKAN)
    return f"vLLM has no build for {backend}. Serve a GGUF of the model, after `{command}`"
