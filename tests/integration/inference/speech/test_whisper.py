"""In float32, against transformers and Whisper's own package."""

import asyncio
import importlib

import numpy as np
import pytest

from berth.audio.decoding import load_samples
from berth.checkpoints.whisper import read_whisper_config
from berth.inference.async_engine import AsyncEngine
from berth.inference.core.engine import EngineCore
from berth.inference.executor_interface import (
    EncoderStage,
    ForwardBatch,
    KVCacheMetadata,
    SamplerOutput,
)
from berth.inference.speech.alignment import split_words
from berth.inference.speech.transcriber import Transcriber
from berth.inference.speech.vocabulary import Vocabulary
from berth.inference.speech.window import Window
from berth.protocol.errors import ApiError
from berth.protocol.speech import SpeechRequest
from tests.support.engines import EXECUTORS, as_array
from tests.support.speech import (
    RATE,
    SENTENCES,
    load_whisper_reference,
    synthesize_monologue,
    synthesize_speech,
)


@pytest.fixture
def silence_after(monkeypatch):
    """The package's long form cuts off the silence that it added, and fills with zeros. This lets
    a window run on into that silence, as in its own `decode` example and in transformers."""

    def extended(window, frames):
        return window.as_strided((len(window), frames), window.stride())

    monkeypatch.setattr(importlib.import_module("whisper.transcribe"), "pad_or_trim", extended)


@pytest.fixture(params=EXECUTORS)
def kind(request):
    return request.param


def load(kind, folder, blocks):
    sizes = {"context": 448, "cache_blocks": blocks, "step_rows": 256, "windows": 3}
    return EXECUTORS[kind](
        folder, read_whisper_config(folder), precision="float32", threads=2, **sizes
    )


def hear(kind, folder, *errands, blocks=2000):
    """Each errand is samples and a request's fields. They run at once."""
    config, executor = read_whisper_config(folder), load(kind, folder, blocks)
    engine = EngineCore(executor, blocks, encoder_spec=executor.encoder_spec)

    async def one(transcriber, samples, fields):
        request = SpeechRequest(**{"fallback": False} | fields)
        return [t async for t, _ in transcriber.run(request, load_samples(samples))][-1]

    async def every():
        transcriber = Transcriber(
            Vocabulary(folder, config), AsyncEngine(engine), config.num_mel_bins, 64
        )
        return await asyncio.gather(*(one(transcriber, *errand) for errand in errands))

    transcripts = asyncio.run(every())
    scheduler = engine.scheduler
    assert scheduler.kv_cache.num_free_blocks == blocks
    assert scheduler.cross_pool.available == scheduler.cross_pool.size
    return transcripts


def noisy(index):
    """Hard enough that widths disagree."""
    samples = synthesize_speech(SENTENCES[index])
    return samples + np.random.default_rng(index).normal(0, 0.15, len(samples)).astype(np.float32)


def test_the_suppressed_tokens_are_whispers(whisper_tiny):
    import whisper

    task = whisper.decoding.DecodingTask(
        load_whisper_reference(whisper_tiny), whisper.DecodingOptions()
    )
    ours = Vocabulary(whisper_tiny, read_whisper_config(whisper_tiny))
    assert tuple(ours.suppressed) == task._get_suppress_tokens()
    assert max(ours.encode("a <|endoftext|><|de|>")) < ours.end


def test_greedy_tokens_are_transformers(kind, whisper_tiny):
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained(whisper_tiny)
    clips = [synthesize_speech(SENTENCES[0]), noisy(1)]
    fields = {"num_beams": 1, "language": "en", "timestamps": False}
    for clip, ours in zip(
        clips, hear(kind, whisper_tiny, *((c, fields) for c in clips)), strict=True
    ):
        features = WhisperFeatureExtractor()(
            clip, sampling_rate=RATE, return_tensors="pt"
        ).input_features
        theirs = model.generate(features, language="en", task="transcribe")[0].tolist()
        assert ours.segments[0].tokens == [token for token in theirs if token < 50257]


def test_searches_are_whispers(whisper_tiny, silence_after):
    cases = [
        (noisy(1), {"num_beams": 1}),
        (noisy(1), {"num_beams": 5}),
        (noisy(2), {"num_beams": 3, "patience": 2, "length_penalty": 0.5, "language": "en"}),
        (noisy(3), {"num_beams": 8, "patience": 0.5, "prompt": "Of the weather, and of trade."}),
        (synthesize_speech(SENTENCES[4]), {"num_beams": 2, "task": "translate", "language": "de"}),
        (synthesize_monologue(9)[0], {"num_beams": 2}),
    ]
    heard = [hear(kind, whisper_tiny, *cases) for kind in EXECUTORS]
    assert heard[0][0].segments != heard[0][1].segments
    for (samples, fields), *transcripts in zip(cases, *heard, strict=True):
        options = {
            key: value for key, value in fields.items() if key not in ("num_beams", "prompt")
        }
        options |= {"beam_size": fields["num_beams"]} if fields["num_beams"] > 1 else {}
        theirs = load_whisper_reference(whisper_tiny).transcribe(
            samples, temperature=0, fp16=False, initial_prompt=fields.get("prompt"), **options
        )["segments"]
        for ours in transcripts:
            assert [s.tokens for s in ours.segments] == [s["tokens"] for s in theirs]
            for mine, other in zip(ours.segments, theirs, strict=True):
                for key in ("seek", "start", "avg_logprob", "no_speech_prob", "compression_ratio"):
                    assert getattr(mine, key) == pytest.approx(other[key], abs=2e-3)


