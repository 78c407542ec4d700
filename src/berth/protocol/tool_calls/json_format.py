"""Tool-call formats in which the arguments are a JSON object between fixed pieces of text."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from berth.protocol.structured_output import build_arguments_schema
from berth.protocol.tool_calls.base import ParserFactory, ToolCallFormat
from berth.protocol.tool_calls.json_parser import CallSyntax, JsonToolCallParser
from berth.utils.validation import Json


@dataclass(frozen=True, kw_only=True)
class JsonToolCallFormat(ToolCallFormat):
    """A format whose calls have this form, where a call is `call_prefix ARGUMENTS call_suffix`:

    start_marker list_start call (separator call)* list_end
    """

    start_marker: str
    list_start: str = ""
    call_prefix: str  # NAME stands for the function's name
    call_suffix: str = ""
    separator: str
    list_end: str = ""

    def format_prefix(self, tool_name: str) -> str:
        return self.call_prefix.replace("NAME", tool_name)

    def parser_factory(
        self,
        tool_names: Sequence[str],
        *,
        split_reasoning: bool = False,
        starts_in_reasoning: bool = False,
        allow_bare: bool = False,
    ) -> ParserFactory:
        bare_calls = {self.format_prefix(name) + "{": name for name in tool_names}
        opening = self.start_marker + self.list_start
        calls = {opening + text: name for text, name in bare_calls.items()}
        separator = self.separator.replace(self.start_marker, "")
        punctuation = [*self.call_suffix.split(), self.list_end, separator]
        syntax = CallSyntax(calls, bare_calls, punctuation, allow_bare)
        return partial(JsonToolCallParser, syntax, split_reasoning, starts_in_reasoning)

    def grammar_rules(
        self,
        tools: Sequence[Json],
        json_rule: Callable[[Json, bool], str],
        *,
        after_text: bool,
        allow_bare: bool,
        allow_parallel: bool,
    ) -> dict[str, str]:
        rules, calls, bare_calls = {}, [], []
        for index, tool in enumerate(tools):
            function = tool["function"]
            prefix, strict = self.format_prefix(function["name"]), bool(function.get("strict"))
            rules[f"arguments{index}"] = json_rule(build_arguments_schema(tool), strict)
            rest = f"arguments{index} {_quote(self.call_suffix)}"
            calls.append(f"{_quote(prefix)} {rest}")
            if allow_bare:
                rule = _allow_any_spacing(prefix) if after_text else _quote(prefix.rstrip())
                rules[f"bare{index}[lazy]"] = rule
                bare_calls.append(f'bare{index} " "? {rest}')
        # A lazy rule ends at its first match, so it wins over free text that also matches.
        rules["opener[lazy]"] = f"{'/(?s:.*)/' if after_text else ''} {_quote(self.start_marker)}"
        rules["call"] = " | ".join(calls)
        list_start = f'" "? {_quote(self.list_start)}' if self.list_start else ""
        rules["first"] = " | ".join([f"opener {list_start} call", *bare_calls])
        more_calls = f"({_quote(self.separator)} call)*" if allow_parallel else ""
        rules["calls"] = f"first {more_calls} {_quote(self.list_end)}"
        return rules


def _quote(text: str) -> str:
    return json.dumps(text) if text else ""


def _allow_any_spacing(prefix: str) -> str:
    """The parser ignores spacing, so the grammar must too, or a call could pass as free text."""
    return "".join(rf" /\s*/ {_quote(part)}" for part in re.findall(r'"[^"]*"|\S', prefix))
