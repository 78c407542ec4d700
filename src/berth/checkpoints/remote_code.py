"""Whether transformers must run a checkpoint's own Python code to load it.

A checkpoint offers its code through `auto_map`. Many still do so long after transformers has gained
their architecture, and then the code is not needed.
"""

from dataclasses import dataclass

from berth.checkpoints.templates import TOKENIZER_CONFIG_FILE
from berth.utils.validation import Json

# The architectures of transformers 5.19 whose checkpoints or fine-tunes have an `auto_map`. Kimi's
# are left out, because their tokenizer exists only as the checkpoint's code.
_NATIVE_NAMES = """
    afmoe apertus arcee aria axk1 axk2 bamba bert bitnet bloom cohere cohere2 dbrx deepseek_ocr2
    deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dots1 ernie4_5 ernie4_5_moe exaone4 exaone4_5
    exaone_moe falcon falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4 glm glm4 glm4_moe
    glm4_moe_lite glm4v glm4v_moe glm5_next glm_moe_dsa gpt2 gpt_bigcode gpt_neox gpt_oss granite
    granitemoe granitemoehybrid hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl hy_v3 hy_v4 hyperclovax
    jais2 jamba jetmoe laguna lfm2 lfm2_moe lfm2_vl llama llama4 longcat_flash mimo_v2_flash
    minicpm3 minimax minimax_m2 minimax_m3_vl ministral3 mistral mistral3 mixtral modernbert mpt
    nemotron nemotron_h nomic_bert olmo olmo2 olmo3 olmoe phi phi3 phimoe qwen2 qwen2_5_vl qwen2_moe
    qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe roberta seed_oss
    smollm3 solar_open stablelm starcoder2 step3p7 xlm-roberta youtu zamba2 zaya
"""
NATIVE_MODEL_TYPES = frozenset(_NATIVE_NAMES.split())


@dataclass(frozen=True)
class RemoteCode:
    """The code that a checkpoint brings.

    Attributes:
        source_file: The file whose `auto_map` names the code.
        is_needed: The checkpoint does not load without it.
    """

    source_file: str
    is_needed: bool


def find_remote_code(
    config: Json, tokenizer_config: Json, *, has_tokenizer_file: bool
) -> RemoteCode | None:
    """Return None for a checkpoint with no code. `has_tokenizer_file` refers to tokenizer.json."""
    is_native = str(config.get("model_type")) in NATIVE_MODEL_TYPES
    found = []
    if isinstance(classes := config.get("auto_map"), dict) and classes:
        # Without a configuration class of its own, the model type must be one of transformers'.
        found.append(RemoteCode("config.json", "AutoConfig" in classes and not is_native))
    classes = tokenizer_config.get("auto_map")  # Older checkpoints have a list of tokenizers.
    if classes and (not isinstance(classes, dict) or "AutoTokenizer" in classes):
        found.append(RemoteCode(TOKENIZER_CONFIG_FILE, not (is_native and has_tokenizer_file)))
    return max(found, key=lambda code: code.is_needed, default=None)
