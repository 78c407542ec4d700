"""Llama, Mistral and SmolLM3."""

from tests.support.shapes import LLAMA_8B
from tests.support.variants.definitions import SCALED, TIED, Converted, Published, Random, rope

BIASES = {"attention_bias": True, "mlp_bias": True}
BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
FOURFOLD = SCALED | {"factor": 4.0, "theta": 5e4}

RANDOM = {
    "llama": Random("llama", BIASES, is_thorough=True),
    "llama3-rope": Random("llama", TIED | rope("llama3", **BANDS, **FOURFOLD)),
    "llama-yarn": Random("llama", rope("yarn", **FOURFOLD)),
    "mistral": Random("mistral", {"sliding_window": 21}, wrappers=("mistral3",), is_thorough=True),
    "smollm3": Random(
        "smollm3",
        {"no_rope_layers": [1, 0, 1], "use_sliding_window": True, "sliding_window": 21}
        | {"pad_token_id": 0, **BIASES},
    ),
}
CONVERTED = {
    "llama": Converted("llama", BIASES, "Q4_K_M", "Q4_K Q6_K"),
    "llama3-rope": Converted(
        "llama",
        TIED | rope("llama3", **BANDS, **SCALED),
        "IQ4_XS attn_q=iq3_s attn_k=tq2_0",
        "IQ4_XS IQ3_S TQ2_0",
    ),
    "llama-fused": Converted(
        "llama",
        {"attention_bias": True} | rope("linear", factor=4.0),
        converter_flags=("--fuse-qkv",),
    ),
    "mistral": Converted(
        "mistral", {"head_dim": 64, "sliding_window": None}, "Q3_K_M attn_k=q2_k", "Q2_K Q3_K"
    ),
    "smollm3": Converted("smollm3", {"num_hidden_layers": 5}, "Q8_0", "Q8_0"),
}
PUBLISHED = {"Llama-3.1-8B": Published(LLAMA_8B, 8.03)}
