"""Whisper's log-mel spectrogram, a window at a time."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from berth.audio.recording import SAMPLE_RATE, Recording

HOP_SAMPLES = 160
WINDOW_FRAMES = 3000
FRAMES_PER_SECOND = SAMPLE_RATE // HOP_SAMPLES
_FFT_SAMPLES = 400
_RANGE = 8  # in powers of ten, below the loudest
_FLOOR = 1e-10

Frames = NDArray[np.float32]


@cache
def _filters(bins: int) -> Frames:
    """[frequencies, bins]: triangles of equal area on Slaney's scale, which is linear to 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, SAMPLE_RATE / 2, _FFT_SAMPLES // 2 + 1)[:, None]
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    filters: Frames = (triangles * 2 / (high - low)).astype(np.float32)
    return filters


class LogMelSpectrogram:
    """Its range is set by the loudest frame of the whole recording, which takes a first pass."""

    def __init__(self, recording: Recording, bins: int) -> None:
        self._recording = recording
        self._bins = bins
        self.num_frames = len(recording) // HOP_SAMPLES
        self._sounding = self.num_frames + 2  # two more overlap its end
        self._first = self._powers(0, WINDOW_FRAMES)
        later = range(WINDOW_FRAMES, self._sounding, WINDOW_FRAMES)
        peaks = (self._powers(start, WINDOW_FRAMES).max() for start in later)
        self._floor = max(self._first.max(), *peaks, np.log10(_FLOOR)) - _RANGE

    def window(self, start: int) -> Frames:
        """[WINDOW_FRAMES, bins]. Past the end comes silence, as it did in training."""
        powers = self._powers(start, WINDOW_FRAMES) if start else self._first
        window: Frames = ((np.maximum(powers, self._floor) + 4) / 4).astype(np.float32)
        return window

    def _powers(self, start: int, count: int) -> Frames:
        """In powers of ten. A frame is centred on its hop, and the start is mirrored."""
        sounding, half = min(count, self._sounding - start), _FFT_SAMPLES // 2
        first = start * HOP_SAMPLES - half
        end = first + (sounding - 1) * HOP_SAMPLES + _FFT_SAMPLES
        samples = self._recording.read(max(first, 0), end)
        samples = np.pad(samples, (0, end - max(first, 0) - len(samples)))
        samples = np.pad(samples, (max(-first, 0), 0), "reflect")
        hann = np.hanning(_FFT_SAMPLES + 1)[:-1].astype(np.float32)
        spectra = np.fft.rfft(sliding_window_view(samples, _FFT_SAMPLES)[::HOP_SAMPLES] * hann)
        powers = np.zeros((count, self._bins), np.float32)
        powers[:sounding] = (spectra.real**2 + spectra.imag**2) @ _filters(self._bins)
        return np.log10(np.maximum(powers, np.float32(_FLOOR)))
