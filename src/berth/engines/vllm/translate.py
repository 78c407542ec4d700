"""Translates requests for vLLM's OpenAI-compatible server."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from berth.engines.base import RequestTranslator, TranslatedRequest
from berth.engines.base.install import Version
from berth.engines.base.rewrites import ResponseRewriter, remove_output
from berth.engines.base.translate import PostJson, build_openai_body, reject_fields
from berth.engines.vllm import fields, overflow, rewrites, schemas, versions
from berth.engines.vllm.replies import ReplyReader
from berth.engines.vllm.thought_grammar import TagSupport
from berth.engines.vllm.tokenizer import RemoteTokenizer, decode_pieces
from berth.protocol.embedding_request import EmbeddingRequest
from berth.protocol.errors import ApiError, FieldError
from berth.protocol.fields import TolerantModel
from berth.protocol.reasoning import THINK, ReasoningFormat
from berth.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from berth.protocol.schema_tools import simplify_tools, unusable_schema_error
from berth.protocol.tokenization import DetokenizeRequest, TokenizeRequest
from berth.utils.validation import Json

_IGNORED_BY_BEAM_SEARCH = (
    *("stop", "stop_token_ids", "min_tokens", "logit_bias", "early_stopping"),
    *("presence_penalty", "frequency_penalty", "tools", "cache_salt", "structured_outputs"),
    *("suffix", "fill_in_middle"),  # A middle ends at one of several stop tokens.
)
_BEAM_SEARCH_PROBLEM = "vLLM, which runs this model, would ignore this field in a beam search"
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "seed")
# These have no effect, or are written in another form.
_OMITTED_FIELDS = (
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention", "service_tier"),
    *("metadata", "store", "modalities", "reasoning_effort", "enable_thinking"),
    *("structured_outputs", "cache_salt", "continue_final_message", "add_generation_prompt"),
)
_PORTABLE_EFFORTS = ("low", "medium", "high")  # Some releases or models refuse any other.
_VALID_SALT = re.compile(r"[\w:.=+-]{1,128}")
_TEXT_ONLY = re.compile(rb"is not a multimodal model|At most 0 image")
_PROGRESS_METRICS = re.compile(
    rb"(?m)^vllm:(?:(?:generation|prompt)_tokens_total|(?:kv|gpu)_cache_usage_perc)\b.*"
)


@dataclass(frozen=True)
class VllmTranslator(RequestTranslator):
    """vLLM takes most fields as they are. Its beam search takes few, and cannot stream.

    Attributes:
        version: The release that serves the model.
        has_tool_parser: vLLM itself finds the model's tool calls.
        has_reasoning_parser: vLLM itself returns the model's reasoning apart from its answer.
        restores_tags: That reasoning goes back into the content, unless a request separates it.
        reasoning_format: How the model marks its reasoning, if it is known to think.
        tag_support: Whether a constraint can be made to wait for the end of a thought.
        vocab_size: The number of the model's tokens, or 0 if it is unknown.
    """

    progress_route = "/metrics"
    passed_fields = frozenset(
        {*fields.COMPLETION_FIELDS, *fields.CHAT_FIELDS, *fields.EMBEDDING_FIELDS}
    )
    version: Version = versions.LATEST
    has_tool_parser: bool = True
    has_reasoning_parser: bool = False
    restores_tags: bool = False
    reasoning_format: ReasoningFormat | None = None
    tag_support: TagSupport = field(default_factory=TagSupport, compare=False)
    vocab_size: int = 0
    _tokenizer: RemoteTokenizer = field(default_factory=RemoteTokenizer, compare=False)

    def validate(self, request: GenerationRequest) -> None:
        if _beam_width(request) == 1:
            return
        if request.has_only_api_key_salt:
            problem = "vLLM's beam search cannot keep the prefix caches of several API keys apart."
            raise FieldError(str(request.beam_width_field), problem)
        reject_fields(request, _IGNORED_BY_BEAM_SEARCH, _BEAM_SEARCH_PROBLEM)
        if request.repetition_penalty != 1:
            reject_fields(request, ["repetition_penalty"], _BEAM_SEARCH_PROBLEM)
        if request.num_top_logprobs is not None or request.prompt_logprobs is not None:
            name = "logprobs" if request.prompt_logprobs is None else "prompt_logprobs"
            raise FieldError(name, "vLLM, which runs this model, has no logprobs for beams.")
        if request.response_format.get("type", "text") != "text":
            reject_fields(request, ["response_format"], _BEAM_SEARCH_PROBLEM)

    def fit_schema(self, schema: Json, is_strict: bool) -> tuple[Json, list[str]]:
        schema, lost = super().fit_schema(schema, is_strict)
        return schema, sorted({*lost, *schemas.fit_to_libraries(schema)})

    def adapt_chat(self, request: ChatRequest) -> tuple[ChatRequest, ResponseRewriter | None]:
        """Also fit the schema that forces a call."""
        if request.requires_tool_call and not self.has_tool_parser:
            # Only a single call can be forced without vLLM's parser.
            request = request.model_copy(update={"parallel_tool_calls": False})
        chat, parser = super().adapt_chat(request)
        if chat.response_format != request.response_format:
            options = chat.response_format["json_schema"]
            options = options | {"schema": self.fit_schema(options["schema"], False)[0]}
            fitted = chat.response_format | {"json_schema": options}
            chat = chat.model_copy(update={"response_format": fitted})
        return chat, parser

    def build_engine_request(self, request: GenerationRequest, passed: Json) -> TranslatedRequest:
        passed, ignored = self._select_passed_fields(request, passed)
        body = self._build_body(request, passed)
        self.tag_support.observe(body)
        translated = _build_decoding_request(request, body).ignoring(ignored)
        if isinstance(request, ChatRequest):
            return self._replies.add_parsing(request, translated)
        if isinstance(request, CompletionRequest) and request.fills_in_middle:
            self._require_token_strings(request.get_client_name("suffix"))
            prepare = partial(self._write_fim_prompts, request, replace(translated, rewrite=None))
            return replace(translated, prepare=prepare)
        return translated

    def build_embedding_request(self, request: EmbeddingRequest, passed: Json) -> TranslatedRequest:
        supported = fields.list_supported(fields.EMBEDDING_FIELDS, self.version)
        body = {name: value for name, value in passed.items() if name in supported}
        ignored = _name_fields(request, passed.keys() - supported)
        if given := [body.pop(name) for name in ("use_activation", "normalize") if name in body]:
            is_renamed = self.version >= versions.USE_ACTIVATION
            body["use_activation" if is_renamed else "normalize"] = given[0]
        body |= request.model_dump(exclude_unset=True, exclude_none=True)
        limit = request.truncate_prompt_tokens or 0
        if self.context and (limit < 0 or limit > self.context):
            is_automatic = self.version >= versions.TRUNCATION_TO_CONTEXT
            body["truncate_prompt_tokens"] = -1 if is_automatic else self.context
        return TranslatedRequest(body).ignoring(ignored)

    def build_tokenize_request(self, request: TokenizeRequest) -> TranslatedRequest:
        if request.chat:
            chat = self._build_body(request.chat, {})
            body = {key: chat[key] for key in overflow.CHAT_PROMPT_FIELDS if key in chat}
        elif request.parse_special:
            body = request.model_dump(include={"prompt", "add_special_tokens"})
        else:
            problem = "vLLM, which runs this model, always reads special tokens. Leave it out."
            raise FieldError("parse_special", problem)
        body["model"] = request.model
        if request.return_token_strs or request.with_pieces:
            self._require_token_strings(
                "with_pieces" if request.with_pieces else "return_token_strs"
            )
            body["return_token_strs"] = True

        async def add_pieces(post: PostJson) -> TranslatedRequest:
            is_byte_level = await self._tokenizer.is_byte_level(request.model, post)

            def rewrite(response: Json) -> Json:
                pieces = decode_pieces(response["token_strs"], is_byte_level)
                if not request.return_token_strs:
                    del response["token_strs"]
                return response | {"pieces": pieces}

            return TranslatedRequest(body, rewrite)

        return TranslatedRequest(body, prepare=add_pieces if request.with_pieces else None)

    def build_detokenize_request(self, request: DetokenizeRequest) -> TranslatedRequest:
        for token in request.tokens if self.vocab_size else ():
            if not 0 <= token < self.vocab_size:  # vLLM would skip it.
                problem = f"has {token}, but this model's ids are from 0 to {self.vocab_size - 1}."
                raise FieldError("tokens", problem)
        return TranslatedRequest(request.model_dump())

    async def repair_request(self, body: Json, error: bytes, post: PostJson) -> Json | None:
        """Simplify the tools only once vLLM fails on them, since the model reads them too."""
        if body.get("tools") and (schemas.SCHEMA_ERROR.search(error) or b"Grammar error" in error):
            tools = simplify_tools(body["tools"])
            return body | {"tools": tools} if tools != body["tools"] else None
        return await overflow.fit_to_context(body, error, post)

    def client_error(self, content: bytes) -> ApiError | None:
        if _TEXT_ONLY.search(content):
            problem = "has an image, but this model supports only text."
            return FieldError("messages", problem, code="image_not_supported")
        if schemas.SCHEMA_ERROR.search(content):
            return unusable_schema_error("vLLM")
        return overflow.read_context_error(content)

    def progress(self, report: bytes) -> object:
        return _PROGRESS_METRICS.findall(report)

    def _select_passed_fields(
        self, request: GenerationRequest, passed: Json
    ) -> tuple[Json, list[str]]:
        """Return the passed fields that vLLM will honor, and name any field that it will not."""
        is_chat = isinstance(request, ChatRequest)
        later = fields.LATER_CHAT_FIELDS if is_chat else fields.LATER_COMPLETION_FIELDS
        ignored = {n for n in later if self.version < later[n] and getattr(request, n)}
        if request.has_only_api_key_salt:
            ignored.discard("cache_salt")
        if not passed:
            return {}, _name_fields(request, ignored)
        own = fields.CHAT_FIELDS if is_chat else fields.COMPLETION_FIELDS
        supported = fields.list_supported(own, self.version)
        problem = "The release of vLLM that runs this model lacks this field. Update vLLM."
        if _beam_width(request) > 1:
            supported.intersection_update(fields.BEAM_SEARCH_FIELDS)
            problem = f"{_BEAM_SEARCH_PROBLEM}. Leave it out."
        if not self.has_reasoning_parser:
            supported.difference_update(fields.THINKING_BUDGET_FIELDS)
        # An empty list restricts nothing, but vLLM refuses one.
        passed = {k: v for k, v in passed.items() if v or k not in fields.BINDING_FIELDS}
        for name in fields.BINDING_FIELDS:
            if name in passed and name not in supported:
                raise FieldError(request.get_client_name(name), problem)
        selected = {name: value for name, value in passed.items() if name in supported}
        return selected, _name_fields(request, ignored | (passed.keys() - supported))

    def _build_body(self, request: GenerationRequest, passed: Json) -> Json:
        """Write every field but those that choose between sampling and a beam search."""
        body = passed | build_openai_body(request)
        for name in _OMITTED_FIELDS:
            body.pop(name, None)
        if "thinking_budget_tokens" in body:
            body.setdefault("thinking_token_budget", body.pop("thinking_budget_tokens"))
        if salt := request.cache_salt:
            is_valid = _VALID_SALT.fullmatch(salt)
            body["cache_salt"] = salt if is_valid else hashlib.sha256(salt.encode()).hexdigest()
        self._write_constraint(request, body)
        if isinstance(request, ChatRequest):
            _write_chat_fields(request, body)
        # vLLM refuses a limit beyond the context. Some releases truncate a prompt to make room.
        if 0 < self.context <= body.get("max_tokens", 0) and "truncate_prompt_tokens" not in body:
            body["max_tokens"] = None if isinstance(request, ChatRequest) else self.context - 1
        return body

    def _write_constraint(self, request: GenerationRequest, body: Json) -> None:
        given = request.structured_outputs
        constraint = given.model_dump(exclude_none=True) if given else {}
        if constraint.get("regex") == "":  # vLLM takes an empty pattern for no constraint.
            constraint = {"choice": [""]}
        for name in fields.STRUCTURAL_TAG_FIELDS:
            if name in body:
                constraint["structural_tag"] = body.pop(name)
        if self.version < versions.STRUCTURED_OUTPUTS:
            for kind, value in constraint.items():
                body[kind if kind == "structural_tag" else f"guided_{kind}"] = value
        elif constraint:
            body["structured_outputs"] = constraint

    @cached_property
    def _replies(self) -> ReplyReader:
        template = self.template
        call_format = template.tool_call_format if template else None
        return ReplyReader(
            tokenizer=self._tokenizer,
            call_format=None if self.has_tool_parser else call_format,
            reasoning_format=self.reasoning_format or THINK,
            can_think=bool(self.reasoning_format) or not template or template.supports_thinking,
            has_switch=bool(template and template.thinking.switch),
            has_reasoning_parser=self.has_reasoning_parser,
            restores_tags=self.restores_tags,
            always_splits=self.splits_reasoning,
            tag_support=self.tag_support,
        )

    async def _write_fim_prompts(
        self, request: CompletionRequest, translated: TranslatedRequest, post: PostJson
    ) -> TranslatedRequest:
        fim, end_ids = await self._tokenizer.find_fim_format(request.model, post)
        files = [(file.filename, file.text) for file in request.input_extra]
        prompts = [fim.build_prompt(prefix, request.suffix, files) for prefix in request.prompt]
        update = {"prompt": prompts, "stop_token_ids": [*request.stop_token_ids, *end_ids]}
        return replace(translated, body=translated.body | update)

    def _require_token_strings(self, param: str) -> None:
        if self.version < versions.TOKEN_STRINGS:
            raise FieldError(param, "needs vLLM 0.9.1 or later. Update vLLM.")


def _beam_width(request: GenerationRequest) -> int:
    """Return the width of the search. A request for no tokens has nothing to search."""
    return 1 if request.token_limit == 0 else request.requested_beam_width or 1


def _name_fields(request: TolerantModel, names: Iterable[str]) -> list[str]:
    return sorted(map(request.get_client_name, names))


def _write_chat_fields(request: ChatRequest, body: Json) -> None:
    if request.continue_final_message:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    elif request.add_generation_prompt is False:
        body["add_generation_prompt"] = False
    # vLLM writes gpt-oss's prompt without a template, and so reads only this field.
    if (effort := request.chat_template_kwargs.get("reasoning_effort")) in _PORTABLE_EFFORTS:
        body["reasoning_effort"] = effort
        body["chat_template_kwargs"].setdefault("enable_thinking", True)  # /tokenize would not.
    for message in body["messages"]:
        # Each release, and each of its routes, passes only one of these names to the template.
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        if isinstance(reasoning, str):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    for tool in body.get("tools", ()):  # vLLM would give the template `parameters: None`.
        tool["function"].setdefault("parameters", {"type": "object", "properties": {}})


def _build_decoding_request(request: GenerationRequest, body: Json) -> TranslatedRequest:
    """Add the fields of sampling or of a beam search, and emulate what vLLM cannot stream."""
    rewrite = None
    if (beam_width := _beam_width(request)) > 1:
        body = {key: value for key, value in body.items() if key not in _SAMPLING_FIELDS}
        body |= {"use_beam_search": True, "n": beam_width, "temperature": 0}
        if request.length_penalty is not None:
            body["length_penalty"] = request.length_penalty
        rewrite = partial(rewrites.keep_best_beams, beam_width, request.n)
    else:
        if request.seed is not None:
            body["seed"] = request.seed % 2**63
        if request.top_k is not None:
            body["top_k"] = request.top_k or -1
        if request.top_p == 0:  # vLLM accepts only values above 0.
            body["top_p"] = 1e-9
    if request.token_limit == 0:
        is_echo = isinstance(request, CompletionRequest) and request.echo
        body["max_tokens"] = 0 if is_echo else 1
        rewrite = partial(remove_output, keeps_text=is_echo)
    if not rewrite and request.prompt_logprobs is None:
        return TranslatedRequest(body)
    body = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    return TranslatedRequest(body, rewrite, emulate_stream=request.stream)
