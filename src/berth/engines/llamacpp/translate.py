"""Translates requests for llama-server, which silently ignores any field that it does not know."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from berth.engines.base import RequestTranslator, TranslatedRequest
from berth.engines.base.rewrites import remove_output
from berth.engines.base.translate import PostJson, build_openai_body, max_tokens_for, reject_fields
from berth.engines.llamacpp import options, prefill, responses, tokens
from berth.engines.llamacpp.constraints import build_grammar, check_grammar_tokens
from berth.engines.llamacpp.errors import may_be_schema_error, read_client_error
from berth.engines.llamacpp.schemas import fit_schema, relax_tools
from berth.engines.llamacpp.streams import ChatStreamReader
from berth.engines.llamacpp.tool_calls import AdaptedChat, ToolCallPolicy
from berth.protocol.embedding_request import EmbeddingRequest
from berth.protocol.errors import ApiError, FieldError
from berth.protocol.reasoning import THINK, ReasoningFormat
from berth.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from berth.protocol.spellings import TEXT_LOGIT_BIAS
from berth.protocol.structured_output import get_response_schema
from berth.protocol.tokenization import DetokenizeRequest, TokenizeRequest
from berth.utils.validation import Json

_UNSUPPORTED = "llama.cpp, which runs this model, does not support this field"
_RANDOM_SEED = 2**32 - 1  # llama-server reads this seed as a request for a random one.
# The fields that mean to llama-server just what they mean to Berth.
_SAME_FIELDS = frozenset(
    ("model", "prompt", "stream", "n", "max_tokens", "ignore_eos", "stop", "chat_template_kwargs")
) | {"temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"}


@dataclass(frozen=True)
class LlamaCppTranslator(RequestTranslator):
    """llama-server has its own names for some fields, more samplers, and no beam search.

    Attributes:
        max_embedding_tokens: The length of the longest input that the engine embeds.
    """

    progress_route = "/slots"
    routes = RequestTranslator.routes | {"/apply-template", "/completion", "/infill"}
    passed_fields = options.PASSED_FIELDS
    takes_mixed_prompts = True
    closes_after_stream = True
    prefill_default: prefill.PrefillDefault = prefill.PrefillDefault.BERTH_CONTINUES
    max_embedding_tokens: int = 2**30

    def keep_special_tokens(
        self, request: GenerationRequest, tokens: Sequence[str]
    ) -> GenerationRequest:
        fields = request.unknown_fields | {"preserved_tokens": list(tokens)}
        return request.model_copy(update={"unknown_fields": fields})

    def check_ranges(self, request: GenerationRequest) -> None:
        """llama-server takes any sampler setting that a request can hold."""

    def validate(self, request: GenerationRequest) -> None:
        if (request.requested_beam_width or 1) > 1:
            problem = "llama.cpp, which runs this model, has no beam search"
            reject_fields(request, [str(request.beam_width_field)], problem)
        reject_fields(request, ["stop_token_ids"], _UNSUPPORTED)
        if isinstance(request, ChatRequest):
            reject_fields(request, ["return_token_ids"], f"{_UNSUPPORTED} in a chat")
        if not request.has_only_api_key_salt:
            reject_fields(request, ["cache_salt"], _UNSUPPORTED)
        if request.num_prompt_logprobs is not None:
            problem = "llama.cpp, which runs this model, cannot give a prompt's log-probabilities"
            param = "echo" if request.prompt_logprobs is None else "prompt_logprobs"
            raise FieldError(param, f"{problem}. Serve the model with --engine builtin or vllm.")
        # `ignore_eos` can stand in for `min_tokens` only if the response must run to its limit.
        if request.min_tokens:
            runs_to_limit = request.ignore_eos or request.min_tokens == max_tokens_for(request)
            if request.stop or not runs_to_limit:
                condition = "unless it equals max_tokens and the request has no stop strings"
                raise FieldError("min_tokens", f"{_UNSUPPORTED}, {condition}.")
        if request.structured_outputs and request.unknown_fields.get("grammar_lazy"):
            raise FieldError("grammar_lazy", "is not supported. Put the free text in the grammar.")

    def fit_schema(self, schema: Json, is_strict: bool) -> tuple[Json, list[str]]:
        return fit_schema(schema)

    @property
    def _reasoning_tags(self) -> ReasoningFormat:
        return (self.template and self.template.reasoning_format) or THINK

    @property
    def _tool_policy(self) -> ToolCallPolicy:
        can_continue = self.prefill_default is not prefill.PrefillDefault.ENGINE_CONTINUES
        return ToolCallPolicy(self.template, can_continue)

    def adapt_chat(self, request: ChatRequest) -> AdaptedChat:
        return self._tool_policy.adapt(request, super().adapt_chat)

    def build_engine_request(self, request: GenerationRequest, passed: Json) -> TranslatedRequest:
        body, ignored = self._build_sampling_fields(request, passed)
        if not request.skip_special_tokens:  # Only llama-server's --special flag shows them.
            ignored.append("skip_special_tokens")
        if isinstance(request, CompletionRequest):
            translated = _build_completion(request, body)
        else:
            assert isinstance(request, ChatRequest)
            translated = self._build_chat(request, body)
        if (num_top_logprobs := request.num_top_logprobs) is not None:
            is_chat = isinstance(request, ChatRequest)
            translated = translated.with_rewrite(
                responses.LogprobsRewriter(num_top_logprobs, is_chat)
            )
        if request.stream and request.stream_options.continuous_usage_stats:
            if request.num_sequences == 1:
                body = translated.body | {"return_progress": True, "timings_per_token": True}
                translated = replace(translated, body=body).with_rewrite(
                    responses.add_running_usage
                )
            else:
                ignored.append("stream_options.continuous_usage_stats")
        if request.token_limit == 0:
            translated = translated.with_rewrite(remove_output)
        translated = translated.ignoring([request.get_client_name(name) for name in ignored])
        return _finish_with_engine(request, translated, self._reasoning_tags)

    def _build_sampling_fields(
        self, request: GenerationRequest, passed: Json
    ) -> tuple[Json, list[str]]:
        """Return the fields that every route takes, and the names of any that are ignored."""
        others = {name: value for name, value in passed.items() if name != TEXT_LOGIT_BIAS}
        body, ignored = options.select_options(others, options.GENERATION_OPTIONS, self.context)
        body |= {k: v for k, v in build_openai_body(request).items() if k in _SAME_FIELDS}
        if request.stream and request.stream_options.include_usage:
            body["stream_options"] = {"include_usage": True}
        if request.has_only_api_key_salt:
            # llama-server has no salt, so its prompt cache is turned off to keep API keys apart.
            ignored += filter(body.get, ("cache_prompt", "n_cache_reuse"))
            body["cache_prompt"] = False
        if request.min_tokens:
            body["ignore_eos"] = True
        if request.repetition_penalty is not None:
            body["repeat_penalty"] = request.repetition_penalty
        if request.seed is not None:
            body["seed"] = request.seed % _RANDOM_SEED
        elif "seed" in request.model_fields_set:  # This overrides a --seed flag.
            body["seed"] = _RANDOM_SEED
        if request.top_k is not None:
            body["top_k"] = min(max(request.top_k, 0), 2**31 - 1)
        if TEXT_LOGIT_BIAS in passed:
            body["logit_bias"] = options.read_text_biases(passed[TEXT_LOGIT_BIAS])
        elif request.logit_bias:
            body["logit_bias"] = [[int(token), bias] for token, bias in request.logit_bias.items()]
        if request.num_top_logprobs is not None:
            # Asked for no alternatives, llama-server would omit the chosen token's logprob too.
            body["n_probs"] = max(1, request.num_top_logprobs)
        return body, ignored

    def _build_prompt_fields(self, request: ChatRequest) -> Json:
        """Return every field that the chat's prompt depends on, in forms that all builds honor."""
        messages = [message.model_dump() for message in request.messages]
        fields = prefill.build_prefill_fields(request, messages, self.prefill_default)
        if request.chat_template_kwargs:
            fields["chat_template_kwargs"] = request.chat_template_kwargs
        schema = get_response_schema(request.response_format)
        if (
            schema is not None and not request.requires_tool_call
        ):  # The schema would rule out calls.
            fields["response_format"] = {
                "type": "json_object",
                "schema": schema or {"type": "object"},
            }
        if request.tools:  # llama-server requires two fields that are optional in OpenAI's API.
            defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
            fields["tools"] = [t | {"function": defaults | t["function"]} for t in request.tools]
            fields["tool_choice"] = (
                "required" if request.requires_tool_call else request.tool_choice
            )
            fields["parallel_tool_calls"] = request.allows_parallel_calls
        return fields

    def _build_chat(self, request: ChatRequest, body: Json) -> TranslatedRequest:
        body |= self._build_prompt_fields(request)
        if skips_reasoning := self._must_skip_reasoning(request, body):
            body = prefill.continue_reply(body, "", "")
        policy = self._tool_policy
        # Unless it separates reasoning, llama-server applies a schema to the reasoning too.
        must_split = "response_format" in body or policy.needs_separate_reasoning(request)
        if request.split_reasoning or must_split:
            body.setdefault("reasoning_format", "deepseek")
        if request.logprobs:
            body |= {"logprobs": True, "top_logprobs": body.pop("n_probs")}

        # llama-server does not say which stop string ended a chat, so Berth cuts the text itself
        # where that matters. Only the engine sees markers such as `</think>`.
        reports_stop = request.reports_stop_string or request.include_stop_str_in_output
        tags = (self._reasoning_tags.start.strip(), self._reasoning_tags.end)
        stops_at_tag = any(tag[1:] in stop for tag in tags for stop in request.stop)
        can_cut = request.n == 1 and not request.logprobs and not stops_at_tag
        cuts = bool(request.stop) and can_cut and reports_stop
        translated = TranslatedRequest(body)
        attempts_twice = policy.makes_second_attempt(request)
        if request.callable_tools and "response_format" in body and not attempts_twice:
            # llama-server's grammar for the format allows no call.
            translated = translated.ignoring([request.get_client_name("tools")])
        if request.include_stop_str_in_output and request.stop and not cuts:
            translated = translated.ignoring(["include_stop_str_in_output"])
        continues = request.continue_final_message or skips_reasoning
        if not (cuts or attempts_twice) and (request.stream or not continues):
            return translated
        reader = ChatStreamReader(
            stop=body.pop("stop") if cuts else (),
            includes_stop=request.include_stop_str_in_output,
            includes_usage=request.stream_options.include_usage or not request.stream,
            joins=not request.stream,
        )
        body |= {"stream": True, "stream_options": {"include_usage": reader.includes_usage}}
        if cuts or attempts_twice:
            body["timings_per_token"] = True
        if attempts_twice:
            second_attempt = policy.build_second_attempt(
                request, lambda chat: body | self._build_prompt_fields(chat)
            )
            reader = replace(reader, second_attempt=second_attempt)
            body.pop("response_format", None)
        return replace(translated, read_stream=reader)

    def _must_skip_reasoning(self, request: ChatRequest, body: Json) -> bool:
        """Whether a grammar would start inside a thought, or where a message needs its header.

        llama-server applies a client's grammar from the first token.
        """
        if not (request.structured_outputs and self.template and self._tool_policy.can_continue):
            return False
        is_new_turn = body.get("add_generation_prompt", True) and not request.callable_tools
        has_markup = self.template.opens_reasoning or self._reasoning_tags.separator
        return bool(is_new_turn and has_markup)

    def build_embedding_request(self, request: EmbeddingRequest, passed: Json) -> TranslatedRequest:
        reject_fields(request, ["dimensions"], _UNSUPPORTED)
        body, ignored = options.select_options(passed, options.EMBEDDING_OPTIONS, self.context)
        body |= request.model_dump(
            include={"model", "input", "encoding_format"}, exclude_unset=True
        )
        if not (limit := request.truncate_prompt_tokens):
            return TranslatedRequest(body).ignoring(ignored)
        max_tokens = (
            self.max_embedding_tokens if limit < 0 else min(limit, self.max_embedding_tokens)
        )
        return tokens.truncate_inputs(body, max_tokens).ignoring(ignored)

    def build_tokenize_request(self, request: TokenizeRequest) -> TranslatedRequest:
        ignored = ["return_token_strs"] if request.return_token_strs else []
        if not request.chat:
            return tokens.build_tokenize(request.prompt, request).ignoring(ignored)
        fields, tags = self._build_prompt_fields(request.chat), self._reasoning_tags

        async def prepare(post: PostJson) -> TranslatedRequest:
            is_thought = prefill.continues_thought(fields, tags)
            body = await prefill.move_thought(fields, tags, post) if is_thought else fields
            return tokens.build_tokenize((await post("/apply-template", body))["prompt"], request)

        return TranslatedRequest({}, prepare=prepare).ignoring(ignored)

    def build_detokenize_request(self, request: DetokenizeRequest) -> TranslatedRequest:
        return tokens.build_detokenize(request.tokens)

    async def repair_request(self, body: Json, error: bytes, post: PostJson) -> Json | None:
        """Relax the tools only once llama-server fails on them, since the model reads them too."""
        if not may_be_schema_error(error):
            return None
        tools = relax_tools(body.get("tools", []))
        return body | {"tools": tools} if tools != body.get("tools", []) else None

    def client_error(self, content: bytes) -> ApiError | None:
        return read_client_error(content)

    def ends_stream(self, events: bytes) -> bool:
        return b'"stop":true' in events

    def progress(self, report: bytes) -> object:
        """llama-server answers only between batches, so every report of a busy slot is progress."""
        return object() if b'"is_processing":true' in report.replace(b" ", b"") else None


