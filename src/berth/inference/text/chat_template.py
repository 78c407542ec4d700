"""Renders a chat template in a child process, where its time and memory are limited."""

import contextlib
import json
import logging
import queue
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence

from berth.checkpoints.templates import ChatTemplates
from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.errors import FieldError, shorten
from berth.utils.validation import Json

logger = logging.getLogger(__name__)

_MAX_WAIT_SECONDS = 0.1  # Waiting longer for a busy worker is slower than starting another.


class _TemplateError(Exception):
    """A template did not compile, raised an error, or exceeded a limit."""


class _TemplateWorker:
    """One `template_worker` process, for one thread at a time. It ends when this is collected."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", "berth.inference.text.template_worker"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, _kill, self.process)

    def render(self, source: str, variables: Json | None) -> str:
        """Render a template, or only compile it if `variables` is None."""
        process = self.process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps([source, variables]).encode() + b"\n")
            process.stdin.flush()
        if not (line := process.stdout.readline()).endswith(b"\n"):
            timed_out = process.wait() == -signal.SIGPROF
            raise _TemplateError("it takes too long" if timed_out else "it crashes")
        if "error" in (reply := json.loads(line)):
            raise _TemplateError(reply["error"])
        return str(reply["prompt"])


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


class ChatTemplate:
    """A model's chat template. Any thread may use it.

    A missing or broken template disables chat only, and completions still work.
    """

    def __init__(self, templates: ChatTemplates, special_tokens: Mapping[str, str]) -> None:
        self.info = ChatTemplateInfo.from_source(templates.default, templates.tool_use)
        self._templates, self._special_tokens = templates, special_tokens
        # This holds the shared worker while no thread is using it, or None until one is needed.
        self._idle_worker: queue.SimpleQueue[_TemplateWorker | None] = queue.SimpleQueue()
        self._idle_worker.put(None)
        self._unusable_reason = None if templates.default else "this model has no chat template"
        try:
            if templates.default:
                self._run(templates.default, None)
                self._run(templates.tool_use, None)
        except _TemplateError as error:
            file = templates.source_file
            self._unusable_reason = f"the chat template in {file} does not compile ({error})"
            logger.warning("Chat is disabled, because %s.", self._unusable_reason)

    def render(
        self, messages: Sequence[Json], variables: Json | None = None, tools: Sequence[Json] = ()
    ) -> str:
        """Return the prompt for the assistant's next turn. Raises `ApiError` if there is none."""
        if self._unusable_reason:
            raise FieldError("messages", f"{self._unusable_reason}. Use /v1/completions instead.")
        messages, tools = self.info.prepare(messages, tools)
        defaults = {"add_generation_prompt": True, "tools": tools or None, "documents": None}
        context = {**defaults, **self._special_tokens, **(variables or {}), "messages": messages}
        source = self._templates.tool_use if tools else self._templates.default
        try:
            return self._run(source, context)
        except _TemplateError as error:
            problem = f"the model's chat template failed on these messages: {shorten(str(error))}"
            raise FieldError("messages", problem) from error

    def _run(self, source: str, variables: Json | None) -> str:
        """Use the shared worker, or a temporary one if the shared worker stays busy."""
        try:
            worker, is_shared = self._idle_worker.get(timeout=_MAX_WAIT_SECONDS), True
        except queue.Empty:
            worker, is_shared = None, False
        try:
            if worker is None or worker.process.poll() is not None:
                worker = _TemplateWorker()
            return worker.render(source, variables)
        finally:
            if is_shared:
                self._idle_worker.put(worker)
