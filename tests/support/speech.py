"""Synthetic speech, audio files of it, and the reference Whisper implementation."""

import io
import json
import re
from functools import cache

import av
import numpy as np
from huggingface_hub import hf_hub_download

TINY = "openai/whisper-tiny"
RATE = 16000
SENTENCES = [
    "The ferry leaves the harbour at seven, and comes back before dark.",
    "Nobody had told the gardener that the apples were already sold.",
    "My sister lives in a small house near the river, with her family.",
    "A cold wind came down from the hills, and the market closed early.",
    "If the letter arrives tomorrow, please leave it on the kitchen table.",
    "The children were learning to swim in the old stone pool.",
]


@cache
def _load_voice():
    from piper import PiperVoice

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", name + s) for s in ("", ".json"))
    )


@cache
def synthesize_speech(text):
    """Return deterministic speech for the text, as float32 samples at 16 kHz."""
    from piper import SynthesisConfig

    chunks = list(_load_voice().synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0)))
    samples = np.concatenate([chunk.audio_float_array for chunk in chunks]) / 2
    count = len(samples) * RATE // chunks[0].sample_rate
    return np.fft.irfft(np.fft.rfft(samples), count).astype(np.float32)


def synthesize_monologue(count):
    """Return the samples of `count` sentences with pauses, and each one's start in seconds."""
    clips = [
        np.pad(synthesize_speech(SENTENCES[n % len(SENTENCES)]), (0, RATE)) for n in range(count)
    ]
    return np.concatenate(clips), np.cumsum([0, *map(len, clips)])[:-1] / RATE


def normalize_words(text):
    """Return the text's words in lower case, without punctuation."""
    return re.findall("[a-z]+", text.lower())


def encode_audio(samples, container="wav", codec="pcm_f32le", rate=RATE, layout="mono"):
    """Return the bytes of an audio file that holds the samples."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout, options={"strict": "experimental"})
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = RATE
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


# Maps parts of transformers' tensor names to those of the `whisper` package.
_RENAMES = {
    "model.": "",
    "layers": "blocks",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_tokens": "token_embedding",
    "embed_positions.weight": "positional_embedding",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
}


@cache
def load_whisper_reference(folder):
    """Load a transformers checkpoint into the `whisper` package's model."""
    import torch
    from safetensors.torch import load_file
    from whisper.model import ModelDimensions, Whisper

    config = json.loads((folder / "config.json").read_text())
    sizes = [config[key] for key in ("d_model", "encoder_attention_heads", "encoder_layers")]
    model = Whisper(ModelDimensions(80, 1500, *sizes, config["vocab_size"], 448, *sizes))
    pattern = "|".join(map(re.escape, _RENAMES))
    weights = load_file(folder / "model.safetensors")
    model.load_state_dict(
        {re.sub(pattern, lambda m: _RENAMES[m[0]], k): w for k, w in weights.items()}
    )
    heads = torch.zeros(sizes[2], sizes[1], dtype=torch.bool)
    for layer_and_head in json.loads((folder / "generation_config.json").read_text())[
        "alignment_heads"
    ]:
        heads[tuple(layer_and_head)] = True
    model.alignment_heads = heads.to_sparse()
    return model.eval()
