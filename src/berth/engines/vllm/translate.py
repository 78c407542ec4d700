"""Translates requests for vLLM's OpenAI-compatible server."""

import re
from functools import partial

from berth.engines.base import RequestTranslator, TranslatedRequest
from berth.engines.base.translate import PostJson, build_openai_body, reject_fields
from berth.protocol.errors import FieldError
from berth.protocol.requests import ChatRequest, GenerationRequest
from berth.utils.validation import Json

_IGNORED_BY_BEAM_SEARCH = (
    *("stop", "stop_token_ids", "min_tokens", "logit_bias", "early_stopping"),
    *("presence_penalty", "frequency_penalty", "tools", "cache_salt"),
)
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "seed", "stream", "stream_options")
_TOO_MANY_TOKENS = re.compile(rb"maximum context length|cannot be greater than|is too large")
_PROGRESS_METRICS = re.compile(
    rb"(?m)^vllm:(?:(?:generation|prompt)_tokens_total|(?:kv|gpu)_cache_usage_perc)\b.*"
)


class VllmTranslator(RequestTranslator):
    """vLLM takes most fields as they are. Its beam search takes few, and cannot stream."""

    progress_route = "/metrics"

    def validate(self, request: GenerationRequest) -> None:
        if (request.requested_beam_width or 1) == 1:
            return
        if request.has_only_api_key_salt:
            problem = "vLLM's beam search cannot keep the prefix caches of several API keys apart."
            raise FieldError(str(request.beam_width_field), problem)
        problem = "vLLM, which runs this model, would ignore this field in a beam search"
        reject_fields(request, _IGNORED_BY_BEAM_SEARCH, problem)
        if request.repetition_penalty != 1:
            reject_fields(request, ["repetition_penalty"], problem)
        if request.num_top_logprobs is not None:
            raise FieldError("logprobs", "vLLM, which runs this model, has no logprobs for beams.")
        if request.response_format.get("type", "text") != "text":
            reject_fields(request, ["response_format"], problem)

    def build_engine_request(self, request: GenerationRequest, passed: Json) -> TranslatedRequest:
        body, beam_width = passed | build_openai_body(request), request.requested_beam_width or 1
        if beam_width == 1:
            if request.seed is not None:
                body["seed"] = request.seed % 2**63
            if request.top_k is not None:
                body["top_k"] = request.top_k or -1
            if request.top_p == 0:  # vLLM accepts only values above 0.
                body["top_p"] = 1e-9
            translated = TranslatedRequest(body)
        else:
            body = {key: value for key, value in body.items() if key not in _SAMPLING_FIELDS}
            body |= {"use_beam_search": True, "n": beam_width, "temperature": 0}
            if request.length_penalty is not None:
                body["length_penalty"] = request.length_penalty
            keep_best = partial(_keep_best_beams, beam_width, request.n)
            translated = TranslatedRequest(body, keep_best, emulate_stream=request.stream)
        if self.splits_reasoning and isinstance(request, ChatRequest):
            return translated.with_rewrite(_rename_reasoning)
        return translated

    async def retry_with_fewer_tokens(
        self, body: Json, error: bytes, post: PostJson
    ) -> Json | None:
        if not body.get("max_tokens") or not _TOO_MANY_TOKENS.search(error):
            return None
        prompts = body.get("prompt", [])
        if len(prompts) < 2:  # Without a limit, vLLM generates up to the end of the context.
            return body | {"max_tokens": None}
        # Several prompts share one limit, which must leave room for the longest. /tokenize also
        # tells the context length, so it is called even if every prompt is a list of token ids.
        texts = [prompt for prompt in prompts if isinstance(prompt, str)] or [""]
        tokenized = [await post("/tokenize", {"prompt": text}) for text in texts]
        lengths = [len(prompt) for prompt in prompts if not isinstance(prompt, str)]
        lengths += [result.get("count", 0) for result in tokenized]
        max_tokens = tokenized[0].get("max_model_len", 0) - max(lengths)
        return body | {"max_tokens": max_tokens} if 0 < max_tokens < body["max_tokens"] else None

    def progress(self, report: bytes) -> object:
        return _PROGRESS_METRICS.findall(report)


def _keep_best_beams(beam_width: int, num_choices: int, response: Json) -> Json:
    """Keep each prompt's best choices. vLLM's `n` is both the width and the number returned."""
    best = [c for c in response.get("choices", ()) if c["index"] % beam_width < num_choices]
    return response | {"choices": [choice | {"index": index} for index, choice in enumerate(best)]}


def _rename_reasoning(response: Json) -> Json:
    """Rename `reasoning`, which later releases of vLLM write, to `reasoning_content`."""
    for choice in response.get("choices") or ():
        message = choice.get("message") or choice.get("delta") or {}
        if reasoning := message.pop("reasoning", None):
            message["reasoning_content"] = reasoning
    return response
