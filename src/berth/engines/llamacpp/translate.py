"""Translates requests for llama-server, which silently ignores any field that it does not know."""

import re

from berth.engines.base import RequestTranslator, TranslatedRequest
from berth.engines.base.translate import build_openai_body, max_tokens_for, reject_fields
from berth.protocol.errors import ApiError, FieldError
from berth.protocol.requests import ChatRequest, EmbeddingRequest, GenerationRequest
from berth.protocol.structured_output import get_response_schema
from berth.utils.validation import Json

_UNSUPPORTED = "llama.cpp, which runs this model, does not support this field"
# llama-server answers these mistakes in a request with status 500.
_CLIENT_ERRORS = re.compile(
    rb"(Failed to (parse (tools|messages)|load image)|Jinja Exception|JSON schema conversion failed"
    rb"|input[^\"]* is too large to process)[^\"\\]*"
)
_RANDOM_SEED = 2**32 - 1  # llama-server reads this seed as a request for a random one.


class LlamaCppTranslator(RequestTranslator):
    """llama-server has its own names for some fields, and no beam search."""

    progress_route = "/slots"

    def validate(self, request: GenerationRequest) -> None:
        if (request.requested_beam_width or 1) > 1:
            problem = "llama.cpp, which runs this model, has no beam search"
            reject_fields(request, [str(request.beam_width_field)], problem)
        reject_fields(request, ("stop_token_ids", "return_token_ids", "echo"), _UNSUPPORTED)
        if not request.has_only_api_key_salt:
            reject_fields(request, ["cache_salt"], _UNSUPPORTED)
        # `ignore_eos` can stand in for `min_tokens` only if the response must run to its limit.
        if request.min_tokens:
            runs_to_limit = request.ignore_eos or request.min_tokens == max_tokens_for(request)
            if request.stop or not runs_to_limit:
                condition = "unless it equals max_tokens and the request has no stop strings"
                raise FieldError("min_tokens", f"{_UNSUPPORTED}, {condition}.")

    def build_engine_request(self, request: GenerationRequest, passed: Json) -> TranslatedRequest:
        body = passed | build_openai_body(request)
        if request.has_only_api_key_salt:
            # llama-server has no salt, so its prompt cache is turned off to keep API keys apart.
            del body["cache_salt"]
            body["cache_prompt"] = False
        if body.pop("min_tokens", 0):
            body["ignore_eos"] = True
        if "repetition_penalty" in body:
            body["repeat_penalty"] = body.pop("repetition_penalty")
        if request.seed is not None:
            body["seed"] = request.seed % _RANDOM_SEED
        if request.top_k is not None:
            body["top_k"] = min(max(request.top_k, 0), 2**31 - 1)
        if "logit_bias" in body:
            body["logit_bias"] = [[int(token), bias] for token, bias in request.logit_bias.items()]
        body |= _constraint_fields(request)

        if (num_top_logprobs := request.num_top_logprobs) is None:
            return TranslatedRequest(body)
        # Asked for no alternatives, llama-server would leave out the chosen token's logprob too.
        is_chat = isinstance(request, ChatRequest)
        body["top_logprobs" if is_chat else "logprobs"] = max(1, num_top_logprobs)
        return TranslatedRequest(body, _LogprobsRewriter(num_top_logprobs, is_chat))

    def build_embedding_request(self, request: EmbeddingRequest, passed: Json) -> TranslatedRequest:
        reject_fields(request, ("dimensions", "truncate_prompt_tokens"), _UNSUPPORTED)
        return super().build_embedding_request(request, passed)

    def client_error(self, content: bytes) -> ApiError | None:
        if b"image input is not supported" in content:
            problem = "This model reads only text, because it was loaded without a projector."
            return FieldError("messages", problem)
        if match := _CLIENT_ERRORS.search(content):
            return ApiError(f"llama.cpp refused the request: {match[0].decode(errors='replace')}")
        return None

    def progress(self, report: bytes) -> object:
        """llama-server answers only between batches, so every report of a busy slot is progress."""
        return object() if b'"is_processing":true' in report.replace(b" ", b"") else None


def _constraint_fields(request: GenerationRequest) -> Json:
    """Write the response format and the tools in the forms that every build honors."""
    schema = get_response_schema(request.response_format)
    if not isinstance(request, ChatRequest):
        return {} if schema is None else {"json_schema": schema}
    fields: Json = {}
    if schema is not None:
        fields["response_format"] = {"type": "json_object", "schema": schema or {"type": "object"}}
    if request.tools:  # llama-server requires two fields that are optional in OpenAI's API.
        defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
        tools = request.callable_tools or request.tools
        fields["tools"] = [tool | {"function": defaults | tool["function"]} for tool in tools]
        fields["tool_choice"] = "required" if request.requires_tool_call else request.tool_choice
        fields["parallel_tool_calls"] = request.allows_parallel_calls
    return fields


class _LogprobsRewriter:
    """Trims the top logprobs, and reshapes those of a completion, which arrive in chat's shape."""

    def __init__(self, num_top_logprobs: int, is_chat: bool) -> None:
        self._num_top_logprobs = num_top_logprobs
        self._is_chat = is_chat
        self._text_lengths: dict[int, int] = {}  # The characters streamed so far, for each choice.

    def __call__(self, response: Json) -> Json:
        for choice in response.get("choices") or ():
            tokens = (choice.get("logprobs") or {}).get("content")
            for token in tokens or ():
                token["top_logprobs"] = token.get("top_logprobs", [])[: self._num_top_logprobs]
            if tokens is not None and not self._is_chat:
                choice["logprobs"] = self._to_completion_logprobs(tokens, choice.get("index", 0))
        return response

    def _to_completion_logprobs(self, tokens: list[Json], choice_index: int) -> Json:
        offsets, top_logprobs = [], []
        for token in tokens:
            offsets.append(self._text_lengths.get(choice_index, 0))
            self._text_lengths[choice_index] = offsets[-1] + len(token["token"])
            top_logprobs.append({top["token"]: top["logprob"] for top in token["top_logprobs"]})
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }
