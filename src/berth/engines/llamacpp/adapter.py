"""What llama.cpp can run, and on which devices."""

from berth.engines import base
from berth.engines.llamacpp.command import build_command
from berth.engines.llamacpp.errors import diagnose
from berth.engines.llamacpp.flags import LlamaCppFlagTable
from berth.engines.llamacpp.install import LlamaCppFinder
from berth.engines.llamacpp.memory import LlamaCppMemoryEstimator
from berth.engines.llamacpp.translate import LlamaCppTranslator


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
    diagnose = staticmethod(diagnose)


ADAPTER = LlamaCppAdapter()
