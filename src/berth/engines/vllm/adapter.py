"""What vLLM can run, on which devices, and why it may fail."""

from dataclasses import replace

from berth.checkpoints.checkpoint import Checkpoint
from berth.checkpoints.shape import ModelShape
from berth.config.settings import DeploymentConfig
from berth.engines import base
from berth.engines.base import EngineInstall, EnginePriority, Supported, Unsupported
from berth.engines.base.errors import COMMON_CAUSES
from berth.engines.base.flags import has_command_line_flags
from berth.engines.base.support import unmet_capability_reason
from berth.engines.vllm import versions
from berth.engines.vllm.architectures import find_known_architecture
from berth.engines.vllm.command import build_command
from berth.engines.vllm.flags import VllmFlagTable, VllmSettings
from berth.engines.vllm.install import VllmFinder
from berth.engines.vllm.memory import VllmMemoryEstimator
from berth.engines.vllm.parsers import choose_parsers
from berth.engines.vllm.thought_grammar import TagSupport
from berth.engines.vllm.translate import VllmTranslator
from berth.errors import InputError
from berth.hardware.inventory import Device

# The compute capability, times ten, that the kernels of each quantization method need.
_MIN_CAPABILITY = {"fp8": 80, "awq": 75, "mxfp4": 80, "fp4": 80, "compressed-tensors": 75}
# These may choose a grammar backend other than xgrammar, which alone has structural tags.
_GRAMMAR_FLAGS = ("--structured-outputs-config", "--guided-decoding-")
# The first match wins. The last two patterns also occur in a healthy log, so they must stay last.
_FAILURE_CAUSES = {
    r"estimated maximum model length|larger than the (maximum number of tokens|available KV)": (
        "the KV cache cannot hold the context. Lower --context"
    ),
    r"Free memory on device": "another program has taken GPU memory since the plan was made",
    r"architectures .* are not supported|does not recognize this arch": (
        "this version of vLLM does not know the model's architecture. Update vLLM"
    ),
    r"GatedRepo|gated repo": "the model is gated. Set HF_TOKEN",
    **COMMON_CAUSES,
    r"trust_remote_code": "the model has its own code, which --trust-remote-code allows",
    r"NCCL": "the GPUs could not reach each other. Try NCCL_P2P_DISABLE=1, or --pipeline-parallel",
}


class VllmAdapter(base.EngineAdapter):
    """vLLM: the default engine for safetensors checkpoints on GPUs."""

    name = "vllm"
    title = "vLLM"
    models_summary = "most models in safetensors, on the kind of device that the build is for"
    beams_summary = "slow; streamed only at the end, with no stop strings, penalties or logprobs"
    api_key_variable = "VLLM_API_KEY"
    no_progress_flags = ("--disable-log-stats",)
    no_image_flags = ("--language-model-only",)
    remote_code_flag = "--trust-remote-code"
    capabilities = base.EngineCapabilities(
        formats=("safetensors",),
        tasks=("text", "embedding"),
        takes_flags=True,
        downloads_weights=True,
        embeds_with_text_models=True,
        tensor_parallel=True,
        multi_node=True,
        elastic_kv_cache=True,
        uniform_memory_share=True,
    )
    finder = VllmFinder()
    flag_table_class = VllmFlagTable
    estimator_class = VllmMemoryEstimator
    translator_class = VllmTranslator
    failure_causes = _FAILURE_CAUSES
    build_command = staticmethod(build_command)
    find_known_architecture = staticmethod(find_known_architecture)

    def unsupported_reason(self, checkpoint: Checkpoint, config: DeploymentConfig) -> str | None:
        if config.executor and not config.engine:
            return "--executor is an option of the built-in engine"
        return super().unsupported_reason(checkpoint, config)

    def model_translator(
        self, served: base.ServedModelConfig, plan: base.ReplicaPlan
    ) -> VllmTranslator:
        translator = super().model_translator(served, plan)
        assert isinstance(translator, VllmTranslator)
        parsers = choose_parsers(served, plan)
        version = plan.install.version or versions.LATEST
        has_own_backend = any(flag.key.startswith(_GRAMMAR_FLAGS) for flag in plan.flags.items)
        return replace(
            translator,
            version=version,
            tag_support=TagSupport(version, has_own_backend=has_own_backend),
            has_tool_parser=parsers.has_tool_parser,
            has_reasoning_parser=parsers.has_reasoning_parser,
            restores_tags=parsers.restores_tags,
            reasoning_format=parsers.reasoning_format,
            vocab_size=served.checkpoint.shape.vocab_size,
        )

    def _supports_device(
        self,
        checkpoint: Checkpoint,
        config: DeploymentConfig,
        device: Device,
        install: EngineInstall,
    ) -> Supported | Unsupported:
        is_from_ray = config.ray_options.is_from_ray
        if device.backend == "cpu" and is_from_ray:
            reason = "a Ray config prefers it; --engine builtin is often faster on a CPU"
            return Supported(EnginePriority.DEFAULT, reason)
        if device.backend == "cpu":
            return Supported(EnginePriority.LAST_RESORT, "the built-in engine cannot run it")
        if problem := _unsupported_gpu_reason(checkpoint.shape, config, device, install):
            is_for_vllm = is_from_ray or has_command_line_flags(config.engine_args)
            return Unsupported(problem, priority=EnginePriority.DEFAULT if is_for_vllm else None)
        return Supported(EnginePriority.DEFAULT, "it is the fastest engine on these devices")


def _unsupported_gpu_reason(
    shape: ModelShape, config: DeploymentConfig, device: Device, install: EngineInstall
) -> str | None:
    """Return why this release of vLLM cannot run the model on a GPU that its build reaches."""
    version = install.version or versions.LATEST
    if device.is_slice and version < versions.MIG_SLICES:
        return "vLLM before 0.20 cannot select a MIG slice"
    try:
        settings = VllmSettings(config.engine_args, shape)
    except InputError:  # The estimator reports the bad flag, if vLLM is chosen.
        return None
    requirements = {"vLLM": versions.min_compute_capability(version)}
    if quantization := settings.quantization:
        requirements[quantization.method.upper()] = _MIN_CAPABILITY.get(quantization.method, 0)
    if "bfloat16" in (settings.dtype, config.precision):
        requirements["bfloat16"] = 80
    if settings.has_fp8_kv_cache:
        requirements["an FP8 KV cache"] = 80
    for feature, minimum in requirements.items():
        if reason := unmet_capability_reason(device, feature, minimum):
            return reason
    return None


ADAPTER = VllmAdapter()
