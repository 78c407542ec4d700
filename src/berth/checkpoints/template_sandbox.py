"""Runs chat templates in a child process, where their time and memory are limited."""

import contextlib
import json
import queue
import signal
import subprocess
import sys
import weakref

from berth.utils.validation import Json

_MAX_WAIT_SECONDS = 0.1  # Waiting longer for a busy worker is slower than starting another.
_MAX_PROBE_SECONDS = 0.25  # Real templates render a probe in about a millisecond of CPU time.


class TemplateError(Exception):
    """A template did not compile, raised an error, or exceeded a limit."""


class _WorkerExitError(TemplateError):
    """A template ended the worker's process."""


class _TemplateWorker:
    """One `template_worker` process, for one thread at a time. It ends when this is collected."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", "berth.checkpoints.template_worker"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, _kill, self.process)

    def render(self, source: str, variables: Json | None, max_seconds: float | None) -> str:
        process = self.process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps([source, variables, max_seconds]).encode() + b"\n")
            process.stdin.flush()
        if not (line := process.stdout.readline()).endswith(b"\n"):
            timed_out = process.wait() == -signal.SIGPROF
            raise _WorkerExitError("it takes too long" if timed_out else "it crashes")
        if "error" in (reply := json.loads(line)):
            raise TemplateError(reply["error"])
        return str(reply["prompt"])


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


class TemplateSandbox:
    """Renders templates for any thread. Its process starts on first use, and every call blocks."""

    def __init__(self) -> None:
        # This holds the shared worker while no thread is using it, or None until one is needed.
        self._idle_worker: queue.SimpleQueue[_TemplateWorker | None] = queue.SimpleQueue()
        self._idle_worker.put(None)

    def compile(self, source: str) -> None:
        """Raise TemplateError unless the template compiles."""
        self._run(source, None)

    def render(self, source: str, variables: Json) -> str:
        """Return the prompt, or raise TemplateError."""
        return self._run(source, variables)

    def probe(self, source: str, variables: Json) -> str | None:
        """Render a short conversation, or return None if the template refuses it.

        Raises TemplateError if the template takes too long or crashes.
        """
        try:
            return self._run(source, variables, _MAX_PROBE_SECONDS)
        except _WorkerExitError:
            raise
        except TemplateError:
            return None

    def _run(self, source: str, variables: Json | None, max_seconds: float | None = None) -> str:
        """Use the shared worker, or a temporary one if the shared worker stays busy."""
        try:
            worker, is_shared = self._idle_worker.get(timeout=_MAX_WAIT_SECONDS), True
        except queue.Empty:
            worker, is_shared = None, False
        try:
            if worker is None or worker.process.poll() is not None:
                worker = _TemplateWorker()
            return worker.render(source, variables, max_seconds)
        finally:
            if is_shared:
                self._idle_worker.put(worker)
