"""A transcript, and its renderings as JSON, text and subtitles. Times are in seconds."""

import html
import math

from pydantic import BaseModel
from pydantic_core import to_json

from berth.utils.validation import Json


class Segment(BaseModel):
    """The text between two of Whisper's timestamps."""

    id: int
    seek: int  # the first mel frame of its window
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Word(BaseModel):
    """One word, and when it was spoken."""

    word: str
    start: float
    end: float


class Beam(BaseModel):
    """One finished hypothesis of a window's beam search."""

    seek: int  # the first mel frame of its window
    text: str
    score: float


class Transcript(BaseModel):
    """The result of transcribing or translating one recording."""

    task: str
    language: str
    duration: float
    segments: list[Segment] = []
    words: list[Word] = []
    beams: list[Beam] = []  # in window order, and best first within a window

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def as_json(self, verbose: bool, with_words: bool) -> Json:
        """Return the content of OpenAI's `json` or `verbose_json` response."""
        usage = {"type": "duration", "seconds": math.ceil(self.duration)}
        wanted = {"words": with_words, "beams": bool(self.beams)}
        omitted = {key for key, is_wanted in wanted.items() if not is_wanted}
        details = self.model_dump(exclude=omitted) if verbose else {}
        return {"text": self.text, **details, "usage": usage}

    def render(self, response_format: str, with_words: bool) -> tuple[bytes, str]:
        """Return the response body and its media type."""
        if response_format == "text":
            return f"{self.text}\n".encode(), "text/plain"
        if response_format == "srt":
            cues = (f"{n}\n{_format_cue(s, 'srt')}" for n, s in enumerate(self.segments, 1))
            return "".join(cues).encode(), "text/plain"
        if response_format == "vtt":
            cues = (_format_cue(segment, "vtt") for segment in self.segments)
            return "".join(["WEBVTT\n\n", *cues]).encode(), "text/vtt"
        content = self.as_json(response_format == "verbose_json", with_words)
        return to_json(content), "application/json"


def _format_cue(segment: Segment, subtitle_format: str) -> str:
    decimal_mark = "." if subtitle_format == "vtt" else ","

    def format_time(seconds: float) -> str:
        whole, millis = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{millis:03}"

    text = " ".join(segment.text.split())  # a blank line would end the cue
    text = html.escape(text, quote=False) if subtitle_format == "vtt" else text.replace("-->", "->")
    return f"{format_time(segment.start)} --> {format_time(segment.end)}\n{text}\n\n"
