"""llama-server's dialect. It passes over any field that it does not know."""

import re

from berth.engines.base.translate import (
    Json,
    RequestTranslator,
    TranslatedRequest,
    common_body,
    refuse,
)
from berth.protocol.embeddings import EmbeddingRequest
from berth.protocol.errors import ApiError, FieldError
from berth.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from berth.protocol.structured_output import get_response_schema

_LACKS = "llama.cpp, which runs this model, does not have it"
_CLIENT_FAULT = re.compile(
    rb"(Failed to (parse (tools|messages)|load image)|Jinja Exception|JSON schema conversion failed"
    rb"|input[^\"]* is too large to process)[^\"\\]*"
)
_RANDOM_SEED = 2**32 - 1


class LlamaCppTranslator(RequestTranslator):
    progress_route = "/slots"

    def translate(self, request: GenerationRequest) -> TranslatedRequest:
        if (request.requested_beam_width or 1) > 1:
            refuse(
                request,
                [str(request.beam_width_field)],
                "llama.cpp, which runs this model, has no beams",
            )
        refuse(request, ("stop_token_ids", "return_token_ids", "echo"), _LACKS)
        body = common_body(request)
        if request.has_only_api_key_salt:  # every request has one, so none reads another's cache
            del body["cache_salt"]
            body["cache_prompt"] = False
        else:
            refuse(request, ["cache_salt"], _LACKS)
        if least := body.pop("min_tokens", 0):
            ends_at_limit = request.ignore_eos or least == body.get("max_tokens")
            if request.stop or not ends_at_limit:
                raise FieldError(
                    "min_tokens", f"{_LACKS}, unless it equals max_tokens and there is no stop."
                )
            body["ignore_eos"] = True
        if "repetition_penalty" in body:
            body["repeat_penalty"] = body.pop("repetition_penalty")
        if request.seed is not None:
            body["seed"] = request.seed % _RANDOM_SEED
        if request.top_k is not None:
            body["top_k"] = min(max(request.top_k, 0), 2**31 - 1)
        if "logit_bias" in body:
            body["logit_bias"] = [[int(token), bias] for token, bias in request.logit_bias.items()]

        body |= _constraints(request)

        wanted = request.num_top_logprobs
        if wanted is None:
            return TranslatedRequest(body)
        # With no alternatives asked for, it would leave out the chosen token's too.
        body["top_logprobs" if isinstance(request, ChatRequest) else "logprobs"] = max(1, wanted)
        return TranslatedRequest(body, _Logprobs(wanted, isinstance(request, CompletionRequest)))

    def translate_embedding(self, request: EmbeddingRequest) -> TranslatedRequest:
        refuse(request, ("dimensions", "truncate_prompt_tokens"), _LACKS)
        return super().translate_embedding(request)

    def client_error(self, content: bytes) -> ApiError | None:
        if b"image input is not supported" in content:
            return FieldError("messages", "this model reads only text, as it has no projector.")
        match = _CLIENT_FAULT.search(content)
        return ApiError(f"llama.cpp says: {match[0].decode(errors='replace')}") if match else None

    def progress(self, report: bytes) -> object:
        """It answers between batches, so one that says it is at work has just finished a batch."""
        return object() if b'"is_processing":true' in report.replace(b" ", b"") else None


def _constraints(request: GenerationRequest) -> Json:
    """In the forms that every build heeds."""
    changes: Json = {}
    schema = get_response_schema(request.response_format)
    if not isinstance(request, ChatRequest):
        return {} if schema is None else {"json_schema": schema}
    if schema is not None:
        changes["response_format"] = {"type": "json_object", "schema": schema or {"type": "object"}}
    if request.tools:  # it insists on fields that OpenAI does not
        bare = {"description": "", "parameters": {"type": "object", "properties": {}}}
        offered = request.callable_tools or request.tools
        changes["tools"] = [tool | {"function": bare | tool["function"]} for tool in offered]
        changes["tool_choice"] = "required" if request.requires_tool_call else request.tool_choice
        changes["parallel_tool_calls"] = request.allows_parallel_calls
    return changes


class _Logprobs:
    """It gives chat's shape on both routes."""

    def __init__(self, wanted: int, for_completions: bool) -> None:
        self._wanted = wanted
        self._for_completions = for_completions
        self._offsets: dict[int, int] = {}  # by choice

    def __call__(self, answer: Json) -> Json:
        for choice in answer.get("choices") or ():
            tokens = (choice.get("logprobs") or {}).get("content")
            for token in tokens or ():
                token["top_logprobs"] = token.get("top_logprobs", [])[: self._wanted]
            if tokens is not None and self._for_completions:
                choice["logprobs"] = self._columns(tokens, choice.get("index", 0))
        return answer

    def _columns(self, tokens: list[Json], index: int) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + len(token["token"])
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [{t["token"]: t["logprob"] for t in x["top_logprobs"]} for x in tokens],
            "text_offset": offsets,
        }
