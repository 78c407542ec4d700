"""Mixtral."""

from tests.support.variants.definitions import Converted, Published, Random


def unstack_experts(tensors, saved):
    """Mixtral's first GGUFs have separate tensors for each expert."""
    for name in [name for name in tensors if "_exps" in name]:
        for index, matrix in enumerate(tensors.pop(name)):
            tensors[name.replace("_exps", f".{index}")] = matrix


RANDOM = {
    "mixtral": Random(
        "mixtral", {"num_local_experts": 5, "intermediate_size": 22, "sliding_window": 40}
    ),
}
CONVERTED = {
    "mixtral": Converted(
        "mixtral", {"num_local_experts": 4, "intermediate_size": 256}, "Q4_K_M", "Q4_K"
    ),
    "mixtral-unstacked": Converted(
        "mixtral",
        {"num_local_experts": 3, "intermediate_size": 32},
        edit_gguf=unstack_experts,
        llama_cpp_difference="llama.cpp no longer reads this layout.",
    ),
}
MIXTRAL_8X7B = (
    {"model_type": "mixtral", "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    | {"vocab_size": 32000, "num_local_experts": 8, "num_experts_per_tok": 2}
)
PUBLISHED = {"Mixtral-8x7B": Published(MIXTRAL_8X7B, 46.7)}
