import io

import numpy as np
import pytest

from berth.audio.decoding import InvalidAudioError, decode_audio, load_samples
from berth.audio.mel import LogMelSpectrogram
from tests.support.speech import (
    RATE,
    SENTENCES,
    encode_audio,
    synthesize_monologue,
    synthesize_speech,
)

TONE = (0.3 * np.sin(np.arange(2 * RATE) * 2 * np.pi * 440 / RATE)).astype(np.float32)


@pytest.mark.parametrize("bins", [80, 128])
def test_log_mel_is_transformers(bins):
    from transformers import WhisperFeatureExtractor

    samples = synthesize_speech(SENTENCES[0])
    theirs = WhisperFeatureExtractor(feature_size=bins)(samples, sampling_rate=RATE).input_features[
        0
    ]
    ours = LogMelSpectrogram(load_samples(samples), bins).window(0)
    np.testing.assert_allclose(ours.T, theirs, atol=2e-4)


def test_a_window_of_a_long_recording_is_whispers():
    import whisper

    samples = synthesize_monologue(14)[0]
    samples[: 40 * RATE] /= 10  # the loudest frame, which sets the range, is in a later window
    whole = whisper.log_mel_spectrogram(samples, padding=30 * RATE)
    spectrogram = LogMelSpectrogram(load_samples(samples), 80)
    for start in (0, 1, 2871, spectrogram.num_frames - 5):
        theirs = whole[:, start : start + 3000]
        np.testing.assert_allclose(spectrogram.window(start).T, theirs, atol=2e-4)


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_u8", 8000),
        ("wav", "pcm_s16le", 44100, "stereo"),
        ("wav", "pcm_s24le", 96000),
        ("wav", "pcm_f64le", 11025),
        ("wav", "pcm_mulaw", 8000),
        ("flac", "flac", 48000),
        ("mp3", "libmp3lame", 44100),
        ("ogg", "vorbis", 44100, "stereo"),
        ("ogg", "libopus", 48000),
        ("webm", "libopus", 48000, "stereo"),
        ("ipod", "aac", 44100, "stereo"),
    ],
    ids=str,
)
def test_formats(form):
    data = encode_audio(TONE, *form)
    assert form[0] != "ipod" or data.index(b"moov") > data.index(b"mdat")
    recording = decode_audio(io.BytesIO(data))
    middle = recording.read(RATE // 2, RATE // 2 + RATE)
    assert recording.seconds == pytest.approx(2, abs=0.06)
    assert np.abs(np.fft.rfft(middle)).argmax() == 440 and 0.13 < middle.std() < 0.23


def test_a_wav_whose_writer_never_went_back_for_its_length():
    data = bytearray(encode_audio(TONE, "wav", "pcm_s16le"))
    at = data.index(b"data") + 4
    data[4:8] = data[at : at + 4] = b"\xff" * 4
    assert len(decode_audio(io.BytesIO(data))) == len(TONE)


def test_a_file_that_only_names_another_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(encode_audio(TONE))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{tmp_path}/a.wav\n#EXT-X-ENDLIST\n"
    for text in (playlist, "ffconcat version 1.0\nfile a.wav\n"):
        with pytest.raises(InvalidAudioError, match="not audio"):
            decode_audio(io.BytesIO(text.encode()))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"Hello" * 999, "not audio"),
        (lambda: encode_audio(TONE)[:-128000], "no samples"),
        (lambda: encode_audio(TONE * np.float32("nan")), "NaN"),
        (lambda: encode_audio(TONE, "ipod", "aac")[:-300], "damaged|no s"),
        (lambda: encode_audio(np.tile(TONE, 2)), "longer than"),
    ],
)
def test_bad_audio(data, problem):
    with pytest.raises(InvalidAudioError, match=problem):
        decode_audio(io.BytesIO(data()), max_seconds=3)