def test_words_are_timed_as_whisper_times_them(kind, whisper_tiny, silence_after):
    samples = np.pad(synthesize_speech(SENTENCES[2]), (0, RATE))
    fields = {
        "num_beams": 1,
        "response_format": "verbose_json",
        "timestamp_granularities": ["word"],
    }
    (ours,) = hear(kind, whisper_tiny, (samples, fields))
    result = load_whisper_reference(whisper_tiny).transcribe(
        samples, temperature=0, fp16=False, word_timestamps=True
    )
    theirs = result["segments"][0]["words"]
    assert [word.word for word in ours.words] == [word["word"].strip() for word in theirs]
    assert [word.end for word in ours.words] == pytest.approx([w["end"] for w in theirs], abs=0.021)


def test_words_of_a_script_without_spaces():
    pieces = ["\u4f60".encode()[:2], "\u4f60".encode()[2:], "\u597d".encode(), "\u3002".encode()]
    assert split_words(range(4), pieces.__getitem__, "zh") == [
        ("\u4f60", 0, 2),
        ("\u597d\u3002", 2, 3),
    ]


def test_fallback_is_seeded_and_survives_a_full_cache(kind, whisper_tiny):
    garbled = synthesize_speech(SENTENCES[0])[::-1].copy()
    fields = {"fallback": True, "language": "en", "num_beams": 2}
    errands = [(garbled, fields), (garbled, fields), (garbled, fields | {"seed": 1})]
    first, second, other = hear(kind, whisper_tiny, *errands, blocks=56)
    tokens = [[segment.tokens for segment in each.segments] for each in (first, second, other)]
    assert tokens[0] == tokens[1] != tokens[2] and first.segments[0].temperature > 0
    assert first == second or kind == "torch"  # whose last bits depend on the batch


@pytest.mark.parametrize(
    ("bins", "vocabulary", "layers"), [(128, 51866, (3, 1)), (80, 51864, (1, 7))]
)
def test_other_sizes_on_random_weights(kind, tmp_path, bins, vocabulary, layers):
    """As large-v3-turbo's bins and depths differ, and as the English models' vocabulary does."""
    import torch
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"d_model": 48, "encoder_ffn_dim": 70, "decoder_ffn_dim": 50, "init_std": 0.15}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 3}
    sizes |= {"encoder_layers": layers[0], "decoder_layers": layers[1]}
    model = WhisperForConditionalGeneration(
        WhisperConfig(vocab_size=vocabulary, num_mel_bins=bins, **sizes)
    ).eval()
    model.save_pretrained(tmp_path)
    features, tokens = torch.randn(1, bins, 3000), [5, 6, 7]
    with torch.no_grad():
        theirs = model(features, decoder_input_ids=torch.tensor([tokens])).logits[0]

    executor, blocks = load(kind, tmp_path, 4), list(range(200, 106, -1))
    (pool,) = executor.kv_cache_specs
    for number in range(executor.encoder_spec.stages):
        executor.forward(
            ForwardBatch(
                {pool: KVCacheMetadata()},
                encoder_stage=EncoderStage(0, number, blocks, features[0].T.numpy()),
            )
        )
    rows, zeros = [0, 1, 2], [0, 0, 0]
    step = ForwardBatch(
        {pool: KVCacheMetadata(rows, zeros, [0])},
        tokens,
        rows,
        zeros,
        rows,
        KVCacheMetadata([], zeros, blocks),
    )
    np.testing.assert_allclose(as_array(executor.forward(step)), theirs, atol=2e-4)


def test_an_english_model_is_given_no_language_or_task(whisper_tiny):
    config = read_whisper_config(whisper_tiny).model_copy(update={"vocab_size": 51864})
    words = Vocabulary(whisper_tiny, config)
    passes = Window(SpeechRequest(), words, "en", [], 0, 100, True).passes()
    next(passes)[1].advance([SamplerOutput([0], [0], [0], [], [-9])])
    assert next(passes)[0] == [words.start]
    with pytest.raises(ApiError, match="only English"):
        Transcriber(words, None, 80, 5).check(SpeechRequest(language="fr"))
