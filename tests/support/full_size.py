"""Random weights in the shapes of real models, for tests on a GPU. Nothing is downloaded."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSpeechSeq2Seq

from berth.protocol.languages import LANGUAGES
from tests.support.engines import DEVICE

# On a CPU, the same tests and benchmarks run with small sizes in place of the real ones.
_USE_SMALL_SIZES = DEVICE == "cpu"

LLAMA_8B = {
    **{"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336},
    **{"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8},
    **{"max_position_embeddings": 131072, "bos_token_id": 128000, "eos_token_id": 128001},
    "rope_parameters": {
        **{"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0},
        **{"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        "original_max_position_embeddings": 8192,
    },
}
_SMALL_LLAMA = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 8}
# Qwen3.5-4B, with 8 of its 32 layers, of which 6 are Gated DeltaNet.
QWEN3_5_4B = {
    **{"vocab_size": 248320, "hidden_size": 2560, "intermediate_size": 9216},
    **{"num_hidden_layers": 8, "num_attention_heads": 16, "num_key_value_heads": 4},
    **{"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "eos_token_id": 248044},
}
_SMALL_QWEN3_5 = _SMALL_LLAMA | {
    **{"vocab_size": 9000, "eos_token_id": 8999, "num_hidden_layers": 4},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
}
WHISPER_LARGE_V3 = {"vocab_size": 51866, "num_mel_bins": 128, "d_model": 1280} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 32), ("attention_heads", 20), ("ffn_dim", 5120))
}
_SMALL_WHISPER = {"d_model": 40, "max_target_positions": 32} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 64))
}


def write_llama(folder):
    config = AutoConfig.for_model("llama", **LLAMA_8B | (_SMALL_LLAMA if _USE_SMALL_SIZES else {}))
    _write_weights(folder, AutoModelForCausalLM, config, torch.bfloat16)
    _write_tokenizer(folder, 128000, ["<|begin_of_text|>", "<|end_of_text|>"])
    return folder


def write_hybrid(folder):
    sizes = QWEN3_5_4B | (_SMALL_QWEN3_5 if _USE_SMALL_SIZES else {})
    config = AutoConfig.for_model("qwen3_5_text", **sizes)
    _write_weights(folder, AutoModelForCausalLM, config, torch.bfloat16)
    _write_tokenizer(folder, config.eos_token_id, ["<|endoftext|>"])
    return folder


def write_whisper(folder):
    sizes = WHISPER_LARGE_V3 | (_SMALL_WHISPER if _USE_SMALL_SIZES else {})
    config = AutoConfig.for_model("whisper", **sizes)
    _write_weights(folder, AutoModelForSpeechSeq2Seq, config, torch.float16)
    special_tokens = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe"]
    special_tokens += ["startoflm", "startofprev", "nospeech", "notimestamps"]
    _write_tokenizer(folder, 50257, [f"<|{name}|>" for name in special_tokens])
    return folder


def _write_weights(folder, auto_class, config, dtype):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        auto_class.from_config(config, dtype=dtype).save_pretrained(folder, max_shard_size="2GB")
    if not _USE_SMALL_SIZES:
        torch.get_device_module(DEVICE).empty_cache()


def _write_tokenizer(folder, size, special_tokens):
    """Write a tokenizer with a token for each byte, and a made-up word for every other id."""
    words = sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"\u0120w{number}" for number in range(len(words), size)]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
