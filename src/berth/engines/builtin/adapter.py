"""What the built-in engine can run, and where it is the best choice."""

import contextlib
import json
from functools import lru_cache

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.settings import DeploymentConfig
from berth.engines import base
from berth.engines.base import EngineInstall, EnginePriority, ReplicaPlan, Supported, Unsupported
from berth.engines.base.flags import has_command_line_flags
from berth.engines.base.support import unmet_capability_reason
from berth.engines.builtin.command import build_command
from berth.engines.builtin.flags import llamacpp_flags_reason
from berth.engines.builtin.install import KERNELS, BuiltinFinder
from berth.engines.builtin.memory import BuiltinMemoryEstimator
from berth.engines.builtin.prequantized import rate_prequantized
from berth.engines.builtin.translate import BuiltinTranslator, GgufTranslator
from berth.engines.builtin.weights import count_weights_bytes, is_prequantized
from berth.engines.llamacpp.flags import LlamaCppFlagTable
from berth.engines.vllm.flags import VllmFlagTable, read_dtype
from berth.errors import InputError
from berth.hardware.inventory import Device
from berth.models import registry
from berth.utils.units import pluralize

_MAX_WEIGHTS_FRACTION = 0.75  # 16-bit weights above this share of a GPU leave beams no KV cache.
# The planner asks once for each device, and the answer depends only on the checkpoint.
_unsupported_model_reason = lru_cache(maxsize=64)(registry.unsupported_reason)


