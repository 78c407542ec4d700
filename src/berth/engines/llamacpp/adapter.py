"""What llama.cpp can run, and why it may fail."""

from collections.abc import Sequence
from dataclasses import replace

from berth.engines import base
from berth.engines.base import FailureDiagnosis, ReplicaPlan, RequestTranslator, ServedModelConfig
from berth.engines.base.errors import COMMON_CAUSES
from berth.engines.llamacpp.command import build_command
from berth.engines.llamacpp.flags import LlamaCppFlagTable
from berth.engines.llamacpp.install import LlamaCppFinder
from berth.engines.llamacpp.memory import LlamaCppMemoryEstimator
from berth.engines.llamacpp.prefill import read_prefill_default
from berth.engines.llamacpp.translate import LlamaCppTranslator

_UNKNOWN_MODEL = "this build does not know the model's architecture. Update llama.cpp"


class LlamaCppAdapter(base.EngineAdapter):
    """llama.cpp: the engine for GGUF checkpoints, on any device that one of its builds lists."""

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


ADAPTER = LlamaCppAdapter()
