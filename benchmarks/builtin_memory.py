"""Compares the plan's memory with the peak resident memory of the built-in engine, on a CPU.

Each family gets random weights in a published model's layer shapes, with fewer layers and
sometimes fewer experts. The engine starts cold, so the peak includes converting the weights. It
then runs as many sequences at once as the plan allows, and enough prompts to fill every pool.
"""

import argparse
import random
import re
import shutil
import tempfile
from pathlib import Path

import berth
from benchmarks import servers
from benchmarks.peers import FOLDER, llama_source
from benchmarks.shapes import Shape, write_checkpoint
from benchmarks.workloads import Workload, download_model
from berth.checkpoints.gguf_header import read_header
from berth.checkpoints.gguf_tokenizer import GgufVocabulary
from berth.engines.base import ReplicaPlan
from berth.utils.units import MIB

_KV_TOKENS, _CONTEXT, _CACHED_TOKENS = 4096, 4096, 32


def _sizes(hidden: int, inner: int, layers: int, heads: int, kv_heads: int, vocab: int) -> dict:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return sizes | {"vocab_size": vocab, "max_position_embeddings": 32768}


_TIED = {"tie_word_embeddings": True}
_CONV = {"layer_types": ["conv", "full_attention"] * 3}
_WINDOWS = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
_DELTA = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
_DELTA_MOE = _DELTA | {"num_experts": 64, "moe_intermediate_size": 512}
_MAMBA = {"layer_types": ["mamba", "attention", "mamba", "mamba"], "mamba_d_state": 128}
# The name of each says whose shape it has, and its vocabulary is the nearest in size to its own.
SHAPES = [
    (Shape(name, model_type, config), vocabulary)
    for name, model_type, vocabulary, config in [
        ("Llama-3.2-3B", "llama", "llama-bpe", _sizes(3072, 8192, 4, 24, 8, 128256) | _TIED),
        (
            "Mistral-Nemo",
            "mistral",
            "llama-bpe",
            _sizes(5120, 14336, 1, 32, 8, 131072) | {"head_dim": 128},
        ),
        (
            "Phi-3-mini",
            "phi3",
            None,
            _sizes(3072, 8192, 4, 32, 32, 49152) | {"original_max_position_embeddings": 32768},
        ),
        ("SmolLM3-3B", "smollm3", "llama-bpe", _sizes(2048, 11008, 4, 16, 4, 128256) | _TIED),
        ("Qwen2.5-3B", "qwen2", "qwen2", _sizes(2048, 11008, 4, 16, 2, 151936) | _TIED),
        ("Qwen3-4B", "qwen3", "qwen2", _sizes(2560, 9728, 4, 32, 8, 151936) | _TIED),
        (
            "Qwen3-30B-A3B",
            "qwen3_moe",
            "qwen2",
            _sizes(2048, 6144, 2, 32, 4, 151936) | {"head_dim": 128},
        ),
        (
            "Gemma-3-4B",
            "gemma3_text",
            "gemma-4",
            _sizes(2560, 10240, 3, 8, 4, 262208) | _WINDOWS | {"sliding_window": 1024},
        ),
        ("LFM2-1.2B", "lfm2", None, _sizes(2048, 12288, 6, 32, 8, 65536) | _CONV),
        (
            "LFM2-8B-A1B",
            "lfm2_moe",
            None,
            _sizes(2048, 7168, 4, 32, 8, 65536) | {"layer_types": _CONV["layer_types"][:4]},
        ),
        (
            "Qwen3.5-4B",
            "qwen3_5_text",
            "command-r",
            _sizes(2560, 9216, 4, 16, 4, 248320) | _DELTA | _TIED,
        ),
        (
            "Qwen3.5-35B-A3B",
            "qwen3_5_moe_text",
            "command-r",
            _sizes(2048, 512, 4, 16, 2, 248320) | _DELTA_MOE,
        ),
        (
            "Qwen3-Next-80B",
            "qwen3_next",
            "qwen2",
            _sizes(2048, 5120, 4, 16, 2, 151936) | _DELTA_MOE,
        ),
        (
            "Gemma-4-E2B",
            "gemma4_text",
            "gemma-4",
            _sizes(1536, 6144, 9, 8, 1, 262144)
            | {
                "layer_types": _WINDOWS["layer_types"] * 3,
                "num_kv_shared_layers": 3,
                "use_double_wide_mlp": True,
            },
        ),
        (
            "Gemma-4-26B-A4B",
            "gemma4_text",
            "gemma-4",
            _sizes(2816, 2112, 3, 16, 8, 262144)
            | _WINDOWS
            | {
                "sliding_window": 1024,
                "hidden_size_per_layer_input": 0,
                "attention_k_eq_v": True,
                "num_global_key_value_heads": 2,
                "enable_moe_block": True,
                "num_experts": 32,
                "top_k_experts": 8,
                "moe_intermediate_size": 704,
            },
        ),
        ("gpt-oss-20b", "gpt_oss", "qwen2", {"num_hidden_layers": 2, "num_local_experts": 32}),
        (
            "Granite-4.0-H-Tiny",
            "granitemoehybrid",
            "llama-bpe",
            _sizes(1536, 512, 4, 12, 4, 100352)
            | _MAMBA
            | _TIED
            | {"mamba_n_heads": 48, "num_local_experts": 64, "num_experts_per_tok": 6},
        ),
        (
            "Nemotron-3-Nano",
            "nemotron_h",
            "llama-bpe",
            {
                "hidden_size": 2688,
                "hybrid_override_pattern": "MEM*M",
                "mamba_num_heads": 64,
                "num_key_value_heads": 2,
                "n_routed_experts": 64,
                "num_experts_per_tok": 6,
                "moe_intermediate_size": 1856,
                "moe_shared_expert_intermediate_size": 3712,
            },
        ),
        ("GLM-4.7-Flash", "glm4_moe_lite", "qwen2", {"num_hidden_layers": 3}),
        (
            "DeepSeek-V3",
            "deepseek_v3",
            "llama-bpe",
            {
                "num_hidden_layers": 1,
                "first_k_dense_replace": 0,
                "n_routed_experts": 8,
                "n_group": 2,
                "topk_group": 1,
                "num_experts_per_tok": 2,
            },
        ),
        ("Ministral-3-3B", "ministral3", "llama-bpe", _sizes(3072, 9216, 4, 32, 8, 131072) | _TIED),
        ("Mixtral-8x7B", "mixtral", None, _sizes(4096, 14336, 1, 32, 8, 49152)),
    ]
]


