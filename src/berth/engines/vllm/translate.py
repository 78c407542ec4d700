"""vLLM's dialect."""

import re
from functools import partial

from berth.engines.base.translate import (
    Json,
    Post,
    RequestTranslator,
    TranslatedRequest,
    common_body,
    refuse,
)
from berth.protocol.errors import FieldError
from berth.protocol.requests import GenerationRequest

_NOT_WITH_BEAMS = (
    "stop",
    "stop_token_ids",
    "min_tokens",
    "logit_bias",
    "early_stopping",
    "presence_penalty",
    "frequency_penalty",
    "tools",
    "cache_salt",
)
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed", "stream", "stream_options")
_TOO_MANY = re.compile(rb"maximum context length|cannot be greater than|is too large")
_PROGRESS = re.compile(
    rb"(?m)^vllm:(?:(?:generation|prompt)_tokens_total|(?:kv|gpu)_cache_usage_perc)\b.*"
)


class VllmTranslator(RequestTranslator):
    progress_route = "/metrics"

    def translate(self, request: GenerationRequest) -> TranslatedRequest:
        body, width = common_body(request), request.requested_beam_width or 1
        if request.seed is not None:
            body["seed"] = request.seed % 2**63
        if request.top_k is not None:
            body["top_k"] = request.top_k or -1
        if request.top_p == 0:  # it takes only values above 0
            body["top_p"] = 1e-9
        if width == 1:
            return TranslatedRequest(body)

        if request.has_only_api_key_salt:
            problem = "vLLM's beam search cannot keep the caches of several API keys apart."
            raise FieldError(str(request.beam_width_field), problem)
        why = "vLLM, which runs this model, would ignore it in a beam search"
        refuse(request, _NOT_WITH_BEAMS, why)
        if request.repetition_penalty not in (None, 1):
            refuse(request, ["repetition_penalty"], why)
        if request.num_top_logprobs is not None:
            raise FieldError(
                "logprobs", "vLLM, which runs this model, does not give them for beams."
            )
        if body.get("response_format", {}).get("type", "text") != "text":
            refuse(request, ["response_format"], why)
        body = {key: value for key, value in body.items() if key not in _SAMPLING}
        body |= {"use_beam_search": True, "n": width, "temperature": 0}
        if request.length_penalty is not None:
            body["length_penalty"] = request.length_penalty
        return TranslatedRequest(
            body, partial(_best_beams, width, request.n), restream=request.stream
        )

    async def retry_with_fewer_tokens(self, body: Json, refusal: bytes, post: Post) -> Json | None:
        if not body.get("max_tokens") or not _TOO_MANY.search(refusal):
            return None
        prompts = body.get("prompt", [])
        if len(prompts) < 2:  # with no limit it takes what is left
            return body | {"max_tokens": None}
        counted = [await post("/tokenize", {"prompt": p}) for p in prompts if isinstance(p, str)]
        counted = counted or [await post("/tokenize", {"prompt": ""})]
        lengths = [len(p) for p in prompts if not isinstance(p, str)]
        longest = max([*lengths, *(each.get("count", 0) for each in counted)])
        left = counted[0].get("max_model_len", 0) - longest
        return body | {"max_tokens": left} if 0 < left < body["max_tokens"] else None

    def progress(self, report: bytes) -> object:
        return _PROGRESS.findall(report)


def _best_beams(width: int, wanted: int, answer: Json) -> Json:
    """Its `n` is both the width and the number of choices."""
    choices = [c for c in answer.get("choices", ()) if c["index"] % width < wanted]
    return answer | {"choices": [choice | {"index": index} for index, choice in enumerate(choices)]}
