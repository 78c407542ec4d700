"""Ministral 3 and Devstral 2, and Mistral Small 3.1."""

from tests.support.variants.definitions import TIED, Converted, Published, Random, rope

# The prompts pass the original length several times, and the queries' scale grows each time.
YARN = {"factor": 8.0, "original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.3}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}

RANDOM = {
    "ministral3": Random("ministral3", rope("yarn", **YARN) | TIED, wrappers=("mistral3",)),
}
CONVERTED = {
    "ministral3": Converted(
        "ministral3",
        rope("yarn", **YARN | {"factor": 16.0, "mscale_all_dim": 0.6}),
        "Q4_K_M",
        "Q4_K Q6_K",
    ),
}

VISION = "vision_tower|multi_modal_projector"
TEXT_3B = {"model_type": "ministral3", "vocab_size": 131072, "num_attention_heads": 32}
TEXT_3B |= {"hidden_size": 3072, "intermediate_size": 9216, "num_hidden_layers": 26}
TEXT_24B = {"model_type": "mistral", "vocab_size": 131072, "head_dim": 128, "sliding_window": None}
TEXT_24B |= {"hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40}
PUBLISHED = {
    "ministral-3-3b": Published(
        {"model_type": "mistral3", "text_config": TEXT_3B | TIED}, 3.43, unused=VISION
    ),
    "devstral-small-2": Published("Devstral-Small-2-24B-Instruct", 23.57, unused=VISION),
    "mistral-small-3.1": Published(
        {"model_type": "mistral3", "text_config": TEXT_24B, "tie_word_embeddings": False},
        23.57,
        unused=VISION,
    ),
}
