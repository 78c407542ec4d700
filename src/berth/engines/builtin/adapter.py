"""Berth's own engine, reached as a process like any other."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from berth.checkpoints import bert
from berth.checkpoints.checkpoint import Checkpoint
from berth.checkpoints.config import CONFIG_FILE, read_config, text_section
from berth.engines.base.adapter import LaunchCommand, ServedModelConfig
from berth.engines.base.translate import RequestTranslator
from berth.errors import InputError
from berth.hardware import masks
from berth.planner.plan import ReplicaPlan
from berth.utils.files import read_json
from berth.utils.units import pluralize

# Each names a module in berth.inference.models.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "phi3", "gemma3_text")
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
_UNSUPPORTED_KEYS = (
    "final_logit_softcapping",
    "attn_logit_softcapping",
    "use_bidirectional_attention",
)
_MAX_HEAD_SIZE = 256
_TORCH_DEVICES = {"rocm": "cuda", "metal": "mps"}
_ENVIRONMENT = {
    # The kernels have their own threads; these libraries' pools would only fight them for cores.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Or glibc keeps each thread's freed buffers apart: 14 MB for each that has made a spectrogram.
    "MALLOC_ARENA_MAX": "1",
}


class BuiltinAdapter:
    name = "builtin"
    runs = "Llama, Mistral, Qwen, Phi-3, Gemma 3, BERT and Whisper; on GPUs, with PyTorch"
    beams = "any width, with streaming, stop strings and logprobs"
    dialect = RequestTranslator()
    api_key_variable = "BERTH_ENGINE_KEY"

    def download(self, source: Checkpoint) -> None:
        source.download()

    def build_command(
        self, served: ServedModelConfig, plan: ReplicaPlan, environ: Mapping[str, str]
    ) -> LaunchCommand:
        # -P keeps the working directory, which may be a stranger's model, off the import path.
        command = [
            plan.device_backend.install.program,
            "-P",
            "-m",
            "berth.inference",
            str(served.checkpoint.path),
        ]
        command += ["--threads", str(plan.threads), "--context", str(plan.context)]
        command += plan.flags.words()
        if served.splits_reasoning and served.checkpoint.shape.task == "text":
            command.append("--split-reasoning")
        if plan.device_backend.backend == "cpu":
            return LaunchCommand(command, masks.CPU_ONLY_ENV | _ENVIRONMENT)
        command += [
            "--device",
            _TORCH_DEVICES.get(plan.device_backend.backend, plan.device_backend.backend),
        ]
        return LaunchCommand(command, masks.make_child_env(plan.devices) | _ENVIRONMENT)

    def describe(self, plan: ReplicaPlan, health: bytes) -> str:
        precision, threads = plan.flags.text("--precision"), pluralize(plan.threads, "thread")
        return f"built-in engine, {precision}, {json.loads(health)['executor']}, {threads}"


def builtin_objection(source: Checkpoint) -> str | None:
    """Why the engine cannot run the model. Only config.json need have been downloaded."""
    if source.shape.format == "gguf":
        return "it is a GGUF"
    if source.shape.speech:
        quantised = read_json(source.path / CONFIG_FILE).get("quantization_config")
        return "it is already quantised" if quantised else None
    try:
        return (_unsupported_embedder if source.shape.is_embedding else _unsupported)(source.path)
    except InputError as error:  # another engine may be less particular
        return str(error).rstrip(".")


def _unsupported(folder: Path) -> str | None:
    raw = read_json(folder / CONFIG_FILE)
    if (text := text_section(raw)).get("model_type") not in FAMILIES:
        return f"its model_type is {raw.get('model_type')!r}, not one of {', '.join(FAMILIES)}"
    if raw.get("quantization_config") or raw.get("quantization"):
        return "it is already quantised. Name the original, and Berth rounds it to int8 as it loads"
    config = read_config(folder)
    rope = config.rope_parameters
    if rope.rope_type not in _ROPE_TYPES:
        return f"its rope_type is {rope.rope_type!r}, not one of {', '.join(_ROPE_TYPES)}"
    if config.head_size % 2 or not 0 < config.head_size <= _MAX_HEAD_SIZE:
        return f"its head_dim is {config.head_size}, not an even number up to {_MAX_HEAD_SIZE}"
    if config.rotary_size % 2 or not 0 < config.rotary_size <= config.head_size:
        return f"its heads would turn {config.rotary_size} of {config.head_size} dimensions"
    if config.model_type != "phi3" and rope.partial_rotary_factor != 1:
        return f"its partial_rotary_factor is {rope.partial_rotary_factor}, not 1"
    usual = ("gelu_pytorch_tanh",) if config.model_type == "gemma3_text" else ("silu", "swish")
    if config.hidden_act not in usual:
        return f"its hidden_act is {config.hidden_act!r}, not {usual[0]}"
    if key := next(filter(text.get, _UNSUPPORTED_KEYS), None):
        return f"it has {key}"
    return None


def _unsupported_embedder(folder: Path) -> str | None:
    if (family := read_json(folder / CONFIG_FILE).get("model_type")) not in bert.FAMILIES:
        return f"it gives embeddings, and is {family!r}, not one of {', '.join(bert.FAMILIES)}"
    config = bert.read_bert_config(folder)
    bert.read_pooling(folder)
    if any(re.search("Classification|QuestionAnswering", name) for name in config.architectures):
        return "it classifies, and gives no embeddings"
    if (config.hidden_act, config.position_embedding_type) != ("gelu", "absolute"):
        return f"it has {config.hidden_act} and {config.position_embedding_type} positions"
    too_wide = config.hidden_size > config.num_attention_heads * _MAX_HEAD_SIZE
    return f"its heads are wider than {_MAX_HEAD_SIZE}" if too_wide else None
