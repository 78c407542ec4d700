"""Chooses the grammar that constrains a chat reply, and the parser that reads it."""

import re
from dataclasses import replace
from functools import partial

from berth.inference.sampling.grammar_state import GrammarState
from berth.inference.sampling.params import SamplingParams
from berth.inference.text.grammar import GrammarCompiler, OutputConstraint
from berth.inference.text.prefill import ContinuationParser, Prefill
from berth.inference.text.prompts import ChatPrompt
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.errors import FieldError
from berth.protocol.tool_calls.base import ParserFactory
from berth.protocol.tool_calls.formats import SPECIAL_TOKENS

_JSON_START = re.compile(r"[{\[]")


class ReplyProcessor:
    """Prepares the replies of one model, in the formats of its chat template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        template: ChatTemplateInfo,
        eos_ids: set[int],
        *,
        always_splits_reasoning: bool,
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._always_splits, self.eos_ids = always_splits_reasoning, eos_ids
        self.marker_ids = {
            i for tag, i in tokenizer.special_token_ids.items() if tag in SPECIAL_TOKENS
        }
        self.grammars = GrammarCompiler(tokenizer, vocab_size, eos_ids, self.marker_ids)

    def prepare(
        self, chat: ChatPrompt, prompt: str, params: SamplingParams
    ) -> tuple[GrammarState | None, ParserFactory | None]:
        """Return a reply's grammar (None for free text) and parsers (None if it is all content)."""
        info, always_splits = self._template, self._always_splits
        tools, schema, is_new = chat.allowed_tools, params.json_schema, not chat.continued_text
        prefill = Prefill.find(prompt, chat.continued_text)
        # From a model that does not think, a tag that looks like reasoning is part of the answer.
        can_think = always_splits or info.supports_thinking or prefill.in_reasoning
        split_reasoning = always_splits or (chat.split_reasoning and can_think)
        is_formatted = schema is not None or params.text_constraint is not None
        # Formatted content cannot hold reasoning, unless the reasoning is split from it.
        may_reason = split_reasoning or not is_formatted
        is_thinking_off = (chat.template_kwargs or {}).get("enable_thinking") is False
        constraint = OutputConstraint(
            schema,
            params.text_constraint,
            tools=tools,
            tool_call_format=info.output_format,
            requires_tool_call=chat.requires_tool_call,
            allows_parallel_calls=chat.allows_parallel_calls,
            allows_reasoning=is_new and may_reason and can_think and not is_thinking_off,
            starts_in_reasoning=prefill.in_reasoning and (may_reason or not is_new),
            allows_leading_space=is_new and self._tokenizer.adds_leading_space,
        )
        grammar, written = None, prefill.text
        if constraint.text:  # As on other engines, it applies to the new text alone.
            grammar = self.grammars.compile(replace(constraint, allows_leading_space=False))
        elif tools or is_formatted:
            grammar, written = self._compile_after_prefill(constraint, written)
        if not (tools or split_reasoning):
            return grammar, None
        make_parser = constraint.tool_call_format.parser_factory(
            [tool["function"]["name"] for tool in tools],
            split_reasoning=split_reasoning,
            starts_in_reasoning=constraint.starts_in_reasoning,
            allow_bare=constraint.allows_bare_calls,
        )
        if written:
            make_parser = partial(ContinuationParser, make_parser, written)
        return grammar, make_parser

    def _compile_after_prefill(
        self, constraint: OutputConstraint, prefill: str
    ) -> tuple[GrammarState | None, str]:
        """Return the grammar's state after a prefill, and the part of the prefill that it matched.

        Any other part is an introduction, such as a sentence or the opening of a code block.
        """
        if grammar := self.grammars.compile(constraint, prefill.lstrip()):
            return grammar, prefill
        if constraint.schema is not None and (start := _JSON_START.search(prefill)):
            if grammar := self.grammars.compile(constraint, begun := prefill[start.start() :]):
                return grammar, begun
            if begun == prefill.lstrip():
                problem = "its last message begins JSON that response_format does not allow."
                raise FieldError("messages", f"{problem} Change the message or the schema.")
        return self.grammars.compile(constraint), ""
