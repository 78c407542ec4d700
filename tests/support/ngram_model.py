"""The weights of a one-layer Llama that recites scripts in which tokens may repeat.

Every token embeds as the bits of its id. One attention head finds the last-listed cue in the
context, and the others copy the tokens just before the current one. The MLP has a neuron for each
step of each script, which fires if the cue and the last four tokens are those of that step. A model
that matches no step starts its script again.
"""

import numpy as np

HEAD_DIM, NUM_HEADS, ROPE_THETA = 64, 4, 1e12
_SIZE = HEAD_DIM * NUM_HEADS
_BITS = 10
# The hidden state: a constant, the token's own cue, the context's cue, four tokens, and the output.
_ONE, _OWN_CUE, _CUE, _TOKENS, _OUTPUT = 0, 1, 17, 33, 33 + NUM_HEADS * _BITS
_CUE_SCORE = 30  # Each cue's attention score is this far above that of the cue before it.
_OFFSET_SCORE = 40
_NUM_FREQUENCIES = 10  # The slowest of these does not complete a turn within the context.


def build_tensors(vocab_size, cues, scripts):
    """`scripts` has a list of scripts for no cue, and then one for each cue. All are token ids.

    The model recites the first script of the list that a grammar allows.
    """
    assert vocab_size <= 2**_BITS and len(scripts) <= _CUE - _OWN_CUE
    codes = (np.arange(vocab_size)[:, None] >> np.arange(_BITS) & 1) * 2 - 1
    embedding = np.zeros((vocab_size, _SIZE))
    embedding[:, [_ONE, _OWN_CUE]] = 1
    embedding[:, _TOKENS : _TOKENS + _BITS] = codes
    for number, cue in enumerate(cues, 1):
        embedding[cue, [_OWN_CUE, _OWN_CUE + number]] = 0, 1
    mlp, head = _build_mlp(codes, scripts)
    # Each norm's weight undoes its scaling, since all hidden states there have the same length.
    before, after = (2 + _BITS) / _SIZE, (3 + NUM_HEADS * _BITS) / _SIZE
    layer = {
        **{f"self_attn.{name}_proj": w for name, w in _build_attention(len(scripts)).items()},
        **{f"mlp.{name}_proj": weight for name, weight in mlp.items()},
        "input_layernorm": np.full(_SIZE, before**0.5),
        "post_attention_layernorm": np.full(_SIZE, after**0.5),
    }
    tensors = {f"model.layers.0.{name}": weight for name, weight in layer.items()}
    tensors |= {"model.embed_tokens": embedding, "lm_head": head}
    tensors["model.norm"] = np.full(_SIZE, after**0.5)
    return {f"{name}.weight": np.array(t, np.float32, order="C") for name, t in tensors.items()}


def _build_attention(num_scripts):
    query, key, value, output = np.zeros((4, _SIZE, _SIZE))
    query[HEAD_DIM - 1, _ONE] = HEAD_DIM**0.5  # RoPE hardly turns a head's last dimension.
    for number in range(num_scripts):
        key[HEAD_DIM - 1, _OWN_CUE + number] = number * _CUE_SCORE
        value[number, _OWN_CUE + number] = output[_CUE + number, number] = 1
    pairs, bits = np.arange(_NUM_FREQUENCIES), np.arange(_BITS)
    frequencies = ROPE_THETA ** (-2 * pairs / HEAD_DIM)
    for offset in range(1, NUM_HEADS):  # The query is turned back to the position that it seeks.
        start = offset * HEAD_DIM
        query[start + pairs, _ONE] = _OFFSET_SCORE * np.cos(offset * frequencies)
        query[start + pairs + HEAD_DIM // 2, _ONE] = -_OFFSET_SCORE * np.sin(offset * frequencies)
        key[start + pairs, _ONE] = HEAD_DIM**0.5
        value[start + bits, _TOKENS + bits] = 1
        output[_TOKENS + offset * _BITS + bits, start + bits] = 1
    return {"q": query, "k": key, "v": value, "o": output}


def _build_mlp(codes, scripts):
    steps = {}
    for number, choices in enumerate(scripts):
        for rank, script in enumerate(choices):
            following = {}
            for position, token in enumerate(script):
                recent = tuple(script[:position][::-1][:NUM_HEADS])
                assert following.setdefault(recent, token) == token, "two tokens could follow"
                # The longest match wins, and then the first script.
                steps.setdefault((number, recent, token), 2 ** len(recent) * (1 - rank / 8) / 4)
    dims = {token: dim for dim, token in enumerate(sorted({s[-1] for s in steps}), _OUTPUT)}
    gate, up, down = np.zeros((3, -(-len(steps) // 64) * 64, _SIZE))
    for neuron, ((number, recent, token), score) in enumerate(steps.items()):
        # The gate is 16 if everything matches, and otherwise at most -16.
        gate[neuron, _TOKENS : _TOKENS + len(recent) * _BITS] = 16 * codes[list(recent)].ravel()
        gate[neuron, [_ONE, _CUE + number]] = -16 * (len(recent) * _BITS + 1), 32
        up[neuron, _ONE] = 1 / 16
        down[neuron, dims[token]] = score
    head = np.zeros((len(codes), _SIZE))
    head[list(dims), list(dims.values())] = 512
    return {"gate": gate, "up": up, "down": down.T}, head
