"""A transcript, and the formats that it is given in."""

import html
import math
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json


class Segment(BaseModel):
    id: int
    seek: int  # its window's first frame
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Word(BaseModel):
    word: str
    start: float
    end: float


class Beam(BaseModel):
    seek: int  # its window's first frame
    text: str
    score: float


class Transcript(BaseModel):
    task: str
    language: str
    duration: float
    segments: list[Segment] = []
    words: list[Word] = []
    beams: list[Beam] = []  # window by window, the best first

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def as_json(self, verbose: bool, with_words: bool) -> dict[str, Any]:
        usage = {"type": "duration", "seconds": math.ceil(self.duration)}
        unasked = {key for key, on in (("words", with_words), ("beams", self.beams)) if not on}
        details = self.model_dump(exclude=unasked) if verbose else {}
        return {"text": self.text, **details, "usage": usage}

    def render(self, response_format: str, with_words: bool) -> tuple[bytes, str]:
        """The body, and its media type."""
        if response_format == "text":
            return f"{self.text}\n".encode(), "text/plain"
        if response_format == "srt":
            cues = (f"{n}\n{_cue(s, ',')}\n\n" for n, s in enumerate(self.segments, 1))
            return "".join(cues).encode(), "text/plain"
        if response_format == "vtt":
            cues = (f"{_cue(segment, '.')}\n\n" for segment in self.segments)
            return "".join(["WEBVTT\n\n", *cues]).encode(), "text/vtt"
        return to_json(
            self.as_json(response_format == "verbose_json", with_words)
        ), "application/json"


def _cue(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    text = " ".join(segment.text.split())  # a blank line would end the cue
    text = html.escape(text, quote=False) if point == "." else text.replace("-->", "->")
    return f"{clock(segment.start)} --> {clock(segment.end)}\n{text}"
