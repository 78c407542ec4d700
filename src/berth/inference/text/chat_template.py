"""Turns a conversation into a prompt, with the model's chat template."""

import contextlib
import logging
import secrets
from collections.abc import Mapping, Sequence

from berth.checkpoints.template_sandbox import TemplateError, TemplateSandbox
from berth.checkpoints.templates import ChatTemplates
from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.errors import FieldError, shorten
from berth.protocol.reasoning import THINK
from berth.protocol.schema_tools import simplify_tools
from berth.protocol.template_probe import probe_template
from berth.utils.validation import Json

logger = logging.getLogger(__name__)


class ChatTemplate:
    """A model's chat template. Any thread may use it.

    A missing or broken template disables chat only, and completions still work.
    """

    def __init__(self, templates: ChatTemplates, special_tokens: Mapping[str, str]) -> None:
        self.info = ChatTemplateInfo()
        self._templates, self._special_tokens = templates, special_tokens
        self._sandbox = TemplateSandbox()
        self._unusable_reason = None if templates.default else "this model has no chat template"
        try:
            if templates.default:
                self._sandbox.compile(templates.default)
                self._sandbox.compile(templates.tool_use)
        except TemplateError as error:
            file = templates.source_file
            self._unusable_reason = f"the chat template in {file} does not compile ({error})"
            logger.warning("Chat is disabled, because %s.", self._unusable_reason)
        if not self._unusable_reason:
            with contextlib.suppress(TemplateError):  # Each request will report the same problem.
                found = probe_template(templates.default, templates.tool_use, self._sandbox.probe)
                self.info = found or self.info

    def render(
        self,
        messages: Sequence[Json],
        variables: Json | None = None,
        tools: Sequence[Json] = (),
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """Return the prompt for a conversation. Raises `ApiError` if there is none.

        `continue_final_message` leaves the last message open, and overrides
        `add_generation_prompt`, which starts a new turn of the assistant.
        """
        if self._unusable_reason:
            raise FieldError("messages", f"{self._unusable_reason}. Use /v1/completions instead.")
        if continue_final_message:
            return self._render_unfinished(messages, variables or {}, tools)
        variables = {"add_generation_prompt": add_generation_prompt, **(variables or {})}
        return self._render(messages, variables, tools)

    def _render_unfinished(
        self, messages: Sequence[Json], variables: Json, tools: Sequence[Json]
    ) -> str:
        """Mark the end of the last message, and cut the prompt there, as transformers does."""
        *earlier, last = messages
        if last.get("tool_calls"):
            problem = "cannot continue a message that has tool calls. Send their results instead."
            raise FieldError("continue_final_message", problem)
        text, marker = last.get("content") or "", f"END{secrets.token_hex(8)}"
        reasoning = self.info.reasoning_format or THINK
        start = reasoning.start.strip()
        has_thought = text.lstrip().startswith(start)
        is_answer = last["role"] == "assistant" and bool(earlier)
        # A template puts an empty block before an unfinished thought, or a header before any.
        is_rewritten = has_thought and (reasoning.end not in text or reasoning.content_starts)
        if not (is_answer and is_rewritten):
            marked = [*earlier, last | {"content": f"{text}{marker} "}]
            rendered = self._render(marked, variables | {"add_generation_prompt": False}, tools)
            prompt, found, rest = rendered.rpartition(marker)
            if found and text.strip() in prompt:
                if rest.startswith(" "):
                    return prompt
                # The template trims messages. Line breaks before an empty one belong to its header.
                return prompt.rstrip() if text.strip() else prompt.rstrip(" ")
        if not is_answer:
            problem = "cannot continue the last message, because the chat template leaves it out."
            raise FieldError("continue_final_message", problem)
        # The template would change the text, so the text follows the start of a new turn.
        prompt = self._render(earlier, variables | {"add_generation_prompt": True}, tools)
        if has_thought and reasoning.is_open(prompt):
            prompt = prompt.rstrip().removesuffix(start)
        return prompt + text

    def _render(self, messages: Sequence[Json], variables: Json, tools: Sequence[Json]) -> str:
        messages, tools = self.info.prepare(messages, tools)
        defaults = self.info.write_tool_variables(tools) | {"documents": None}
        context = {**defaults, **self._special_tokens, **variables, "messages": messages}
        source = self._templates.tool_use if tools else self._templates.default
        try:
            return self._sandbox.render(source, context)
        except TemplateError as error:
            if tools and (simpler := simplify_tools(list(tools))) != tools:
                with contextlib.suppress(TemplateError):  # It may have failed on a tool's schema.
                    simpler_variables = self.info.write_tool_variables(simpler)
                    return self._sandbox.render(source, context | simpler_variables | variables)
            problem = f"the model's chat template failed on these messages: {shorten(str(error))}"
            raise FieldError("messages", problem) from error
