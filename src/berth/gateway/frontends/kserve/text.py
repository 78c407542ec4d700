"""Maps the tensors of Triton's TensorRT-LLM backend to a completion request, and back."""

from collections.abc import Iterable, Mapping
from typing import Any

from berth.gateway.frontends.kserve.tensors import InferenceRequest, ModelSignature, TensorSpec
from berth.protocol.errors import FieldError
from berth.protocol.events import GenerationEvent, TextDelta
from berth.protocol.parsing import validate_request
from berth.protocol.requests import CompletionRequest
from berth.utils.validation import Json

SIGNATURE = ModelSignature(
    inputs={
        "text_input": TensorSpec("BYTES"),
        **dict.fromkeys(("max_tokens", "beam_width", "num_return_sequences"), TensorSpec("INT32")),
        "length_penalty": TensorSpec("FP32"),
        "stop_words": TensorSpec("BYTES", -1),
        "temperature": TensorSpec("FP32"),
        "top_k": TensorSpec("INT32"),
        "top_p": TensorSpec("FP32"),
        "stream": TensorSpec("BOOL"),
    },
    outputs={"text_output": TensorSpec("BYTES", -1), "cum_log_probs": TensorSpec("FP32", -1)},
)
_OPENAI_NAMES = {
    "num_return_sequences": "n",
    "random_seed": "seed",
    "min_length": "min_tokens",
    "len_penalty": "length_penalty",
}
_LIST_FIELDS = ("stop_words", "bad_words")
# Berth does not pad, and its output never repeats the input.
_IGNORED_FIELDS = ("pad_id", "exclude_input_in_output", "id")


def read_fields(request: InferenceRequest) -> Json:
    """Flatten a request's parameters and tensors into the fields that `/generate` takes."""
    fields = dict(request.parameters)
    for tensor in request.inputs:
        values = tensor.values.ravel().tolist()
        if tensor.name not in _LIST_FIELDS and len(values) != 1:
            raise FieldError(tensor.name, f"has {len(values)} values. Send one prompt per request.")
        fields[tensor.name] = values if tensor.name in _LIST_FIELDS else values[0]
    return fields


def build_request(
    model: str, given: Mapping[str, Any], stream: bool, with_scores: bool
) -> CompletionRequest:
    """Build a completion request. `with_scores` asks for log-probabilities by default."""
    fields = {_OPENAI_NAMES.get(key.lower(), key.lower()): value for key, value in given.items()}
    fields = {key: value for key, value in fields.items() if key not in _IGNORED_FIELDS}
    prompt = fields.pop("text_input", None)
    if not isinstance(prompt, str):
        raise FieldError("text_input", "is required, and should be a string.")
    stop, bad_words = (fields.pop(key, None) or [] for key in _LIST_FIELDS)
    if bad_words not in ([], [""]):
        raise FieldError("bad_words", "is not supported. Use logit_bias to ban single tokens.")
    if stop:
        fields["stop"] = [word for word in stop if word != ""] if isinstance(stop, list) else stop
    if (end_id := fields.pop("end_id", None)) not in (None, -1):
        fields["stop_token_ids"] = [end_id]
    if fields.pop("return_log_probs", False) or with_scores:
        fields.setdefault("logprobs", 0)
    if fields.get("top_p") == 0:  # in TensorRT-LLM, 0 turns top-p off
        del fields["top_p"]
    if not fields.keys() & {"temperature", "top_k", "top_p"}:  # and the default is greedy
        fields["temperature"] = 0
    fields |= {"model": model, "prompt": prompt, "stream": stream}
    return validate_request(CompletionRequest, fields)


def build_outputs(events: Iterable[GenerationEvent], num_choices: int) -> dict[str, list[Any]]:
    """Turn the events of one chunk into outputs, each with a value for every choice."""
    outputs: dict[str, list[Any]] = {"text_output": [""] * num_choices}
    for event in events:
        if isinstance(event, TextDelta):
            outputs["text_output"][event.index] = event.text
            if event.logprobs is not None:
                scores = outputs.setdefault("cum_log_probs", [0.0] * num_choices)
                scores[event.index] = sum(token["logprob"] for token in event.logprobs)
    return outputs
