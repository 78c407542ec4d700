"""The command-line flags of an external engine, as given by `--engine-args` or a recipe."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from berth.errors import InputError

# A letter must follow the dashes, so that a negative number is a value.
_FLAG_PATTERN = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)
# What a command line has when it is pasted from a script or a web page, and `shlex` cannot read.
_PASTED_SYNTAX = re.compile(
    r"""\\\s+(?=-)|\xa0"""  # a line continuation, or a no-break space
    r"""|(?<!\S)#\s[^\n]*"""  # a comment
    r"""|(?P<dash>(?<!\S)[\u2013\u2014]-?(?=[a-z]))"""  # `--` turned into a typographic dash
    r"""|(?P<quoted>'[^']*'|"(?:\\.|[^"\\])*"|\\.)""",  # quoted text, which must stay as it is
    re.DOTALL,
)


@dataclass(frozen=True)
class Flag:
    """One engine flag with its values."""

    name: str
    values: tuple[str, ...] = ()
    origin: str = field(default="", compare=False)
    """Where the flag was given. It is empty for a flag that Berth added."""
    engine: str | None = None
    """The only engine that the flag applies to, if a file said so."""
    from_file: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return shlex.join([self.name, *self.values])

    @property
    def title(self) -> str:
        """The flag as the subject of an error message."""
        return f"The engine flag {self.name}" + (f" (from {self.origin})" if self.from_file else "")

    @property
    def key(self) -> str:
        """The name with `-` for `_`, as engines read it. A JSON key after a dot is unchanged."""
        name, dot, json_key = self.name.partition(".")
        return name.replace("_", "-") + dot + json_key


@dataclass(frozen=True)
class Flags:
    """An ordered list of engine flags.

    Each lookup takes all the spellings of one flag, such as `-c` and `--ctx-size`, uses the last
    that was given, and returns None if there is none.
    """

    items: tuple[Flag, ...] = ()

    @staticmethod
    def split(text: str, origin: str) -> list[str]:
        """Split a command line into words, as a shell would."""
        text = _PASTED_SYNTAX.sub(lambda m: m["quoted"] or ("--" if m["dash"] else " "), text)
        if re.search("(?<!\\S)[\u2018\u201c]", text) and not re.search("['\"]", text):
            raise _invalid_flags(f"{origin}: The flags have curly quotes. Use straight quotes.")
        try:
            return shlex.split(text)
        except ValueError as error:
            raise _invalid_flags(f"{origin}: The flags have bad quoting: {error}.") from error

    @classmethod
    def parse(
        cls, words: str | Sequence[str], origin: str = "--engine-args", engine: str | None = None
    ) -> "Flags":
        """Group a command line, or its words, into flags with their values."""
        flags: list[Flag] = []
        for word in cls.split(words, origin) if isinstance(words, str) else words:
            if _FLAG_PATTERN.fullmatch(word):
                # `--name=value` becomes two words, because llama-server accepts only that form.
                name, equals, value = word.partition("=")
                flags.append(Flag(name, (value,) if equals else (), origin, engine))
            elif flags:
                flags[-1] = replace(flags[-1], values=(*flags[-1].values, word))
            else:
                raise _invalid_flags(f"{origin}: The first word, {word!r}, must be a flag.")
        return cls(tuple(flags))

    def __add__(self, other: "Flags") -> "Flags":
        return Flags(self.items + other.items)

    def __bool__(self) -> bool:
        return bool(self.items)

    def words(self) -> list[str]:
        """Return the flags as command-line arguments."""
        return [word for flag in self.items for word in (flag.name, *flag.values)]

    def find(self, *spellings: str) -> Flag | None:
        return next((flag for flag in reversed(self.items) if flag.key in spellings), None)

    def without(self, *spellings: str) -> "Flags":
        return Flags(tuple(flag for flag in self.items if flag.key not in spellings))

    def plus(self, name: str, *values: object) -> "Flags":
        """Return a copy with one more flag at the end."""
        return Flags((*self.items, Flag(name, tuple(map(str, values)))))

    def text(self, *spellings: str) -> str | None:
        """Return the value of a flag that must have exactly one."""
        flag = self.find(*spellings)
        if flag and len(flag.values) != 1:
            raise _invalid_flags(f"{flag.title} takes one value, but has {len(flag.values)}.")
        return flag.values[0] if flag else None

    def choice(self, *spellings: str, choices: Sequence[str]) -> str | None:
        """Return a flag's value in lower case. It must be one of `choices`."""
        text = self.text(*spellings)
        if text is not None and text.lower() not in choices:
            raise self._invalid_value(spellings, f"one of {', '.join(choices)}")
        return text and text.lower()

    def number(self, *spellings: str, minimum: float = 0, maximum: float = 2**50) -> float | None:
        """Return a flag's value as a number. As in vLLM, `1k` is 1,000 and `1K` is 1,024."""
        text = self.text(*spellings)
        if text is None:
            return None
        if match := re.fullmatch(r"(-?[0-9]{0,16}\.?[0-9]{1,16})([kmgKMG]?)", text):
            digits, suffix = match.groups()
            exponent = "kmg".index(suffix.lower()) + 1 if suffix else 0
            value: float = float(digits) * (1024 if suffix.isupper() else 1000) ** exponent
            if minimum <= value <= maximum:
                return value
        raise self._invalid_value(spellings, f"a number from {minimum:,} to {maximum:,}")

    def count(self, *spellings: str, minimum: int = 1, maximum: int = 2**31) -> int | None:
        """Return a flag's value as a whole number."""
        value = self.number(*spellings, minimum=minimum, maximum=maximum)
        if value is not None and not value.is_integer():
            raise self._invalid_value(spellings, "a whole number")
        return None if value is None else int(value)

    def _invalid_value(self, spellings: Sequence[str], expected: str) -> InputError:
        flag = self.find(*spellings)
        assert flag
        return _invalid_flags(f"{flag.title} is {flag.values[0]!r}. It must be {expected}.")


def _invalid_flags(message: str) -> InputError:
    return InputError(message, code="invalid_engine_flags")
