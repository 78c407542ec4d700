"""Tiny checkpoints whose weights spell fixed answers, for any engine and any chat template.

A *cue* is a text that has a token of its own. The model answers with the script of the last-listed
cue that its context holds anywhere, or with the default script if it holds none. A script is a
list of pieces, and each piece is a token too.

The model is a one-layer Llama. Every token embeds as a one-hot vector. Its one attention head looks
for cues, and the output head scores a piece once for following the previous token and once for
being in the cue's script, so only the right piece scores twice.
"""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.support.tools import CHATML_WITH_TOOLS

END = "<|im_end|>"
_HEAD_DIM = 64
_CUE_SCORE = 30  # Each cue's attention score is this far above that of the cue before it.

GREETING = ["Hello", " there", ", friend."]
ANSWER = ["It is", " sunny", " in Oslo", " today."]
CODE = ["    return", " a + b"]
REASONING = ["<think>", "The user", " asks about", " the sky.", "</think>", "Blue", ", mostly."]
# The template of the `agent_server` fixture. Like Qwen3's, it has tools and thinking.
AGENT_TEMPLATE = CHATML_WITH_TOOLS.replace(
    '{{ m.content or "" }}',
    '{% if m.role == "tool" %}<tool_response>{{ m.content }}</tool_response>'
    "{% else %}{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    '{{ m.content or "" }}{% endif %}',
).removesuffix("{% endif %}") + (
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def call_script(name, arguments):
    """Return the pieces of one tool call in Hermes's format."""
    opening = f'\n{{"name": "{name}", "arguments": '
    return ["<tool_call>", opening, f"{json.dumps(arguments)}}}\n", "</tool_call>"]


AGENT_SCRIPTS = {
    **dict.fromkeys(("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"), CODE),
    "Think first.": REASONING,
    "<think></think>": GREETING,
    "What is the weather?": call_script("weather", {"city": "Oslo"}),
    "<tool_response>": ANSWER,
}


def write_scripted_model(
    folder, scripts=AGENT_SCRIPTS, default=GREETING, *, template=AGENT_TEMPLATE, context=4096
):
    """Write the checkpoint. `convert_smollm` turns it into a GGUF file."""
    folder.mkdir(parents=True, exist_ok=True)
    all_scripts = [default, *scripts.values()]
    words = list(dict.fromkeys([*scripts, *(piece for s in all_scripts for piece in s)]))
    tokenizer = _write_tokenizer(folder, words, template)
    tensors = _build_tensors(tokenizer, words, list(scripts), all_scripts)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    vocab_size, hidden_size = tensors["lm_head.weight"].shape
    config = {
        **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "float32"},
        **{"vocab_size": vocab_size, "hidden_size": hidden_size, "intermediate_size": 64},
        **{"num_hidden_layers": 1, "head_dim": _HEAD_DIM, "max_position_embeddings": context},
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), hidden_size // _HEAD_DIM),
        **{"rope_theta": 1e12, "rms_norm_eps": 1e-6, "tie_word_embeddings": False},
        **{"bos_token_id": tokenizer.token_to_id(END), "eos_token_id": tokenizer.token_to_id(END)},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _write_tokenizer(folder, words, template):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    merge = (letters[-1], letters[-1])  # llama.cpp refuses a vocabulary that has no merges.
    vocabulary = {token: i for i, token in enumerate([*letters, "".join(merge)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [merge]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", END])
    assert tokenizer.add_tokens([AddedToken(w, normalized=False) for w in words]) == len(words)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": END, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def _build_tensors(tokenizer, words, cues, scripts):
    # The hidden state has a dimension for ordinary tokens, one for each word, and one per script.
    dims = {word: dim for dim, word in enumerate(words, 1)}
    first_script_dim = len(words) + 1
    size = -(-(first_script_dim + len(scripts)) // _HEAD_DIM) * _HEAD_DIM
    unit = size**-0.5  # RMSNorm scales a one-hot vector by the inverse of this.
    embedding, head = np.zeros((2, tokenizer.get_vocab_size(), size), np.float32)
    query, key, value, output = np.zeros((4, size, size), np.float32)

    embedding[:, 0] = 1
    for word, dim in dims.items():
        embedding[tokenizer.token_to_id(word)] = np.eye(size)[dim]
    query[_HEAD_DIM - 1] = unit * _HEAD_DIM**0.5  # RoPE hardly turns a head's last dimension.
    value[0] = unit
    for number, cue in enumerate(cues, 1):
        key[_HEAD_DIM - 1, dims[cue]] = unit * number * _CUE_SCORE
        value[[0, number], dims[cue]] = 0, unit
    for number, script in enumerate(scripts):
        output[first_script_dim + number, number] = 1
        for previous, piece in pairwise([None, *script, END]):
            head[
                tokenizer.token_to_id(piece), [dims.get(previous, 0), first_script_dim + number]
            ] = 8
    head[:, [dims[cue] for cue in cues]] += head[:, :1]  # A prompt may also end with a cue.
    for number, script in enumerate(scripts):
        for previous in [None, *script]:
            scores = head[:, dims.get(previous, 0)] + head[:, first_script_dim + number]
            assert (scores == 16).sum() == 1, f"two pieces could follow {previous!r}"

    mlp, layer = np.zeros((64, size), np.float32), "model.layers.0"
    attention = {"q": query, "k": key, "v": value, "o": output}
    norms = (f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm", "model.norm")
    tensors = {
        **{"model.embed_tokens": embedding, "lm_head": head},
        **{f"{layer}.self_attn.{name}_proj": weight for name, weight in attention.items()},
        **{f"{layer}.mlp.gate_proj": mlp, f"{layer}.mlp.up_proj": mlp},
        f"{layer}.mlp.down_proj": mlp.T,
        **{name: np.ones(size, np.float32) for name in norms},
    }
    return {f"{name}.weight": np.array(tensor, order="C") for name, tensor in tensors.items()}
