"""The two allowances for text that was pasted from a web page or a shell script.

Files of version 1 may rely on both, so they cannot be dropped. Neither has anything to do with
decoding bytes, which `berth.utils.files.read_text` alone does.
"""

import re

_LAYOUT_SPACES = re.compile("(?m)(?:^|(?<=:))[ \xa0]+")
_SCRIPT_SYNTAX = re.compile(
    r"""\\\s+(?=-)|\xa0"""  # a line continuation, or a no-break space
    r"""|(?<!\S)#\s[^\n]*"""  # a comment
    r"""|(?P<dash>(?<!\S)[\u2013\u2014]-?(?=[a-z]))"""  # `--` turned into a typographic dash
    r"""|(?P<quoted>'[^']*'|"(?:\\.|[^"\\])*"|\\.)""",  # quoted text, which must stay as it is
    re.DOTALL,
)


def normalize_yaml_layout(text: str) -> str:
    """Replace no-break spaces in indentation and after colons, where YAML needs plain ones."""
    return _LAYOUT_SPACES.sub(lambda match: " " * len(match[0]), text)


def normalize_command_line(text: str) -> str:
    """Remove comments and line continuations, and restore dashes, so that `shlex` can split it."""
    return _SCRIPT_SYNTAX.sub(
        lambda match: match["quoted"] or ("--" if match["dash"] else " "), text
    )
