import numpy as np
import pytest

from berth.audio.decoding import load_samples
from berth.audio.mel import LogMelSpectrogram
from tests.support.speech import (
    RATE,
    SENTENCES,
    synthesize_monologue,
    synthesize_speech,
)


@pytest.mark.parametrize("bins", [80, 128])
def test_the_spectrogram_matches_transformers(bins):
    from transformers import WhisperFeatureExtractor

    samples = synthesize_speech(SENTENCES[0])
    extractor = WhisperFeatureExtractor(feature_size=bins)
    expected = extractor(samples, sampling_rate=RATE).input_features[0]
    actual = LogMelSpectrogram(load_samples(samples), bins).window(0)
    np.testing.assert_allclose(actual.T, expected, atol=2e-4)


def test_any_window_of_a_long_recording_matches_whisper():
    import whisper

    samples = synthesize_monologue(14)[0]
    samples[: 40 * RATE] /= 10  # The loudest frame, which sets the range, is in a later window.
    whole = whisper.log_mel_spectrogram(samples, padding=30 * RATE)
    spectrogram = LogMelSpectrogram(load_samples(samples), 80)
    for start in (0, 1, 2871, spectrogram.num_frames - 5):
        expected = whole[:, start : start + 3000]
        np.testing.assert_allclose(spectrogram.window(start).T, expected, atol=2e-4)
