"""Pins the vLLM estimates whose accuracy is published.

The real starts behind those figures are not in the project, so test_vllm_accuracy.py cannot run
everywhere. These cases can. They use every measured constant, and releases on both sides of the
changes in memory use. If one changes, measure the accuracy again before you update it.
"""

import pytest

import berth
from tests.support.shapes import AWQ, LLAMA_8B, QWEN3_30B, write_config

WINDOWS = {"sliding_window": 1024, "layer_types": ["sliding_attention", "full_attention"] * 16}
ENCODER = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
MODELS = {
    "dense": LLAMA_8B,
    "moe": QWEN3_30B,
    "awq": QWEN3_30B | AWQ,
    "windows": LLAMA_8B | WINDOWS,
    "vision": {"model_type": "llava", "text_config": LLAMA_8B, "vision_config": ENCODER},
}
CASES = [
    ("dense", "H100", 1, "0.7.2", 16_094_068_736, 446_592),
    ("dense", "H100", 1, "0.10.1", 16_094_068_736, 449_440),
    ("dense", "H100", 1, "0.17.0", 16_094_068_736, 452_560),
    ("dense", "H100", 2, "0.19.0", 8_064_073_728, 1_000_256),
    ("dense", "T4", 2, "0.10.1", 8_064_073_728, 59_840),
    ("dense", "MI300X", 1, "0.21.0", 16_094_068_736, 1_252_320),
    ("moe", "H100", 2, "0.12.0", 30_578_442_240, 860_080),
    ("moe", "H100", 2, "0.13.0", 30_578_442_240, 849_152),
    ("awq", "L40S", 2, "0.22.0", 8_447_655_936, 624_192),
    ("windows", "H100", 1, "0.20.0", 16_094_068_736, 451_088),
    ("windows", "H100", 1, "0.21.0", 16_094_068_736, 442_192),
    ("vision", "H100", 1, "0.19.0", 16_708_534_272, 443_936),
]


@pytest.mark.parametrize(("model", "gpu", "tp_size", "version", "weights", "kv_tokens"), CASES)
def test_the_estimate_is_unchanged(tmp_path, model, gpu, tp_size, version, weights, kv_tokens):
    plan = berth.plan(
        write_config(tmp_path, MODELS[model]),
        hardware=f"{tp_size}x{gpu}",
        engine="vllm",
        engine_version=version,
        tensor_parallel=tp_size,
        context=16384,
        engine_args="--gpu-memory-utilization 0.9 --max-num-seqs 256",
    )
    (replica,) = plan.models[0].replicas
    assert (replica.memory.weights_bytes, replica.kv_tokens) == (weights, kv_tokens)
