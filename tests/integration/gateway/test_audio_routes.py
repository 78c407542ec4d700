"""OpenAI's audio routes through its own client, and `berth transcribe`."""

import re
from itertools import pairwise

import numpy as np
import openai
import pytest

from tests.support.servers import fetch, run_berth
from tests.support.speech import (
    RATE,
    SENTENCES,
    encode_audio,
    normalize_words,
    synthesize_monologue,
    synthesize_speech,
)


def transcribe(server, samples=None, *, data=None, extra=None, **fields):
    data = (
        encode_audio(synthesize_speech(SENTENCES[2]) if samples is None else samples)
        if data is None
        else data
    )
    create = server.client.audio.transcriptions.create
    return create(file=("a", data), **{"model": "whisper"} | fields, extra_body=extra)


def test_every_response_format_has_the_transcript(speech_server):
    text = transcribe(speech_server).text
    assert normalize_words(text) == normalize_words(SENTENCES[2])
    assert transcribe(speech_server, response_format="text") == f"{text}\n"
    srt, vtt = (transcribe(speech_server, response_format=name) for name in ("srt", "vtt"))
    assert re.fullmatch(rf"1\n00:00:00,000 --> 00:00:0\d,\d{{3}}\n{text}\n\n", srt)
    assert re.fullmatch(rf"WEBVTT\n\n00:00:00.000 --> 00:00:0\d\.\d{{3}}\n{text}\n\n", vtt)
    verbose = transcribe(
        speech_server, response_format="verbose_json", timestamp_granularities=["word", "segment"]
    )
    assert verbose.language == "english" and " ".join(word.word for word in verbose.words) == text
    stereo = encode_audio(synthesize_speech(SENTENCES[2]), "ipod", "aac", 44100, "stereo")
    translated = speech_server.client.audio.translations.create(
        file=("a.m4a", stereo), model="whisper"
    )
    assert normalize_words(translated.text) == normalize_words(text)


def test_ten_minutes_of_audio_are_transcribed_in_full_and_in_order(speech_server):
    samples, starts = synthesize_monologue(130)
    assert len(samples) > 600 * RATE
    fields = {
        "response_format": "verbose_json",
        "timestamp_granularities": ["word"],
        "stream": True,
    }
    extra = {"num_beams": 1, "condition_on_previous_text": False}  # the audio repeats itself
    *deltas, done = transcribe(speech_server, samples, extra=extra, **fields)
    assert len(deltas) >= 20 and "".join(delta.delta for delta in deltas) == done.text
    for spans in (done.segments, done.words):
        times = [span[key] for span in spans for key in ("start", "end")]
        assert all(a <= b for a, b in pairwise([0, *times, done.duration]))
    found = [word["start"] for word in done.words if normalize_words(word["word"]) == ["sister"]]
    assert len(found) == len(starts[2::6]) and np.abs(found - starts[2::6] - 0.25).max() < 0.6
    assert len(normalize_words(done.text)) == pytest.approx(
        130 / 6 * len(normalize_words(" ".join(SENTENCES))), rel=0.02
    )


def test_silence_gives_no_text(speech_server):
    hiss = np.random.default_rng(0).normal(0, 1e-4, 5 * RATE).astype(np.float32)
    for samples in (np.zeros(RATE, np.float32), hiss, np.zeros(10, np.float32)):
        assert transcribe(speech_server, samples).text == ""
    assert transcribe(speech_server, hiss, response_format="vtt") == "WEBVTT\n\n"


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("file", {"data": b""}),
        ("file", {"data": b"not audio"}),
        ("file", {"samples": np.full(RATE, np.nan, np.float32)}),
        ("language", {"language": "klingon"}),
        ("language", {"language": "yue"}),
        ("num_beams", {"extra": {"num_beams": 0}}),
        ("num_beams", {"extra": {"beam_size": 10000}}),
        ("beam_size", {"extra": {"num_beams": 2, "beam_size": 3}}),
        ("temperature", {"extra": {"temperature": "nan"}}),
        ("response_format", {"response_format": "xml"}),
        ("timestamp_granularities", {"timestamp_granularities": ["word"]}),
        ("model", {"model": "org/text"}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_invalid_upload_or_field_is_named_in_param(speech_server, param, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        transcribe(speech_server, **fields)
    assert refusal.value.param == param


def test_an_unknown_field_is_reported_and_whisper_1_names_the_speech_model(speech_server):
    response = speech_server.client.audio.transcriptions.with_raw_response.create(
        file=("a", encode_audio(np.zeros(RATE, np.float32))),
        model="whisper-1",
        extra_body={"num_beam": 2},
    )
    assert (response.status_code, response.headers["berth-ignored"]) == (200, "num_beam")


def test_a_request_goes_to_a_model_that_supports_its_task(speech_server):
    assert fetch(f"{speech_server.url}/v1/completions", {"prompt": "a"})[1]["model"] == "org/text"
    assert (
        fetch(f"{speech_server.url}/v1/completions", {"prompt": "a", "model": "whisper"})[0] == 400
    )
    assert fetch(f"{speech_server.url}/v1/audio/transcriptions", {"file": "/etc/hosts"})[0] == 400


def test_berth_transcribe_writes_transcripts_and_reports_bad_files(
    speech_server, whisper_tiny, tmp_path
):
    good, bad = tmp_path / "a b.flac", tmp_path / "bad.wav"
    good.write_bytes(encode_audio(synthesize_speech(SENTENCES[2]), "flac", "flac"))
    bad.write_text("no")
    alone = run_berth("transcribe", good, "--model", whisper_tiny, "--num-beams", 3)
    assert normalize_words(alone.stdout) == normalize_words(SENTENCES[2]) and re.search(
        r"\d of \d s", alone.stderr
    )

    arguments = [
        "transcribe",
        bad,
        good,
        "--url",
        speech_server.url,
        "--format",
        "srt",
        "--output-dir",
        tmp_path,
    ]
    result = run_berth(*arguments)
    assert result.returncode == 2 and f"{bad}: is damaged" in result.stderr
    assert "-->" in (tmp_path / "a b.srt").read_text()
    assert "would be overwritten" in run_berth(*arguments).stderr
