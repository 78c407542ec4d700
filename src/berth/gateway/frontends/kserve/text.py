"""TensorRT-LLM's fields for a language model, as a completion request."""

from collections.abc import Mapping
from typing import Any

from berth.gateway.frontends.kserve.tensors import InferenceRequest
from berth.protocol.errors import FieldError
from berth.protocol.parsing import validate_request
from berth.protocol.requests import CompletionRequest

INPUTS = {"text_input": ("BYTES", 1), "max_tokens": ("INT32", 1), "beam_width": ("INT32", 1)}
INPUTS |= {"num_return_sequences": ("INT32", 1), "length_penalty": ("FP32", 1)}
INPUTS |= {"stop_words": ("BYTES", -1), "temperature": ("FP32", 1), "top_k": ("INT32", 1)}
INPUTS |= {"top_p": ("FP32", 1), "stream": ("BOOL", 1)}
OUTPUTS = {"text_output": ("BYTES", -1), "cum_log_probs": ("FP32", -1)}
_RENAMED = {"num_return_sequences": "n", "random_seed": "seed", "min_length": "min_tokens"}
_RENAMED |= {"len_penalty": "length_penalty"}
_LISTS = ("stop_words", "bad_words")
# There is no padding here, and the output never repeats the input.
_WITHOUT_EFFECT = ("pad_id", "exclude_input_in_output", "id")


def fields_of(inference: InferenceRequest) -> dict[str, Any]:
    fields = dict(inference.parameters)
    for tensor in inference.inputs:
        values = tensor.values.ravel().tolist()
        if tensor.name not in _LISTS and len(values) != 1:
            raise FieldError(
                tensor.name, f"has {len(values)} values; send one prompt in a request."
            )
        fields[tensor.name] = values if tensor.name in _LISTS else values[0]
    return fields


def completion_request(
    model: str, given: Mapping[str, Any], *, stream: bool, with_scores: bool
) -> CompletionRequest:
    """`with_scores` asks for log-probabilities, where they cost nothing."""
    fields = {_RENAMED.get(key.lower(), key.lower()): value for key, value in given.items()}
    fields = {key: value for key, value in fields.items() if key not in _WITHOUT_EFFECT}
    prompt = fields.pop("text_input", None)
    if not isinstance(prompt, str):
        raise FieldError("text_input", "is required, and should be a string.")
    stop, banned = (fields.pop(key, None) or [] for key in _LISTS)
    if banned not in ([], [""]):
        raise FieldError("bad_words", "is not supported; logit_bias bans single tokens.")
    if stop:
        fields["stop"] = [word for word in stop if word != ""] if isinstance(stop, list) else stop
    if (end := fields.pop("end_id", None)) not in (None, -1):
        fields["stop_token_ids"] = [end]
    if fields.pop("return_log_probs", False) or with_scores:
        fields.setdefault("logprobs", 0)
    if fields.get("top_p") == 0:  # its way to say that there is no limit
        del fields["top_p"]
    if not fields.keys() & {"temperature", "top_k", "top_p"}:
        fields["temperature"] = 0
    return validate_request(
        CompletionRequest, fields | {"model": model, "prompt": prompt, "stream": stream}
    )


def outputs_of(answer: Mapping[str, Any], count: int) -> dict[str, list[Any]]:
    """Of a whole completion, or of one event: a value for each of the `count` choices."""
    texts, sums = [""] * count, [0.0] * count
    scored = False
    for choice in answer.get("choices", ()):
        texts[choice["index"]] = choice["text"]
        if logprobs := choice.get("logprobs"):
            sums[choice["index"]], scored = sum(logprobs["token_logprobs"]), True
    return {"text_output": texts, **({"cum_log_probs": sums} if scored else {})}
