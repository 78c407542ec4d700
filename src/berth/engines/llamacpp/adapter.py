"""What llama.cpp can run, and why it may fail."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.settings import DeploymentConfig
from berth.engines import base
from berth.engines.base import (
    EngineInstall,
    EnginePriority,
    FailureDiagnosis,
    ReplicaPlan,
    RequestTranslator,
    ServedModelConfig,
    Supported,
)
from berth.engines.base.errors import COMMON_CAUSES
from berth.engines.llamacpp.architectures import find_known_architecture
from berth.engines.llamacpp.command import build_command
from berth.engines.llamacpp.flags import LlamaCppFlagTable
from berth.engines.llamacpp.install import LlamaCppFinder
from berth.engines.llamacpp.memory import LlamaCppMemoryEstimator
from berth.engines.llamacpp.prefill import read_prefill_default
from berth.engines.llamacpp.translate import LlamaCppTranslator
from berth.hardware.inventory import Device

_UNKNOWN_MODEL = "this build does not know the model's architecture. Update llama.cpp"


class LlamaCppAdapter(base.EngineAdapter):
    """llama.cpp: the default engine for GGUF files on GPUs, and the second choice on a CPU."""

    name = "llamacpp"
    title = "llama.cpp"
    models_summary = (
        "GGUF files, on a CPU or any GPU that a build reaches; images too, with a projector"
    )
    beams_summary = "none"
    api_key_variable = "LLAMA_API_KEY"
    no_progress_flags = ("--no-slots",)
    no_image_flags = ("--no-mmproj",)
    failure_causes = {"unknown model architecture": _UNKNOWN_MODEL} | COMMON_CAUSES
    capabilities = base.EngineCapabilities(
        formats=("gguf",),
        tasks=("text", "embedding"),
        takes_flags=True,
        embeds_with_text_models=True,
        prefers_layer_split=True,
        selects_devices_by_name=True,
    )
    finder = LlamaCppFinder()
    flag_table_class = LlamaCppFlagTable
    estimator_class = LlamaCppMemoryEstimator
    translator_class = LlamaCppTranslator
    build_command = staticmethod(build_command)
    find_known_architecture = staticmethod(find_known_architecture)

    def _supports_device(
        self,
        checkpoint: Checkpoint,
        config: DeploymentConfig,
        device: Device,
        install: EngineInstall,
    ) -> Supported:
        if device.backend != "cpu":
            return Supported(EnginePriority.DEFAULT, "it is the default for a GGUF file on a GPU")
        if any(_is_named_by(path, install) for path in config.engine_paths):
            return Supported(EnginePriority.DEFAULT, "you named it with --engine-path")
        return Supported(EnginePriority.LAST_RESORT, "the checkpoint is in GGUF format")

    def model_translator(self, served: ServedModelConfig, plan: ReplicaPlan) -> RequestTranslator:
        translator = super().model_translator(served, plan)
        assert isinstance(translator, LlamaCppTranslator)
        # llama-server keeps a position free for a decoder's next token, even when it only embeds.
        max_tokens = plan.context if "bert" in served.checkpoint.shape.family else plan.context - 1
        return replace(
            translator,
            prefill_default=read_prefill_default(plan),
            max_embedding_tokens=min(max_tokens, plan.flags.count("-ub", "--ubatch-size") or 512),
        )

    def diagnose(self, plan: ReplicaPlan, status: int, log: Sequence[str]) -> FailureDiagnosis:
        """Diagnose the log. A replica on several devices may also have met a driver's bug."""
        diagnosis, device_id = super().diagnose(plan, status, log), plan.devices[0].id
        if len(plan.devices) == 1:
            return diagnosis
        hint = f"some drivers fail with several devices. Try one device: --device {device_id}"
        return replace(diagnosis, cause="; or ".join(filter(None, [diagnosis.cause, hint])))


def _is_named_by(engine_path: str, install: EngineInstall) -> bool:
    """Whether an --engine-path is this build or its folder, and not another engine's."""
    if install.assumed:  # Only the path's name can tell.
        return "llama" in engine_path.lower()
    # Path.expanduser would raise for an unknown `~user`.
    path = Path(os.path.expanduser(engine_path)).absolute()  # noqa: PTH111
    return Path(install.program).is_relative_to(path)


ADAPTER = LlamaCppAdapter()
