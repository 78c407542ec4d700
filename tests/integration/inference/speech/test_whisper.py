"""Transcription in float32, compared with transformers and with the `whisper` package."""

import asyncio
import importlib

import numpy as np
import pytest

from berth.audio.decoding import load_samples
from berth.checkpoints.store import open_checkpoint
from berth.inference.async_engine import AsyncEngine
from berth.inference.core.engine import EngineCore
from berth.inference.executor_interface import SamplerOutput
from berth.inference.speech.decoding import TranscriptionParams
from berth.inference.speech.transcriber import Transcriber
from berth.inference.speech.vocabulary import WhisperVocabulary
from berth.inference.speech.window import Window
from berth.protocol.engine_limits import BLOCK_SIZE
from berth.protocol.errors import ApiError
from tests.support.engines import DEVICE, EXECUTORS, make_config
from tests.support.speech import (
    RATE,
    SENTENCES,
    load_whisper_reference,
    synthesize_monologue,
    synthesize_speech,
)


@pytest.fixture
def reference(whisper_tiny, monkeypatch):
    """The `whisper` package's model, patched to pad a window with silence.

    The package's long-form code cuts off the silence that it appended, and pads the spectrogram
    with zeros. Its own `decode` example, transformers and Berth all keep the silence.
    """

    def extend_window(window, num_frames):
        return window.as_strided((len(window), num_frames), window.stride())

    monkeypatch.setattr(importlib.import_module("whisper.transcribe"), "pad_or_trim", extend_window)
    return load_whisper_reference(whisper_tiny)


@pytest.fixture(params=EXECUTORS)
def executor(request):
    return request.param


def load_vocabulary(folder, **config_changes):
    vocab = WhisperVocabulary(open_checkpoint(folder))
    vocab.config = vocab.config.model_copy(update=config_changes)
    return vocab


def transcribe_together(executor, folder, *cases, num_blocks=2000):
    """Transcribe concurrently. Each case is samples and a dictionary of parameters."""
    config = make_config(
        folder,
        executor=executor,
        device=DEVICE if executor == "torch" else "cpu",
        max_model_len=448,
        kv_cache_tokens=num_blocks * BLOCK_SIZE,
        max_encoder_outputs=3,
    )
    core = EngineCore.from_config(config)

    async def transcribe(transcriber, samples, fields):
        params = TranscriptionParams(**{"fallback": False} | fields)
        return [each async for each, _ in transcriber.transcribe(params, load_samples(samples))][-1]

    async def main():
        transcriber = Transcriber(load_vocabulary(folder), AsyncEngine(core), max_beams=64)
        return await asyncio.gather(*(transcribe(transcriber, *case) for case in cases))

    transcripts = asyncio.run(main())
    assert core.scheduler.make_stats().num_used_blocks == 0
    return transcripts


def make_noisy_speech(index):
    """Return a sentence with enough noise that different beam widths give different text."""
    samples = synthesize_speech(SENTENCES[index])
    return samples + np.random.default_rng(index).normal(0, 0.15, len(samples)).astype(np.float32)


def test_the_suppressed_tokens_equal_whispers(whisper_tiny, reference):
    import whisper

    task = whisper.decoding.DecodingTask(reference, whisper.DecodingOptions())
    assert tuple(load_vocabulary(whisper_tiny).suppressed_ids) == task._get_suppress_tokens()


def test_a_prompt_cannot_contain_special_tokens(whisper_tiny):
    vocab = load_vocabulary(whisper_tiny)
    assert max(vocab.encode("a <|endoftext|><|de|>")) < vocab.eos_id


def test_greedy_tokens_equal_transformers(executor, whisper_tiny):
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained(whisper_tiny)
    clips = [synthesize_speech(SENTENCES[0]), make_noisy_speech(1)]
    fields = {"language": "en", "timestamps": False}
    transcripts = transcribe_together(executor, whisper_tiny, *((clip, fields) for clip in clips))
    for clip, transcript in zip(clips, transcripts, strict=True):
        inputs = WhisperFeatureExtractor()(clip, sampling_rate=RATE, return_tensors="pt")
        expected = model.generate(inputs.input_features, language="en", task="transcribe")[
            0
        ].tolist()
        assert transcript.segments[0].tokens == [i for i in expected if i < 50257]