def write_tokenizer(vocabulary: str | None) -> Path:
    """Returns a folder with one of llama.cpp's test vocabularies, or else with SmolLM2's."""
    if not vocabulary:
        return download_model()
    source = llama_source() / f"models/ggml-vocab-{vocabulary}.gguf"
    if not (folder := FOLDER / f"tokenizer-{vocabulary}").exists():
        with source.open("rb") as file:
            header = read_header(file, source.stat().st_size, keep_vocabulary=True)
        tokenizer = GgufVocabulary(header.metadata, source).build_tokenizer()
        folder.mkdir(parents=True)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text("{}")
    return folder


def fill_pools(url: str, replica: ReplicaPlan) -> None:
    """Leaves a cached prefix in every block, and then runs the most sequences at once.

    Each of the first prompts also saves a recurrent state, so the two steps use all the slots.
    """
    rng = random.Random(0)
    caching = (replica.kv_tokens // _CACHED_TOKENS + 1, _CACHED_TOKENS + 1, 1)
    for count, length, new_tokens in [caching, (replica.max_num_seqs, 2, 6)]:
        prompts = [rng.sample(range(1000, 30000), length) for _ in range(count)]
        Workload("", 0, length, new_tokens).run(url, prompts)


def read_peak_bytes(pid: int) -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def measure(title: str, model: Path, **options: object) -> str:
    """Serves a model with the command of its plan, and returns a row of the table."""
    plan = berth.plan(
        model, engine="builtin", device="cpu", replicas=1, context=_CONTEXT, **options
    )
    (replica,) = plan.models[0].replicas
    with tempfile.TemporaryDirectory() as weight_cache:
        env = {**replica.env, "BERTH_WEIGHT_CACHE": weight_cache}
        with servers.run_server(servers.Setup(title, [*replica.command, "--port"], env)) as server:
            loaded_bytes = read_peak_bytes(server.pid)
            fill_pools(server.url, replica)
            peak_bytes = read_peak_bytes(server.pid)
    usage = replica.memory
    sizes = (
        usage.weights_bytes,
        usage.kv_bytes,
        usage.overhead_bytes,
        usage.total_bytes,
        loaded_bytes,
        peak_bytes,
    )
    cells = [title, replica.flags.text("--precision"), *(f"{size / MIB:,.0f}" for size in sizes)]
    return f"| {' | '.join(cells)} | {usage.total_bytes / peak_bytes - 1:+.1%} |"


def main() -> None:
    names = [shape.name for shape, _ in SHAPES]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.builtin_memory", description=__doc__
    )
    parser.add_argument("--only", nargs="*", choices=names, default=names)
    parser.add_argument("--model", nargs="+", type=Path, default=[], help="also measure these")
    parser.add_argument("--precision")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--kv-tokens", type=int, default=_KV_TOKENS)
    options = vars(parser.parse_args())
    chosen, models = options.pop("only"), options.pop("model")
    options = {key: value for key, value in options.items() if value}

    print("| Shape | Precision | Weights | Cache | Overhead | Plan, MiB | Loaded | Peak | Error |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for model in models:
        print(measure(model.name, model, **options), flush=True)
    by_name = {shape.name: (shape, vocabulary) for shape, vocabulary in SHAPES}
    for shape, vocabulary in map(by_name.get, chosen):
        try:
            folder = write_checkpoint(shape, write_tokenizer(vocabulary))
            print(measure(shape.name, folder, **options), flush=True)
        finally:
            shutil.rmtree(FOLDER / shape.name, ignore_errors=True)


if __name__ == "__main__":
    main()
