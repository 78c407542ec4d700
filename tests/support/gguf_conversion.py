"""Random checkpoints of every family, put through llama.cpp's own converter and quantizer."""

import io
import json
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file
from tokenizers import ByteLevelBPETokenizer

from tests.support.bare_llama import run_bare_server
from tests.support.checkpoints import build_model, randomize
from tests.support.engines import compute_all_logits, load_executor
from tests.support.llamacpp import real_server

PROSE = Path(__file__).with_name("prose.txt")
VOCAB_SIZE = 320
# Rows are multiples of 256, since llama-quantize uses K-quants and IQ types for no others.
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
ENCODER_SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 130,
    "layer_norm_eps": 1e-3,
}
# One process converts them all, since the converter takes seconds to import PyTorch. It knows a BPE
# tokenizer by a hash of its output, so it is told which kind the tests' small one is.
_CONVERT_ALL = """
import json, pathlib, runpy, sys, traceback
script, *jobs = sys.argv[1:]
sys.path.insert(0, script.rpartition("/")[0])
from conversion.base import TextModel
recognize = TextModel.get_vocab_base_pre
TextModel.get_vocab_base_pre = lambda self, x: recognize(self, x) if len(x) > 1000 else "gpt-2"
for job in jobs:
    sys.argv = [script, *json.loads(job)]
    try:
        runpy.run_path(script, run_name="__main__")
    except (Exception, SystemExit):
        pathlib.Path(sys.argv[1], "error.txt").write_text(traceback.format_exc())
"""


def convert(source, flags_by_folder):
    """Convert each folder to float32, with the converter in llama.cpp's `source`."""
    jobs = [
        json.dumps([str(folder), "--outtype", "f32", "--outfile", f"{folder}/model.gguf", *flags])
        for folder, flags in flags_by_folder.items()
    ]
    _run(sys.executable, "-c", _CONVERT_ALL, source / "convert_hf_to_gguf.py", *jobs)


def find_converted(folder):
    """Return the file that `convert` made of a folder, or fail with the converter's error."""
    assert not (folder / "error.txt").exists(), (folder / "error.txt").read_text()
    return folder / "model.gguf"


def rewrite_tensors(path, edit):
    """Write a float32 GGUF again, after calling a case's `edit_gguf`."""
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    edit(tensors, load_file(path.with_name("model.safetensors")))
    writer = gguf.GGUFWriter(path, reader.fields.pop("general.architecture").contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF."):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(path, file_type, *tensor_types):
    """Run llama-quantize. Each of `tensor_types`, such as `attn_q=q4_1`, overrides the mixture."""
    output = path.with_name(f"{path.stem}-{file_type}.gguf")
    flags = [flag for override in tensor_types for flag in ("--tensor-type", override)]
    flags.append("--allow-requantize")  # With F32, this decodes a quantized file.
    _run(real_server().with_name("llama-quantize"), *flags, path, output, file_type, 1)
    return output


def split(path, folder, max_tensors):
    """Run llama-gguf-split, and return the shards. The first has only the key-values."""
    flags = ["--split-max-tensors", max_tensors, "--no-tensor-first-split"]
    _run(real_server().with_name("llama-gguf-split"), *flags, path, folder / "model")
    return sorted(folder.glob("model-*.gguf"))


def _run(*command):
    result = subprocess.run([*map(str, command)], capture_output=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]


def write_decoder(folder, variant):
    """Write the language model of a `Converted` case, and return it."""
    model = build_model(variant.model_type, SHAPE | variant.settings)
    _save_randomized(model, folder, variant.draws)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": template}
    if variant.tokenizer == "bpe":
        (folder / "tokenizer.json").write_text(_train_byte_level_bpe())
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    else:
        (folder / "tokenizer.model").write_bytes(_train_sentencepiece("bpe"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if variant.prepare:
        variant.prepare(folder)
    return model


def write_encoder(folder, family, pooling_mode, wordpiece_folder):
    """Write an embedding model, and return it. BERT has the vocabulary in `wordpiece_folder`."""
    from transformers import AutoConfig, AutoModel

    is_bert = family == "bert"
    sizes = {} if is_bert else {"vocab_size": VOCAB_SIZE + 2, "type_vocab_size": 1}
    model = AutoModel.from_config(AutoConfig.for_model(family, **ENCODER_SHAPE, **sizes))
    _save_randomized(model, folder, {})
    if is_bert:
        _copy_tokenizer(wordpiece_folder, folder)
    else:
        (folder / "sentencepiece.bpe.model").write_bytes(_train_sentencepiece("unigram"))
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling_mode}))
    return model


def _copy_tokenizer(source, folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)


def _save_randomized(model, folder, draws):
    """Draw every tensor, at a scale where each layer matters and no softmax saturates."""
    import torch

    torch.manual_seed(0)
    randomize(model, draws, lambda weight: weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.3)
    model.save_pretrained(folder)


@cache
def _train_byte_level_bpe():
    tokenizer = ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>"]
    tokenizer.train(str(PROSE), VOCAB_SIZE, show_progress=False, special_tokens=special)
    return tokenizer.to_str()


@cache
def _train_sentencepiece(model_type):
    from sentencepiece import SentencePieceTrainer

    model = io.BytesIO()
    SentencePieceTrainer.train(
        input=PROSE,
        model_writer=model,
        model_type=model_type,
        vocab_size=VOCAB_SIZE,
        byte_fallback=model_type == "bpe",
        control_symbols=["<|endoftext|>"],  # llama.cpp requires this of a model named Phi-3.
        hard_vocab_limit=False,
        minloglevel=2,
    )
    return model.getvalue()


def compute_logprobs(path, token_ids, precision="float32", kind="cpu"):
    """Return the built-in engine's log-probabilities at every position."""
    logits = compute_all_logits(load_executor(path, precision, kind=kind), token_ids)
    return logits - np.log(np.exp(logits, dtype=np.float64).sum(axis=1, keepdims=True))


def compare_with_llama_server(path, token_ids, lengths, *all_logprobs, top=VOCAB_SIZE, flags=()):
    """Return each array's differences from llama-server, for its `top` most likely tokens.

    An array has the log-probabilities at every position. Those after each of `lengths` are used.
    """
    # The bias applies after the probabilities are taken. It avoids a token that is half a letter.
    body = {"n_predict": 1, "n_probs": top, "logit_bias": [[VOCAB_SIZE - 1, 100]]}
    expected = []
    flags = ("-c", 1024, "-np", 1, "--fit", "off", "--no-warmup", *flags)
    with run_bare_server(path, *flags) as client:
        for length in lengths:
            reply = client.post("/completion", json=body | {"prompt": token_ids[:length]}).json()
            tokens = reply["completion_probabilities"][0]["top_logprobs"]
            expected += [(length - 1, token["id"], token["logprob"]) for token in tokens]
    rows, columns, values = zip(*expected, strict=True)
    return [np.abs(logprobs[rows, columns] - values) for logprobs in all_logprobs]
