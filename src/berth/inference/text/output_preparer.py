"""Chooses the grammar that constrains a chat reply, and the parser that reads it."""

import re
from dataclasses import replace
from functools import partial

from berth.inference.sampling.grammar_state import GrammarState
from berth.inference.sampling.params import SamplingParams
from berth.inference.text.grammar import GrammarCompiler
from berth.inference.text.prefill import ContinuationParser, Prefill
from berth.inference.text.prompts import ChatPrompt
from berth.inference.text.reply_rules import OutputConstraint
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.errors import FieldError
from berth.protocol.output_parser import OutputSyntax, ParserFactory
from berth.protocol.reasoning import THINK

_JSON_START = re.compile(r"[{\[]")


class OutputPreparer:
    """Chooses, before generation, a chat's grammar and parser in the formats of its template.

    Attributes:
        eos_ids: The tokens that end a reply.
        marker_ids: The special tokens that are part of the formats. A parser needs their text.
    """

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
        self._always_splits = always_splits_reasoning
        # A model may write `<think>` even if its template does not.
        self._reasoning = template.reasoning_format or THINK
        end_ids = map(tokenizer.token_to_id, template.output_format.end_tokens)
        self.eos_ids = eos_ids | {i for i in end_ids if i is not None and i < vocab_size}
        markup = "\0".join((*template.output_format.markup, *self._reasoning.markup))
        self.marker_ids = {i for text, i in tokenizer.special_token_ids.items() if text in markup}
        self.marker_ids -= self.eos_ids
        self.grammars = GrammarCompiler(tokenizer, vocab_size, self.eos_ids, self.marker_ids)

    def prepare(
        self, chat: ChatPrompt, prompt: str, params: SamplingParams
    ) -> tuple[GrammarState | None, ParserFactory | None]:
        """Return a reply's grammar (None for free text) and parsers (None if it is all content)."""
        reasoning, tools, is_new = self._reasoning, chat.allowed_tools, not chat.continued_text
        prefill = Prefill.find(prompt, chat.continued_text, reasoning)
        is_formatted = params.json_schema is not None or params.text_constraint is not None
        # From a model that does not think, a tag that looks like reasoning is part of the answer.
        can_think = self._always_splits or self._template.supports_thinking or prefill.in_reasoning
        # A client that asks for JSON, or for exactly one call, expects no other text beside it.
        is_exact = is_formatted or (chat.requires_tool_call and not chat.allows_parallel_calls)
        splits = (
            self._always_splits
            or not reasoning.stays_in_content
            or (chat.split_reasoning and can_think)
            or (is_exact and prefill.in_reasoning)
        )
        # With its thinking off, a model may still write control tokens around an empty thought.
        is_off = (chat.template_kwargs or {}).get("enable_thinking") is False
        may_start = not reasoning.stays_in_content or (can_think and not is_off)
        may_start = may_start and is_new and (splits or not is_formatted)
        has_markup = may_start or prefill.in_reasoning or bool(reasoning.content_starts)
        constraint = OutputConstraint(
            params.json_schema,
            params.text_constraint,
            tools=tools,
            tool_call_format=self._template.output_format,
            requires_tool_call=chat.requires_tool_call,
            allows_parallel_calls=chat.allows_parallel_calls,
            reasoning_format=reasoning if has_markup else None,
            starts_in_reasoning=prefill.in_reasoning,
            allows_leading_space=is_new and self._tokenizer.adds_leading_space,
        )
        grammar, written = None, prefill.text
        if constraint.text:  # As on other engines, it applies to the new text alone.
            without_space = replace(constraint, allows_leading_space=False)
            grammar = self.grammars.compile(without_space, prefill.header)
        elif tools or is_formatted:
            grammar, written = self._compile_after_prefill(constraint, prefill)
        if not (tools or splits):
            return grammar, None
        make_parser: ParserFactory = OutputSyntax(
            tool_call_format=constraint.tool_call_format,
            tools=tools,
            allows_bare_calls=constraint.allows_bare_calls,
            reasoning_format=reasoning,
            split_reasoning=splits,
            starts_in_reasoning=prefill.in_reasoning,
        ).make_parser
        if written:
            make_parser = partial(ContinuationParser, make_parser, written)
        return grammar, make_parser

    def _compile_after_prefill(
        self, constraint: OutputConstraint, prefill: Prefill
    ) -> tuple[GrammarState | None, str]:
        """Return the grammar's state after a prefill, and the part of the prefill that it matched.

        Any other part is an introduction, such as a sentence or the opening of a code block.
        """
        header, text = prefill.header, prefill.text
        if grammar := self.grammars.compile(constraint, header + text.lstrip()):
            return grammar, text
        if constraint.schema is not None and (start := _JSON_START.search(text)):
            begun = text[start.start() :]
            if grammar := self.grammars.compile(constraint, header + begun):
                return grammar, begun
            if begun == text.lstrip():
                problem = "its last message begins JSON that response_format does not allow."
                raise FieldError("messages", f"{problem} Change the message or the schema.")
        grammar = self.grammars.compile(constraint, header)
        return grammar or self.grammars.compile(constraint), ""
