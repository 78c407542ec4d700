"""The GGUF architectures that the built-in engine runs, with one definition for each.

Each undoes what llama.cpp's converter does to its family. It also supplies the values that the
converter does not write, because llama.cpp has them in its code.
"""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name

from berth.checkpoints.gguf_header import GgufHeader
from berth.checkpoints.gguf_translation import (
    GgufArchitecture,
    GgufContents,
    GgufTranslation,
    UnsupportedGguf,
)

# Each value of `general.architecture`, and what makes its definition, which is usually a class.
ARCHITECTURES = {
    "bert": "bert:Bert",
    "deepseek2": "deepseek2:Deepseek2",
    "gemma3": "gemma3:Gemma3",
    "gemma4": "gemma4:Gemma4",
    "gpt-oss": "gpt_oss:GptOss",
    "granite": "granite:Granite",
    "granitehybrid": "granite:Granite",
    "granitemoe": "granite:Granite",
    "lfm2": "lfm2:Lfm2",
    "lfm2moe": "lfm2:Lfm2Moe",
    "llama": "llama:define_llama",
    "mistral3": "mistral3:Mistral3",
    "nemotron_h": "nemotron_h:NemotronH",
    "nemotron_h_moe": "nemotron_h:NemotronH",
    "phi3": "phi3:Phi3",
    "qwen2": "qwen:Qwen2",
    "qwen3": "qwen:Qwen3",
    "qwen35": "qwen3_5:Qwen35",
    "qwen35moe": "qwen3_5:Qwen35Moe",
    "qwen3moe": "qwen:Qwen3Moe",
    "qwen3next": "qwen3_5:Qwen3Next",
    "smollm3": "llama:SmolLM3",
}


def translate(shards: Sequence[GgufHeader]) -> GgufTranslation:
    """Describe a model under transformers' names, or raise UnsupportedGguf."""
    contents = GgufContents(shards)
    if not (class_name := ARCHITECTURES.get(contents.architecture)):
        name, known = contents.architecture[:80], ", ".join(ARCHITECTURES)
        raise UnsupportedGguf(f"its architecture is {name!r}, not one of {known}")
    definition: Callable[[GgufContents], GgufArchitecture] = resolve_name(
        f"{__name__}.{class_name}"
    )
    return definition(contents).translate()
