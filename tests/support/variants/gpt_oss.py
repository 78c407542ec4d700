"""gpt-oss."""

from tests.support.variants.definitions import SCALED, Converted, Published, Random, rope

SETTINGS = {"sliding_window": 40, "num_local_experts": 5, "num_experts_per_tok": 3}
# With these biases, about a tenth of the gates and a fifth of the up projections are clamped.
DRAWS = {r"gate_up_proj_bias": (0, 5), r"down_proj$": (0, 0.01)}


def as_released(config, tensors):
    """OpenAI's config.json is older than rope_parameters and swiglu_alpha."""
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    del config["swiglu_alpha"]


def without_defaults(config, tensors):
    for key in ("layer_types", "attention_bias", "rms_norm_eps", "swiglu_limit"):
        del config[key]


RANDOM = {
    "gpt_oss": Random(
        "gpt_oss",
        SETTINGS | rope("yarn", **SCALED, truncate=False),
        draws=DRAWS,
        spellings={"as released": as_released, "without defaults": without_defaults},
    )
}
CONVERTED = {
    # llama.cpp rounds YaRN's range whatever the file says, so only that setting can be compared.
    "gpt_oss": Converted(
        "gpt_oss",
        SETTINGS | rope("yarn", **SCALED, truncate=True) | {"intermediate_size": 96},
        "MXFP4_MOE",
        "MXFP4 Q8_0",
        draws={r"gate_up_proj_bias": (0, 5), r"down_proj$": (0, 0.005)},
        tokenizer="bpe",
    )
}
PUBLISHED = {"gpt-oss-20b": Published("gpt-oss-20b", 20.91, is_stacked=True)}
