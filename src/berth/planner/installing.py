"""The commands that install an engine for a device."""

from berth.settings.runtime import Engine

_CONDA = "conda install -c conda-forge"
_ROCM_WHEELS = "https://wheels.vllm.ai/rocm/"
_COMMANDS: dict[tuple[Engine, str], str] = {
    ("vllm", "cuda"): "pip install vllm",
    ("vllm", "rocm"): f"uv tool install --python 3.12 vllm --extra-index-url {_ROCM_WHEELS}",
    ("llamacpp", "cuda"): f"{_CONDA} 'llama.cpp=*=cuda*'",
    ("llamacpp", "metal"): "brew install llama.cpp",
}
_VULKAN = f"{_CONDA} llama.cpp"  # on Linux it has the CPU and Vulkan back ends
_VLLM_BUILDS = "https://docs.vllm.ai/en/latest/getting_started/installation/"


def install_advice(engine: Engine, backend: str) -> str:
    if command := _COMMANDS.get((engine, backend)):
        return f"Run `{command}`, or give a build's --engine-path"
    if engine == "llamacpp":
        return f"Run `{_VULKAN}`, or give a build's --engine-path"
    if backend in ("cpu", "xpu"):
        return f"Install vLLM's {backend.upper()} build, as in {_VLLM_BUILDS}"
    command = _COMMANDS.get(("llamacpp", backend), _VULKAN)
    return f"vLLM has no build for {backend}. Serve a GGUF of the model, after `{command}`"
