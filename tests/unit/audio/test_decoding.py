import io

import numpy as np
import pytest

from berth.audio.decoding import InvalidAudioError, decode_audio
from tests.support.speech import (
    RATE,
    encode_audio,
)

TONE = (0.3 * np.sin(np.arange(2 * RATE) * 2 * np.pi * 440 / RATE)).astype(np.float32)


@pytest.mark.parametrize(
    "encoding",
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
def test_each_common_format_decodes_to_the_same_tone(encoding):
    data = encode_audio(TONE, *encoding)
    assert encoding[0] != "ipod" or data.index(b"moov") > data.index(b"mdat")
    recording = decode_audio(io.BytesIO(data))
    middle = recording.read(RATE // 2, RATE // 2 + RATE)
    assert recording.seconds == pytest.approx(2, abs=0.06)
    assert np.abs(np.fft.rfft(middle)).argmax() == 440 and 0.13 < middle.std() < 0.23


def test_a_streamed_wav_with_no_length_is_decoded_whole():
    data = bytearray(encode_audio(TONE, "wav", "pcm_s16le"))
    at = data.index(b"data") + 4
    data[4:8] = data[at : at + 4] = b"\xff" * 4
    assert len(decode_audio(io.BytesIO(data))) == len(TONE)


def test_a_playlist_is_refused_and_not_followed(tmp_path, monkeypatch):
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
def test_invalid_audio_is_refused_with_its_cause(data, problem):
    with pytest.raises(InvalidAudioError, match=problem):
        decode_audio(io.BytesIO(data()), max_seconds=3)


def test_a_stream_that_changes_its_sample_rate_is_decoded_whole():
    data = b"".join(encode_audio(TONE, "adts", "aac", rate) for rate in (44100, 22050))
    recording = decode_audio(io.BytesIO(data))
    assert recording.seconds == pytest.approx(4, abs=0.2)
    assert np.abs(np.fft.rfft(recording.read(5 * RATE // 2, 7 * RATE // 2))).argmax() == 440
