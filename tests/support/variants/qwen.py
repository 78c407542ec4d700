"""Qwen2, Qwen3 and Qwen3's mixture of experts."""

from tests.support.shapes import QWEN3_30B
from tests.support.variants.definitions import SCALED, TIED, Converted, Published, Random, rope

WINDOW = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
ROUTER = {"num_experts_per_tok": 3, "norm_topk_prob": True}

RANDOM = {
    "qwen2": Random("qwen2", WINDOW, is_thorough=True),
    "qwen3": Random("qwen3", {"num_key_value_heads": 1, "head_dim": 128}),
    "qwen3_moe": Random(
        "qwen3_moe",
        ROUTER | {"num_experts": 7, "moe_intermediate_size": 22, "mlp_only_layers": [1]},
        is_thorough=True,
    ),
}
CONVERTED = {
    "qwen2": Converted("qwen2", rope("yarn", **SCALED), "Q5_K_M attn_q=q5_1", "Q5_K Q5_1"),
    "qwen3": Converted("qwen3", TIED | {"head_dim": 64}, "Q4_0 ffn_up=q4_1", "Q4_0 Q4_1"),
    "qwen3_moe": Converted(
        "qwen3_moe",
        TIED | ROUTER | {"num_experts": 5, "moe_intermediate_size": 256},
        "Q4_K_M ffn_gate_exps=mxfp4",
        "Q4_K MXFP4",
        tokenizer="bpe",
    ),
}
PUBLISHED = {"Qwen3-30B-A3B": Published(QWEN3_30B, 30.5)}
