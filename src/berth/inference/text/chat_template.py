"""A checkpoint's chat template. It runs in a process of its own, where it cannot run away."""

import contextlib
import json
import queue
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from berth.checkpoints.checkpoint import SPECIAL_TOKENS_FILE
from berth.checkpoints.templates import TOKENIZER_CONFIG_FILE, read_templates
from berth.protocol.errors import FieldError, shorten
from berth.protocol.tool_calls.formats import THINK_START, detect_format, reads_system
from berth.utils.files import read_json

_TURN_SECONDS = 0.1  # about what it takes to start another process


class _Failed(Exception):
    pass


class _Renderer:
    """For one thread at a time. Its process ends with it."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", "berth.inference.text.renderer"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, _end, self._process)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, source: str, variables: Mapping[str, Any] | None) -> str:
        """With no variables, it only compiles."""
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps([source, variables]).encode() + b"\n")
            process.stdin.flush()
        if not (line := process.stdout.readline()).endswith(b"\n"):
            ran_out = process.wait() == -signal.SIGPROF
            raise _Failed("it takes too long" if ran_out else "it crashes")
        if "error" in (answer := json.loads(line)):
            raise _Failed(answer["error"])
        return str(answer["prompt"])


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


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
        self._knows_developer = "developer" in sources.default
        self.call_format = detect_format(sources.tool_use)
        self.has_system = reads_system(sources.default)
        self.mentions_thinking = THINK_START in sources.default

        self._idle: queue.SimpleQueue[_Renderer | None] = queue.SimpleQueue()
        self._idle.put(None)  # until one is needed
        self._sources: list[str] = []  # the usual one, and then that for tools
        self._lack = "this model has no chat template"
        try:
            if sources.default:
                for source in (sources.default, sources.tool_use):
                    self._run(source, None)
                self._sources = [sources.default, sources.tool_use]
        except _Failed as error:
            self._lack = f"the chat template in {sources.source_file} does not compile ({error})"
            print(f"Chat is off: {self._lack}.", file=sys.stderr)

    def render(
        self,
        messages: list[dict[str, Any]],
        variables: Mapping[str, Any] = {},
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> str:
        if not self._sources:
            raise FieldError("messages", f"{self._lack}. Use /v1/completions.")
        if not self._knows_developer:  # OpenAI's newer name for the system role
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        given = {"add_generation_prompt": True, "tools": tools or None, "documents": None}
        everything = {**given, **self.special_tokens, **variables, "messages": messages}
        try:
            return self._run(self._sources[bool(tools)], everything)
        except _Failed as error:
            problem = f"the model's chat template refused them: {shorten(str(error))}"
            raise FieldError("messages", problem) from error

    def _run(self, source: str, variables: Mapping[str, Any] | None) -> str:
        """Requests take turns with one process, but wait only a moment for it."""
        try:
            renderer = self._idle.get(timeout=_TURN_SECONDS)
            is_kept = True
        except queue.Empty:
            renderer, is_kept = None, False
        try:
            if not (renderer and renderer.is_alive):
                renderer = _Renderer()
            return renderer.run(source, variables)
        finally:
            if is_kept:
                self._idle.put(renderer)
