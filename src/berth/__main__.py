"""The entry point of the `berth` command.

It imports the command line late, so that Ctrl-C during the imports also exits quietly.
"""

import gc
import os
import sys

_KEY_VARIABLES = {"--api-key": "BERTH_API_KEY", "--admin-key": "BERTH_ADMIN_KEY"}


def main() -> None:
    try:
        _move_keys_to_environment()
        from berth import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # Scanning every object at exit would take a quarter of a short command's time.


def _move_keys_to_environment() -> None:
    """Restart the process with its keys in variables, since any user can read a command line."""
    arguments = sys.argv[1:]
    interpreter_arguments = sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]
    if sys.orig_argv[1 + len(interpreter_arguments) :] != arguments:
        return  # Another program has set sys.argv and called `main`, so it must not be restarted.
    remaining: list[str] = []
    keys: dict[str, list[str]] = {}
    words = iter(arguments)
    for word in words:
        flag, equals, key = word.partition("=")
        if word == "--":
            remaining += [word, *words]
        elif flag not in _KEY_VARIABLES or (remaining and remaining[-1].endswith("-args")):
            remaining.append(word)  # After --engine-args, the word is the engine's own flag.
        elif (key := key if equals else next(words, "")).strip():
            keys.setdefault(_KEY_VARIABLES[flag], []).append(key)
        else:
            return  # The key is missing or empty, which the parser will report.
    if keys:
        variables = {name: "\n".join(values) for name, values in keys.items()}
        command = [sys.executable, *interpreter_arguments, *remaining]
        os.execve(sys.executable, command, os.environ | variables)


if __name__ == "__main__":
    main()
