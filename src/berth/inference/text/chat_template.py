"""A checkpoint's chat template, run in Jinja's sandbox with the helpers that templates expect."""

import json
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from berth.api.calls.formats import THINK, format_of, reads_system
from berth.api.errors import excerpt, invalid
from berth.checkpoints.source import SPECIAL_TOKENS_FILE
from berth.checkpoints.templates import TOKENIZER_CONFIG_FILE, read_templates
from berth.files import read_json


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment.from_string(source)


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        settings = read_json(folder / TOKENIZER_CONFIG_FILE, optional=True)
        self.special_tokens: dict[str, str] = {}  # such as bos_token
        older = read_json(folder / SPECIAL_TOKENS_FILE, optional=True)
        for name, value in [*older.items(), *settings.items()]:
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(text, str):
                self.special_tokens[name] = text

        sources = read_templates(folder)
        self._knows_developer = "developer" in sources.usual
        self.call_format = format_of(sources.for_tools)
        self.has_system = reads_system(sources.usual)
        self.mentions_thinking = THINK in sources.usual

        self._templates: list[jinja2.Template] = []  # the usual one, and then that for tools
        self._lack = "this model has no chat template"
        try:
            if sources.usual:
                self._templates = list(
                    map(_compile, dict.fromkeys([sources.usual, sources.for_tools]))
                )
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            self._lack = f"the chat template in {sources.file} does not compile ({error})"
            print(f"Chat is off: {self._lack}.", file=sys.stderr)

    def render(
        self,
        messages: list[dict[str, Any]],
        variables: Mapping[str, Any] = {},
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> str:
        if not self._templates:
            raise invalid("messages", f"{self._lack}. Use /v1/completions.")
        if not self._knows_developer:  # OpenAI's newer name for the system role
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            given = {"add_generation_prompt": True, "tools": tools or None, "documents": None}
            return self._templates[-1 if tools else 0].render(
                {**given, **self.special_tokens, **variables, "messages": messages}
            )
        except Exception as error:  # a template is a program, and can fail like one
            problem = excerpt(str(error))
            raise invalid(
                "messages", f"the model's chat template refused them: {problem}"
            ) from error
