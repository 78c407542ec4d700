"""Whisper's tensors, as the public Triton clients send them."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth.audio.decoding import InvalidAudioError, load_samples
from berth.audio.recording import Recording
from berth.gateway.frontends.kserve.tensors import InferenceRequest, Tensor
from berth.protocol.errors import FieldError, shorten
from berth.protocol.parsing import validate_request
from berth.protocol.requests import BEAM_WIDTH_FIELDS
from berth.protocol.speech import SpeechRequest

MOST_ROWS = 128
# name -> datatype, and the size of a row
INPUTS = {"WAV": ("FP32", -1), "WAV_LENS": ("INT32", 1), "TEXT_PREFIX": ("BYTES", 1)}
INPUTS |= {"NUM_BEAMS": ("INT32", 1)}
OUTPUTS = {"TRANSCRIPTS": ("BYTES", 1)}
_NOT_PARAMETERS = ("model", "stream", "response_format", "timestamp_granularities")
_PREFIX = re.compile(
    r"(?s)(?:<\|startofprev\|>(?P<prompt>.*?))?\s*<\|startoftranscript\|>\s*"
    r"(?:<\|(?!transcribe|translate|notimestamps)(?P<language>[\w-]{1,20})\|>\s*)?"
    r"(?:<\|(?P<task>transcribe|translate)\|>\s*)?(?P<plain><\|notimestamps\|>)?"
)
_MOST_PREFIX_CHARACTERS = 8192


def speech_rows(
    inference: InferenceRequest, most_seconds: float
) -> list[tuple[SpeechRequest, Recording]]:
    tensors: dict[str, Tensor] = {}
    for tensor in inference.inputs:
        name = "NUM_BEAMS" if tensor.name.lower() in BEAM_WIDTH_FIELDS else tensor.name
        if name not in INPUTS:
            raise FieldError(
                tensor.name, f"is not an input of this model, which has {', '.join(INPUTS)}."
            )
        if name in tensors:
            raise FieldError(tensor.name, f"repeats {tensors[name].name}.")
        if tensor.datatype != INPUTS[name][0]:
            raise FieldError(tensor.name, f"is {tensor.datatype}, and should be {INPUTS[name][0]}.")
        tensors[name] = tensor
    if "WAV" not in tensors:
        raise FieldError("WAV", "is required.")
    audio = tensors.pop("WAV").values
    if audio.ndim != 2 or not 0 < len(audio) <= MOST_ROWS:
        raise FieldError(
            "WAV",
            f"has the shape {list(audio.shape)}; give [rows, samples], with 1 to {MOST_ROWS} rows.",
        )
    for tensor in tensors.values():
        if tensor.values.shape not in ((len(audio),), (len(audio), 1)):
            shape = list(tensor.values.shape)
            raise FieldError(
                tensor.name,
                f"has the shape {shape}; give [{len(audio)}, 1], as WAV has that many rows.",
            )

    columns = {name: tensor.values.ravel().tolist() for name, tensor in tensors.items()}
    common = {key.lower(): value for key, value in inference.parameters.items()}
    if refused := [key for key in _NOT_PARAMETERS if key in common]:
        raise FieldError(refused[0], "is not a parameter of this protocol.")
    rows = []
    for index, samples in enumerate(audio):
        row = {name: column[index] for name, column in columns.items()}
        fields = {"timestamps": False, **common, **_prefix_fields(row.get("TEXT_PREFIX", ""))}
        if "NUM_BEAMS" in row:  # it is the more particular
            fields |= dict.fromkeys(BEAM_WIDTH_FIELDS) | {"num_beams": row["NUM_BEAMS"]}
        request = validate_request(SpeechRequest, fields | {"model": inference.model})
        rows.append((request, _unpadded(samples, row.get("WAV_LENS"), most_seconds)))
    return rows


def _unpadded(samples: NDArray[np.float32], length: int | None, most_seconds: float) -> Recording:
    if length is None:
        sounding = samples[::-1] != 0
        length = len(samples) - int(sounding.argmax()) if sounding.any() else min(1, len(samples))
    elif not 0 < length <= len(samples):
        raise FieldError(
            "WAV_LENS", f"is {length}; give from 1 to the row's {len(samples)} samples."
        )
    try:
        return load_samples(samples[:length], most_seconds)
    except InvalidAudioError as error:
        raise FieldError("WAV", str(error)) from error


def _prefix_fields(prefix: str) -> dict[str, Any]:
    if not (prefix := prefix.strip()):
        return {}
    if len(prefix) > _MOST_PREFIX_CHARACTERS or not (match := _PREFIX.fullmatch(prefix)):
        raise FieldError(
            "TEXT_PREFIX",
            f"is {shorten(prefix)!r}; give "
            "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
            " or the like, with any prompt before it, after <|startofprev|>.",
        )
    fields = {key: match[key] for key in ("prompt", "language", "task") if match[key]}
    return fields | {"timestamps": not match["plain"]}
