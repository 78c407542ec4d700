"""Whisper's log-mel spectrogram, computed one 30-second window at a time."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from berth.audio.recording import SAMPLE_RATE, Recording

HOP_SAMPLES = 160
WINDOW_FRAMES = 3000
FRAMES_PER_SECOND = SAMPLE_RATE // HOP_SAMPLES
_FFT_SAMPLES = 400
_DYNAMIC_RANGE = 8  # Values are clipped this many powers of ten below the loudest.
_MIN_POWER = 1e-10

Frames = NDArray[np.float32]


@cache
def _build_mel_filters(num_bins: int) -> Frames:
    """Return [frequencies, bins] triangles of equal area on Slaney's scale, linear to 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, num_bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, SAMPLE_RATE / 2, _FFT_SAMPLES // 2 + 1)[:, None]
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    filters: Frames = (triangles * 2 / (high - low)).astype(np.float32)
    return filters


class LogMelSpectrogram:
    """The spectrogram of a recording, of which only the first window is kept in memory.

    Whisper clips every frame relative to the loudest one in the whole recording, so the
    constructor makes a first pass to find that.
    """

    def __init__(self, recording: Recording, num_bins: int) -> None:
        self._recording = recording
        self._num_bins = num_bins
        self.num_frames = len(recording) // HOP_SAMPLES
        self._num_audible = self.num_frames + 2  # Two more frames overlap the last samples.
        self._first_window = self._compute_log_power(0)
        later_starts = range(WINDOW_FRAMES, self._num_audible, WINDOW_FRAMES)
        peaks = (self._compute_log_power(start).max() for start in later_starts)
        self._floor = max(self._first_window.max(), *peaks, np.log10(_MIN_POWER)) - _DYNAMIC_RANGE

    def window(self, start: int) -> Frames:
        """Return [WINDOW_FRAMES, bins] from frame `start`, padded with silence as in training."""
        log_power = self._compute_log_power(start) if start else self._first_window
        window: Frames = ((np.maximum(log_power, self._floor) + 4) / 4).astype(np.float32)
        return window

    def _compute_log_power(self, start: int) -> Frames:
        """Return one window's log10 power. Frames are centered, and the start is reflected."""
        num_audible = min(WINDOW_FRAMES, self._num_audible - start)
        first = start * HOP_SAMPLES - _FFT_SAMPLES // 2
        end = first + (num_audible - 1) * HOP_SAMPLES + _FFT_SAMPLES
        samples = self._recording.read(max(first, 0), end)
        samples = np.pad(samples, (0, end - max(first, 0) - len(samples)))
        samples = np.pad(samples, (max(-first, 0), 0), "reflect")
        hann = np.hanning(_FFT_SAMPLES + 1)[:-1].astype(np.float32)
        spectra = np.fft.rfft(sliding_window_view(samples, _FFT_SAMPLES)[::HOP_SAMPLES] * hann)
        filters = _build_mel_filters(self._num_bins)
        power = np.zeros((WINDOW_FRAMES, self._num_bins), np.float32)
        power[:num_audible] = (spectra.real**2 + spectra.imag**2) @ filters
        return np.log10(np.maximum(power, np.float32(_MIN_POWER)))
