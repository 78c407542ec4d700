"""Decoding an audio file in any common format, or raw samples, into a `Recording`.

PyAV is imported late, because it is slow to load and most servers never receive audio.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import IO, Any

import numpy as np

from berth.audio.recording import SAMPLE_RATE, Recording, Samples

_MAX_AMPLITUDE = 1e6  # Full scale is 1, but some clients send samples up to 32768.
# Only containers that hold their own media. A playlist would make FFmpeg open the files it names.
_CONTAINERS = (
    "wav,w64,aiff,caf,au,flac,wv,mp3,aac,ac3,amr,ogg,matroska,webm,mov,mp4,asf,avi,mpeg,mpegts"
)
_FFMPEG_OPTIONS = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
_COMMON_FORMATS = "WAV, FLAC, MP3, Ogg, Opus, WebM or M4A"


class InvalidAudioError(ValueError):
    """Audio that cannot be used. The caller puts the field's name before the message."""


class AudioTooLongError(InvalidAudioError):
    """Audio that is longer than the server's limit."""


def load_samples(samples: Samples, max_seconds: float = math.inf) -> Recording:
    """Check mono samples at 16 kHz, and store them. Raise InvalidAudioError if they are bad."""
    return _store_chunks([samples], max_seconds)


def decode_audio(file: IO[bytes], max_seconds: float = math.inf) -> Recording:
    """Decode a file to mono at 16 kHz. Raise InvalidAudioError if that is not possible."""
    import av

    if not file.read(1):
        raise InvalidAudioError("is empty.")
    file.seek(0)
    try:
        with av.open(
            _UnnamedFile(file), "r", container_options=_FFMPEG_OPTIONS, metadata_errors="ignore"
        ) as container:
            if not container.streams.audio:
                raise InvalidAudioError("has no sound track.")
            return _store_chunks(_resample_to_mono(_decode_frames(container)), max_seconds)
    except InvalidAudioError:
        raise
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        message = f"is damaged, or is not audio in a format such as {_COMMON_FORMATS} ({reason})."
        raise InvalidAudioError(message) from error


class _UnnamedFile:
    """Hides a file's name, so that FFmpeg detects the format from the content alone."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # A damaged index may point anywhere.
            return -1


def _decode_frames(container: Any) -> Iterator[Any]:
    """Yield the frames of the best audio stream.

    Two bad packets are tolerated, as a tag at the end of an MP3 causes, or 1% if that is more.
    """
    import av

    num_packets = num_bad = 0
    for packet in container.demux(container.streams.best("audio") or container.streams.audio[0]):
        num_packets += 1
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            num_bad += 1
    if num_bad > max(2, num_packets // 100):
        raise InvalidAudioError(
            f"is damaged: {num_bad} of {num_packets} packets cannot be decoded."
        )


def _resample_to_mono(frames: Iterator[Any]) -> Iterator[Samples]:
    """Yield the mean of the channels at 16 kHz. A stream may change its format as it goes."""
    import av

    runs = groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate))
    for _, run in runs:
        first = next(run)
        resampler = av.AudioResampler("flt", first.layout, SAMPLE_RATE, SAMPLE_RATE)
        for frame in chain([first], run, [None]):  # None flushes the resampler.
            if frame is not None:
                frame.pts = None
            for resampled in resampler.resample(frame):
                with np.errstate(all="ignore"):
                    samples = resampled.to_ndarray().reshape(resampled.samples, -1).mean(axis=1)
                yield samples


def _store_chunks(chunks: Iterable[Samples], max_seconds: float) -> Recording:
    recording = Recording()
    for samples in chunks:
        if len(recording) + len(samples) > max_seconds * SAMPLE_RATE:
            message = f"is longer than {max_seconds:,g} s (--max-audio-seconds). Send it in parts."
            raise AudioTooLongError(message)
        if not (np.abs(samples) < _MAX_AMPLITUDE).all():
            raise InvalidAudioError("has samples that are NaN, infinite or far beyond -1 to 1.")
        recording.append(samples.astype("<f4").tobytes())
    if not len(recording):
        raise InvalidAudioError("has no samples.")
    return recording
