"""The entry point. It imports the command late, so that an early Ctrl-C is quiet too."""

import os
import sys

_KEY_VARIABLES = {"--api-key": "BERTH_API_KEY", "--admin-key": "BERTH_ADMIN_KEY"}


def main() -> None:
    try:
        _hide_keys()
        from berth import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


def _hide_keys() -> None:
    """Every user can read a command line, so the process starts over with keys in variables."""
    given = sys.argv[1:]
    launcher = sys.orig_argv[1 : len(sys.orig_argv) - len(given)]
    if sys.orig_argv[1 + len(launcher) :] != given:  # a program has called this
        return
    kept: list[str] = []
    keys: dict[str, list[str]] = {}
    words = iter(given)
    for word in words:
        option, equals, key = word.partition("=")
        if word == "--":
            kept += [word, *words]
        elif option not in _KEY_VARIABLES or (kept and kept[-1].endswith("-args")):
            kept.append(word)
        elif (key := key if equals else next(words, "")).strip():
            keys.setdefault(_KEY_VARIABLES[option], []).append(key)
        else:
            return  # the parser says what is wrong
    if keys:
        variables = {name: "\n".join(each) for name, each in keys.items()}
        os.execve(sys.executable, [sys.executable, *launcher, *kept], os.environ | variables)


if __name__ == "__main__":
    main()