class BuiltinAdapter(base.EngineAdapter):
    """Berth's own engine: the default on a CPU, and for speech, embeddings and beam search.

    The engine has no flags of its own. It borrows vLLM's flag table for a safetensors model, and
    llama.cpp's for a GGUF file, so that it can tell what a recipe asks of those engines.
    """

    name = "builtin"
    title = "the built-in engine"
    models_summary = (
        f"the model types {', '.join(registry.MODEL_TYPES)}, in safetensors or GGUF; on GPUs, with "
        "PyTorch"
    )
    beams_summary = "any width, with streaming, stop strings and logprobs"
    api_key_variable = "BERTH_ENGINE_KEY"
    bad_input_status = InputError.exit_status
    capabilities = base.EngineCapabilities(
        formats=("safetensors", "gguf"),
        tasks=("text", "speech", "embedding"),
        beam_scores=True,
        elastic_kv_cache=True,
    )
    finder = BuiltinFinder()
    flag_table_class = VllmFlagTable
    estimator_class = BuiltinMemoryEstimator
    translator_class = BuiltinTranslator
    build_command = staticmethod(build_command)

    def unsupported_reason(self, checkpoint: Checkpoint, config: DeploymentConfig) -> str | None:
        reason = super().unsupported_reason(checkpoint, config)
        reason = reason or _unsupported_model_reason(checkpoint)
        if checkpoint.format == "gguf" and not (config.engine or config.executor):
            return reason or llamacpp_flags_reason(config)
        return reason

    def find_known_architecture(self, checkpoint: Checkpoint) -> str | None:
        return None if _unsupported_model_reason(checkpoint) else checkpoint.shape.family

    def _supports_device(
        self,
        checkpoint: Checkpoint,
        config: DeploymentConfig,
        device: Device,
        install: EngineInstall,
    ) -> Supported | Unsupported:
        shape, is_cpu = checkpoint.shape, device.backend == "cpu"
        if not is_cpu and (unsupported := _check_gpu(config, device)):
            return unsupported
        lacks_kernels = is_cpu and KERNELS in install.missing_components
        if is_prequantized(checkpoint) and (config.executor or not lacks_kernels):
            return rate_prequantized(checkpoint, config, device, install)
        if config.executor:
            return Supported(EnginePriority.PREFERRED, "you chose it with --executor")
        if shape.is_speech:
            return Supported(EnginePriority.PREFERRED, "it is the only engine for speech models")
        if lacks_kernels:
            drawback = "the built-in engine has no CPU kernels"
            return Supported(EnginePriority.INCOMPLETE, "no other engine is installed", drawback)
        if shape.is_embedding and not config.engine_args:
            return Supported(EnginePriority.PREFERRED, "it needs little memory for embeddings")
        if is_cpu:
            return Supported(EnginePriority.FALLBACK, "it needs nothing more to be installed")
        # vLLM's beam search makes a request for each beam and token, which is far slower.
        fits = (
            count_weights_bytes(checkpoint, "bfloat16") < _MAX_WEIGHTS_FRACTION * device.free_bytes
        )
        is_split = (config.tensor_parallel or 1) * (config.pipeline_parallel or 1) > 1
        needs_other_engine = is_split or has_command_line_flags(config.engine_args)
        if config.uses_beam_search and fits and not needs_other_engine:
            return Supported(EnginePriority.PREFERRED, "it batches beam searches of any width")
        return Supported(EnginePriority.FALLBACK, "no other installed engine can run it there")

    def install_problem(
        self, install: EngineInstall, plan: ReplicaPlan | None = None
    ) -> str | None:
        uses_torch = plan is not None and plan.flags.text("--executor") == "torch"
        if uses_torch or KERNELS not in install.missing_components:
            return None
        return (
            "The built-in engine has no CPU kernels, because Berth was installed without a C "
            "compiler or Python's headers. Install those (on Debian, gcc and python3-dev), and "
            "then reinstall Berth with `pip install --force-reinstall --no-cache-dir`. vLLM, "
            "llama.cpp and --executor torch do not need the kernels."
        )

    def borrowed_flag_table(self, checkpoint: Checkpoint) -> base.FlagTable:
        return LlamaCppFlagTable() if checkpoint.format == "gguf" else VllmFlagTable()

    def model_translator(
        self, served: base.ServedModelConfig, plan: ReplicaPlan
    ) -> base.RequestTranslator:
        translator = super().model_translator(served, plan)
        if served.checkpoint.format != "gguf":
            return translator
        return GgufTranslator(**vars(translator), has_vision=served.checkpoint.has_vision)

    def build_conversion_command(self, plan: ReplicaPlan) -> base.LaunchCommand | None:
        if plan.flags.text("--executor") == "torch":
            return None
        return base.LaunchCommand([*plan.command, "--convert-only"], plan.env)

    def describe_install(self, install: EngineInstall) -> str:
        return self.title if "cpu" in install.backends else f"{self.title} under PyTorch"

    def takes_images(self, checkpoint: Checkpoint, plan: ReplicaPlan) -> bool:
        return False

    def describe(self, plan: ReplicaPlan, health: bytes) -> str:
        precision, threads = plan.flags.text("--precision"), pluralize(plan.threads, "thread")
        names: dict[str | None, str] = {"stored": "weights as stored", "mixed": "mixed precision"}
        weights = names.get(precision, precision)
        return f"built-in engine, {weights}, {json.loads(health)['executor']}, {threads}"


def _check_gpu(config: DeploymentConfig, device: Device) -> Unsupported | None:
    """Return why the settings keep the engine off a GPU, or None if they do not."""
    if config.executor == "cpu":
        return Unsupported("--executor cpu is for a CPU", by_request=True)
    if config.precision in ("mixed", "int8", "int4") and not config.executor:
        return Unsupported(f"--precision {config.precision} is for a CPU", by_request=True)
    if config.kv_precision == "int8" and not config.executor:
        return Unsupported("the built-in engine's int8 KV cache is for a CPU", by_request=True)
    with contextlib.suppress(InputError):  # The estimator reports a bad --dtype.
        is_bfloat16 = (config.precision or read_dtype(config.engine_args)) == "bfloat16"
        if is_bfloat16 and (reason := unmet_capability_reason(device, "bfloat16", 80)):
            return Unsupported(reason, needs_gpu=True)
    return None


ADAPTER = BuiltinAdapter()
