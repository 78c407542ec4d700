"""The settings that control how one recording is transcribed."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TranscriptionParams:
    """How to transcribe one recording. The options follow Whisper's own `transcribe`.

    Attributes:
        language: A language code. None detects the language from the audio.
        prompt: Text to treat as if it preceded the recording.
        num_beams: The beam width at temperature 0, and the number of samples above it.
        patience: A beam search ends when `num_beams * patience` beams have finished.
        temperature: The temperature of the first attempt at each window.
        fallback: Whether to retry a poorly decoded window at higher temperatures.
        timestamps: Whether to decode timestamps. Audio longer than one window always needs them.
        return_beams: Whether the transcript lists each window's finished hypotheses.
    """

    task: Literal["transcribe", "translate"] = "transcribe"
    language: str | None = None
    prompt: str = ""
    num_beams: int = 1
    patience: float = 1
    length_penalty: float | None = None
    temperature: float = 0
    seed: int = 0
    fallback: bool = True
    condition_on_previous_text: bool = True
    timestamps: bool = True
    word_timestamps: bool = False
    return_beams: bool = False
