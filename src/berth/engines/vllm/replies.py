"""Does whatever parsing vLLM leaves undone, so that a chat's reply reads as on any other engine."""

from dataclasses import dataclass, replace

from berth.engines.base import TranslatedRequest
from berth.engines.base.rewrites import ReplyParser
from berth.engines.base.translate import PostJson
from berth.engines.vllm import rewrites, thought_grammar
from berth.engines.vllm.tokenizer import RemoteTokenizer, find_prompt_end
from berth.protocol.output_parser import OutputSyntax
from berth.protocol.reasoning import ReasoningFormat
from berth.protocol.requests import ChatRequest
from berth.protocol.tool_calls.base import ToolCallFormat


@dataclass(frozen=True, kw_only=True)
class ReplyReader:
    """Reads the replies of one model. A reply that needs nothing passes through unparsed.

    Attributes:
        call_format: The format of the model's calls, if vLLM has no parser for them.
        can_think: The model thinks, or its chat template is unknown.
        has_switch: A template variable turns its thinking on and off.
        restores_tags: See `ParserChoice`.
        always_splits: `<think>` text is separated even if a request does not ask for that.
    """

    tokenizer: RemoteTokenizer
    call_format: ToolCallFormat | None
    reasoning_format: ReasoningFormat
    can_think: bool
    has_switch: bool
    has_reasoning_parser: bool
    restores_tags: bool
    always_splits: bool
    tag_support: thought_grammar.TagSupport

    def add_parsing(self, request: ChatRequest, translated: TranslatedRequest) -> TranslatedRequest:
        may_reason = self.can_think or self.has_reasoning_parser or self.always_splits
        if not (may_reason or self.call_format or request.continue_final_message):
            return translated
        reasoning, calls = self.reasoning_format, OutputSyntax()
        if self.call_format and request.callable_tools:
            # With this choice, vLLM still describes the tools in the prompt.
            translated = replace(translated, body=translated.body | {"tool_choice": "none"})
            calls = OutputSyntax(
                tool_call_format=self.call_format,
                tools=request.callable_tools,
                allows_bare_calls=self.call_format.allows_bare_calls,
            )
        prefill = str(request.messages[-1].content) if request.continue_final_message else ""
        is_thinking = prefill.rfind(reasoning.start.strip()) > prefill.rfind(reasoning.end)
        can_think = self.can_think or is_thinking
        is_asked = self.always_splits or bool(request.split_reasoning and can_think)
        is_new = not request.continue_final_message and request.add_generation_prompt is not False
        is_constrained = (
            bool(request.structured_outputs) or request.response_format["type"] != "text"
        )

        if self.has_reasoning_parser:
            is_split = is_asked or (self.restores_tags and is_constrained)
            if prefill.strip() and not is_thinking:
                translated = translated.with_rewrite(rewrites.restore_continuation)
            elif is_new and (self.restores_tags or (self.always_splits and self.has_switch)):
                return self._follow_prompt(translated, calls, is_split)
            elif is_split:
                translated = translated.with_rewrite(rewrites.rename_reasoning)
            elif self.restores_tags:
                translated = translated.with_rewrite(rewrites.ReasoningJoiner("", reasoning.end))
            elif not reasoning.stays_in_content:
                translated = translated.with_rewrite(rewrites.copy_reasoning)
            return _with_parser(translated, calls)

        syntax = replace(calls, reasoning_format=reasoning, split_reasoning=is_asked)
        if is_constrained:
            # With tools, the model may also call one, and only vLLM can write that grammar.
            if self.can_think and is_new and not request.callable_tools:
                return self._let_think(translated, syntax)
            return _with_parser(translated, calls)
        if not (syntax.splits_reasoning and self.can_think and is_new):
            return _with_parser(translated, replace(syntax, starts_in_reasoning=is_thinking))

        async def prepare(post: PostJson) -> TranslatedRequest:
            prompt_end = await self.tokenizer.find_usual_prompt_end(translated.body, post)
            is_open = reasoning.is_open(prompt_end)
            return _with_parser(translated, replace(syntax, starts_in_reasoning=is_open))

        return replace(translated, rewrite=None, prepare=prepare)

    def _follow_prompt(
        self, translated: TranslatedRequest, calls: OutputSyntax, is_split: bool
    ) -> TranslatedRequest:
        """Use vLLM's reasoning parser in a way that depends on how the prompt ends."""
        reasoning = self.reasoning_format

        async def prepare(post: PostJson) -> TranslatedRequest:
            body = translated.body
            prompt_end = await self.tokenizer.find_usual_prompt_end(body, post)
            if prompt_end.rstrip().endswith(reasoning.end):
                # The parser expects a thought unless it is told otherwise, whatever the template's
                # default is, and would take the whole answer for one.
                variables = {"enable_thinking": False} | body.get("chat_template_kwargs", {})
                body = body | {"chat_template_kwargs": variables}
            start = "" if reasoning.is_open(prompt_end) else reasoning.start
            join = rewrites.ReasoningJoiner(start, reasoning.end)
            rewrite = rewrites.rename_reasoning if is_split else join
            return _with_parser(replace(translated, body=body).with_rewrite(rewrite), calls)

        return replace(translated, rewrite=None, prepare=prepare)

    def _let_think(self, translated: TranslatedRequest, syntax: OutputSyntax) -> TranslatedRequest:
        """Put a thought before a constrained answer, where the prompt or the client expects one."""
        reasoning = self.reasoning_format
        answer = thought_grammar.read_answer_format(translated.body)
        if not (answer and self.tag_support.is_usable):
            return translated

        async def prepare(post: PostJson) -> TranslatedRequest:
            # This asks about the real prompt, because a message too may turn thinking off.
            prompt_end = await find_prompt_end(translated.body, post)
            is_open = reasoning.is_open(prompt_end)
            is_closed = prompt_end.rstrip().endswith(reasoning.end)
            if not is_open and (is_closed or not syntax.splits_reasoning):
                return translated
            body = thought_grammar.allow_thought(translated.body, answer, reasoning, is_open)
            split = replace(syntax, split_reasoning=True, starts_in_reasoning=is_open)
            return _with_parser(replace(translated, body=body), split)

        return replace(translated, rewrite=None, prepare=prepare)


def _with_parser(translated: TranslatedRequest, syntax: OutputSyntax) -> TranslatedRequest:
    if not (syntax.tools or syntax.splits_reasoning):
        return translated
    reasoning = syntax.reasoning_format
    if syntax.tools or (reasoning and not reasoning.stays_in_content):  # These have special tokens.
        translated = replace(translated, body=translated.body | {"skip_special_tokens": False})
    return translated.with_rewrite(rewrites.rename_reasoning).with_rewrite(ReplyParser(syntax))
