"""From a file in any common format, or from raw samples, to a recording."""

import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from berth.audio.recording import SAMPLE_RATE, Recording, Samples

_LOUDEST = 1e6  # full scale is 1, though some send 32768
# Those that hold their own media. A playlist would make FFmpeg open what it names.
_CONTAINERS = (
    "wav,w64,aiff,caf,au,flac,wv,mp3,aac,ac3,amr,ogg,matroska,webm,mov,mp4,asf,avi,mpeg,mpegts"
)
_OPTIONS = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
_FORMATS = "WAV, FLAC, MP3, Ogg, Opus, WebM or M4A"
_FEW_BAD_PACKETS = 2  # as a tag at the end of an MP3 makes; or else a hundredth of them


class InvalidAudioError(ValueError):
    """Its message follows the name of the field."""


class AudioTooLongError(InvalidAudioError):
    def __init__(self, most_seconds: float) -> None:
        super().__init__(
            f"is longer than {most_seconds:,g} s (--max-audio-seconds). Send it in parts."
        )


def load_samples(samples: Samples, max_seconds: float = math.inf) -> Recording:
    return _recorded(iter([samples]), max_seconds)


def decode_audio(file: IO[bytes], max_seconds: float = math.inf) -> Recording:
    import av

    if not file.read(1):
        raise InvalidAudioError("is empty.")
    file.seek(0)
    try:
        with av.open(
            _Nameless(file), "r", container_options=_OPTIONS, metadata_errors="ignore"
        ) as container:
            if not container.streams.audio:
                raise InvalidAudioError("has no sound track.")
            return _recorded(_mono(_frames(container)), max_seconds)
    except InvalidAudioError:
        raise
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidAudioError(
            f"is damaged, or is not audio in a format such as {_FORMATS} ({reason})."
        ) from error


class _Nameless:
    """The format is told from the content alone."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # a damaged index may point anywhere
            return -1


def _frames(container: Any) -> Iterator[Any]:
    import av

    packets = bad_packets = 0
    for packet in container.demux(container.streams.best("audio") or container.streams.audio[0]):
        packets += 1
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            bad_packets += 1
    if bad_packets > max(_FEW_BAD_PACKETS, packets // 100):
        raise InvalidAudioError(
            f"is damaged: {bad_packets} of its {packets} packets cannot be decoded."
        )


def _mono(frames: Iterator[Any]) -> Iterator[Samples]:
    """The mean of the channels. A stream may change its rate or layout as it goes."""
    import av

    resampler, form = None, None
    for frame in frames:
        if (own := (frame.format.name, frame.layout.name, frame.sample_rate)) != form:
            yield from _means(resampler.resample(None) if resampler else [])
            resampler, form = av.AudioResampler("flt", frame.layout, SAMPLE_RATE, SAMPLE_RATE), own
        assert resampler
        frame.pts = None
        yield from _means(resampler.resample(frame))
    yield from _means(resampler.resample(None) if resampler else [])


def _means(frames: list[Any]) -> Iterator[Samples]:
    for frame in frames:
        with np.errstate(all="ignore"):
            samples = frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1)
        yield samples


def _recorded(pieces: Iterator[Samples], most_seconds: float) -> Recording:
    recording = Recording()
    for samples in pieces:
        if len(recording) + len(samples) > most_seconds * SAMPLE_RATE:
            raise AudioTooLongError(most_seconds)
        if not (np.abs(samples) < _LOUDEST).all():
            raise InvalidAudioError("has samples that are NaN, infinite or far beyond -1 to 1.")
        recording.append(samples.astype("<f4").tobytes())
    if not len(recording):
        raise InvalidAudioError("has no samples.")
    return recording
