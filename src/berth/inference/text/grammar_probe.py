"""Compiles the grammar on standard input, to find out whether the engine can safely do so.

llguidance follows references by recursion, so a long chain of them overflows the stack and kills
the process. Exit status 0 means only that compiling ends within the limits, perhaps with an error.
"""

import contextlib
import os
import resource
import signal
import sys
import threading

from llguidance import LLMatcher

_MAX_CPU_SECONDS = 3
_MAX_MEMORY_BYTES = 2**29
_MAX_STACK_BYTES = 2**21  # This is a quarter of what the engine's threads usually have.


def _compile() -> None:
    LLMatcher.validate_grammar(sys.stdin.buffer.read().decode())
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_SECONDS)
    for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MAX_MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # Not every system has these limits.
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_MAX_STACK_BYTES)
    (thread := threading.Thread(target=_compile)).start()
    thread.join()
    sys.exit(1)