def test_segments_equal_whispers_at_every_beam_width(whisper_tiny, reference):
    cases = [
        (make_noisy_speech(1), {"num_beams": 1}),
        (make_noisy_speech(1), {"num_beams": 5}),
        (
            make_noisy_speech(2),
            {"num_beams": 3, "patience": 2, "length_penalty": 0.5, "language": "en"},
        ),
        (
            make_noisy_speech(3),
            {"num_beams": 8, "patience": 0.5, "prompt": "Of the weather, and of trade."},
        ),
        (synthesize_speech(SENTENCES[4]), {"num_beams": 2, "task": "translate", "language": "de"}),
        (synthesize_monologue(9)[0], {"num_beams": 2}),
    ]
    results = [transcribe_together(executor, whisper_tiny, *cases) for executor in EXECUTORS]
    assert results[0][0].segments != results[0][1].segments
    for (samples, fields), *transcripts in zip(cases, *results, strict=True):
        options = dict(fields)
        options["initial_prompt"] = options.pop("prompt", None)
        if (num_beams := options.pop("num_beams")) > 1:
            options["beam_size"] = num_beams
        expected = reference.transcribe(samples, temperature=0, fp16=False, **options)["segments"]
        for transcript in transcripts:
            assert [each.tokens for each in transcript.segments] == [s["tokens"] for s in expected]
            for segment, other in zip(transcript.segments, expected, strict=True):
                for key in ("seek", "start", "avg_logprob", "no_speech_prob", "compression_ratio"):
                    assert getattr(segment, key) == pytest.approx(other[key], abs=2e-3)


def test_word_timestamps_equal_whispers(executor, whisper_tiny, reference):
    samples = np.pad(synthesize_speech(SENTENCES[2]), (0, RATE))
    (transcript,) = transcribe_together(
        executor, whisper_tiny, (samples, {"word_timestamps": True})
    )
    result = reference.transcribe(samples, temperature=0, fp16=False, word_timestamps=True)
    words, expected = transcript.words, result["segments"][0]["words"]
    assert [word.word for word in words] == [word["word"].strip() for word in expected]
    assert [word.end for word in words] == pytest.approx([w["end"] for w in expected], abs=0.021)


def test_fallback_is_seeded_and_survives_a_full_cache(executor, whisper_tiny):
    garbled = synthesize_speech(SENTENCES[0])[::-1].copy()
    fields = {"fallback": True, "language": "en", "num_beams": 2}
    cases = [(garbled, fields), (garbled, fields), (garbled, fields | {"seed": 1})]
    first, second, reseeded = transcribe_together(executor, whisper_tiny, *cases, num_blocks=56)
    tokens = [[segment.tokens for segment in each.segments] for each in (first, second, reseeded)]
    assert tokens[0] == tokens[1] != tokens[2] and first.segments[0].temperature > 0
    if executor == "cpu":  # Under PyTorch, the last bits of a score depend on the batch.
        assert first == second


def test_an_english_only_model_gets_no_language_or_task_token(whisper_tiny):
    vocab = load_vocabulary(whisper_tiny, vocab_size=51864)
    passes = Window(TranscriptionParams(language="en"), vocab, [], 0, 100).generate_passes()
    _, probe = next(passes)
    probe.advance([SamplerOutput([0], [0], [0], [], requested_logprobs=[-9])])
    prompt, _ = next(passes)
    assert prompt == [vocab.start_id]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"language": "fr"}, "language"),
        ({"task": "translate"}, "model"),
        ({"num_beams": 6}, "num_beams"),
    ],
)
def test_unsupported_parameters_are_refused(whisper_tiny, fields, param):
    transcriber = Transcriber(load_vocabulary(whisper_tiny, vocab_size=51864), None, max_beams=5)
    with pytest.raises(ApiError) as caught:
        transcriber.check_params(TranscriptionParams(**fields))
    assert caught.value.param == param