def _build_completion(request: CompletionRequest, body: Json) -> TranslatedRequest:
    """Use llama-server's own routes for what its OpenAI route cannot take or does not report."""
    if (schema := get_response_schema(request.response_format)) is not None:
        body["json_schema"] = schema
    reports_stop = request.reports_stop_string or request.include_stop_str_in_output
    if not (request.fills_in_middle or request.return_token_ids or (request.stop and reports_stop)):
        return TranslatedRequest(body)
    body |= {"return_tokens": request.return_token_ids}
    body |= {"response_fields": responses.NATIVE_RESPONSE_FIELDS}
    rewrite = responses.NativeCompletionRewriter(request)
    if not request.fills_in_middle:
        return TranslatedRequest(body, rewrite, route="/completion")
    if len(request.prompt) != 1:
        raise FieldError(
            "prompt", "should be a single text, since llama.cpp fills in one at a time."
        )
    body |= {"input_prefix": body.pop("prompt")[0], "input_suffix": request.suffix}
    body["input_extra"] = [file.model_dump() for file in request.input_extra]
    return TranslatedRequest(body, rewrite, route="/infill")


def _finish_with_engine(
    request: GenerationRequest, translated: TranslatedRequest, tags: ReasoningFormat
) -> TranslatedRequest:
    """Add the grammar and the echo, and anything else for which the engine may have to be asked."""
    param = request.get_client_name("structured_outputs")
    grammar = (
        build_grammar(request.structured_outputs, param) if request.structured_outputs else None
    )
    body = translated.body | {"grammar": grammar.source} if grammar else translated.body
    echoed = request.prompt if isinstance(request, CompletionRequest) and request.echo else []
    is_thought = prefill.continues_thought(body, tags)

    def finish(body: Json, prompts: list[str]) -> TranslatedRequest:
        finished = replace(translated, body=body)
        return (
            finished.with_rewrite(responses.EchoRewriter(prompts, request.n))
            if prompts
            else finished
        )

    async def prepare(post: PostJson) -> TranslatedRequest:
        if grammar:
            await check_grammar_tokens(grammar, param, post)
        prompts = [p if isinstance(p, str) else await tokens.fetch_text(post, p) for p in echoed]
        return finish(await prefill.move_thought(body, tags, post) if is_thought else body, prompts)

    if is_thought or (grammar and grammar.tokens) or not all(isinstance(p, str) for p in echoed):
        return TranslatedRequest({}, prepare=prepare, ignored_fields=translated.ignored_fields)
    return finish(body, echoed)
