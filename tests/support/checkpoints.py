"""Small random checkpoints that transformers writes, and a few real ones from the hub."""

import contextlib
import json
import re
from copy import deepcopy
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.variants.definitions import ABSENT

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

# No size is a multiple of a kernel's tile, and head_dim is not hidden_size / num_attention_heads.
SHAPE = {
    "vocab_size": 259,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
    "bos_token_id": 256,
    "eos_token_id": [257, 258],
}
# A mean and a deviation for the tensors that would otherwise do little. With these decay rates,
# some heads of a recurrent layer remember a few tokens, and others hundreds.
DRAWS = {r"A_log$": (-2, 1.5), r"conv(1d)?\.weight$": (0, 0.5), r"sinks$": (1, 1)}


@cache
def download(repository):
    return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"]))


def write_random(folder, family, settings, draws=(), *, dtype="bfloat16", shard="100KB"):
    """Write a small causal language model in which every parameter and buffer is random."""
    import torch

    model = build_model(family, SHAPE | settings)
    randomize(model, dict(draws), lambda weight: 0.15)
    model.lm_head.weight[257:] *= 2.5  # so that answers end early, and at different lengths
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    write_byte_tokenizer(folder)
    return folder


def build_model(family, settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    present = deepcopy({key: value for key, value in settings.items() if value is not ABSENT})
    config = AutoConfig.for_model(family, **present)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def randomize(model, draws, choose_deviation):
    """Draw every tensor that is saved. A factor, which transformers starts at 1, stays near 1."""
    saved = model.eval().requires_grad_(False).state_dict()
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in saved]
    for name, weight in (*model.named_parameters(), *buffers):
        usual = float((weight == 1).all()), choose_deviation(weight)
        matches = (draw for key, draw in (*draws.items(), *DRAWS.items()) if re.search(key, name))
        weight.normal_(*next(matches, usual))


def write_byte_tokenizer(folder):
    """Write a tokenizer with a token for each byte, so a non-ASCII character takes several."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    settings = {"eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@contextlib.contextmanager
def edit_tensors(folder):
    """Yield an unsharded checkpoint's tensors by name, and save the dict afterwards."""
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path, {"format": "pt"})


def load_reference(folder):
    """Load a checkpoint with transformers, in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float32, "experts_implementation": "eager"}  # eager takes any width
    model, info = AutoModelForCausalLM.from_pretrained(folder, **options, output_loading_info=True)
    assert not info["missing_keys"], "transformers has drawn these tensors afresh."
    return model.eval()
