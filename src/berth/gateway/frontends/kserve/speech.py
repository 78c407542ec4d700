"""Maps the tensors that Triton's public Whisper clients send to speech requests."""

import re

import numpy as np
from numpy.typing import NDArray

from berth.audio.decoding import InvalidAudioError, load_samples
from berth.audio.recording import Recording
from berth.gateway.frontends.kserve.tensors import (
    InferenceRequest,
    ModelSignature,
    Tensor,
    TensorSpec,
)
from berth.protocol.errors import FieldError, shorten
from berth.protocol.parsing import refuse_unknown_fields, validate_request
from berth.protocol.sampling_fields import BEAM_WIDTH_FIELDS
from berth.protocol.speech import SpeechRequest
from berth.utils.validation import Json

SIGNATURE = ModelSignature(
    inputs={
        "WAV": TensorSpec("FP32", -1),
        "WAV_LENS": TensorSpec("INT32"),
        "TEXT_PREFIX": TensorSpec("BYTES"),
        "NUM_BEAMS": TensorSpec("INT32"),
    },
    outputs={"TRANSCRIPTS": TensorSpec("BYTES")},
    max_batch_size=128,
)
_OPENAI_ONLY_FIELDS = ("model", "stream", "response_format", "timestamp_granularities")
# Whisper's decoder prompt: the previous text, then the language, task and timestamp tokens.
_TEXT_PREFIX = re.compile(
    r"(?s)(?:<\|startofprev\|>(?P<prompt>.*?))?\s*<\|startoftranscript\|>\s*"
    r"(?:<\|(?!transcribe|translate|notimestamps)(?P<language>[\w-]{1,20})\|>\s*)?"
    r"(?:<\|(?P<task>transcribe|translate)\|>\s*)?(?P<no_timestamps><\|notimestamps\|>)?"
)
_MAX_PREFIX_CHARS = 8192


def build_requests(
    request: InferenceRequest, max_seconds: float
) -> list[tuple[SpeechRequest, Recording]]:
    """Return a speech request and its audio for each row of the batch."""
    tensors = _index_inputs(request)
    audio = tensors.pop("WAV").values
    if audio.ndim != 2 or not 0 < len(audio) <= SIGNATURE.max_batch_size:
        expected = f"[rows, samples], with 1 to {SIGNATURE.max_batch_size} rows"
        raise FieldError("WAV", f"has the shape {list(audio.shape)}. It should be {expected}.")
    for tensor in tensors.values():
        if (shape := list(tensor.values.shape)) not in ([len(audio)], [len(audio), 1]):
            problem = f"has the shape {shape}. It should be [{len(audio)}, 1], to match WAV."
            raise FieldError(tensor.name, problem)

    columns = {name: tensor.values.ravel().tolist() for name, tensor in tensors.items()}
    parameters = {key.lower(): value for key, value in request.parameters.items()}
    if refused := [key for key in _OPENAI_ONLY_FIELDS if key in parameters]:
        raise FieldError(refused[0], "is not a parameter of this protocol.")
    rows = []
    for index, samples in enumerate(audio):
        row = {name: column[index] for name, column in columns.items()}
        fields = {"timestamps": False, **parameters, **_parse_prefix(row.get("TEXT_PREFIX", ""))}
        if "NUM_BEAMS" in row:  # a row's own width overrides the request's, under any of its names
            fields |= dict.fromkeys(BEAM_WIDTH_FIELDS) | {"num_beams": row["NUM_BEAMS"]}
        speech = validate_request(SpeechRequest, fields | {"model": request.model.name})
        refuse_unknown_fields(speech)
        rows.append((speech, _load_row(samples, row.get("WAV_LENS"), max_seconds)))
    return rows


def _index_inputs(request: InferenceRequest) -> dict[str, Tensor]:
    """Check the inputs against the signature, and return them by their names in it."""
    tensors: dict[str, Tensor] = {}
    for tensor in request.inputs:
        name = "NUM_BEAMS" if tensor.name.lower() in BEAM_WIDTH_FIELDS else tensor.name
        if not (spec := SIGNATURE.inputs.get(name)):
            problem = f"is not an input of this model, which has {', '.join(SIGNATURE.inputs)}."
            raise FieldError(tensor.name, problem)
        if name in tensors:
            raise FieldError(tensor.name, f"repeats {tensors[name].name}.")
        if tensor.datatype != spec.datatype:
            raise FieldError(tensor.name, f"is {tensor.datatype}, and should be {spec.datatype}.")
        tensors[name] = tensor
    if "WAV" not in tensors:
        raise FieldError("WAV", "is required.")
    return tensors


def _load_row(samples: NDArray[np.float32], length: int | None, max_seconds: float) -> Recording:
    """Load one row without its padding. With no `length`, trailing zeros count as padding."""
    if length is None:
        nonzero = samples[::-1] != 0
        length = len(samples) - int(nonzero.argmax()) if nonzero.any() else min(1, len(samples))
    elif not 0 < length <= len(samples):
        raise FieldError("WAV_LENS", f"is {length}, and should be from 1 to {len(samples)}.")
    try:
        return load_samples(samples[:length], max_seconds)
    except InvalidAudioError as error:
        raise FieldError("WAV", str(error)) from error


def _parse_prefix(prefix: str) -> Json:
    if not (prefix := prefix.strip()):
        return {}
    if len(prefix) > _MAX_PREFIX_CHARS or not (match := _TEXT_PREFIX.fullmatch(prefix)):
        raise FieldError(
            "TEXT_PREFIX",
            f"is {shorten(prefix)!r}. It should look like <|startoftranscript|><|en|><|transcribe|>"
            "<|notimestamps|>, and may begin with <|startofprev|> and a prompt.",
        )
    fields = {key: match[key] for key in ("prompt", "language", "task") if match[key]}
    return fields | {"timestamps": not match["no_timestamps"]}
