"""An engine's own command-line flags."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from berth.errors import InputError

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)  # `-1` is a value
_PASTED = re.compile(
    r"""\\\s+(?=-)|\xa0"""  # lines continued, as in a script
    r"""|(?<!\S)#\s[^\n]*"""  # comments
    r"""|(?P<dash>(?<!\S)[\u2013\u2014]-?(?=[a-z]))"""
    r"""|(?P<quoted>'[^']*'|"(?:\\.|[^"\\])*"|\\.)""",
    re.DOTALL,
)


@dataclass(frozen=True)
class Flag:
    name: str
    values: tuple[str, ...] = ()
    origin: str = field(default="", compare=False)  # where it was given; empty for Berth's own
    engine: str | None = None  # the only one that it is for
    from_file: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return shlex.join([self.name, *self.values])

    @property
    def title(self) -> str:
        """For the start of a sentence."""
        return f"The engine flag {self.name}" + (f" (from {self.origin})" if self.from_file else "")

    @property
    def key(self) -> str:
        """Both engines read `_` as `-`. What follows a dot is a JSON key, and stays as it is."""
        name, dot, rest = self.name.partition(".")
        return name.replace("_", "-") + dot + rest


@dataclass(frozen=True)
class Flags:
    items: tuple[Flag, ...] = ()

    @staticmethod
    def split(text: str, origin: str) -> list[str]:
        """As a shell would. A word processor may have curled the quotes and joined the dashes."""
        text = _PASTED.sub(lambda match: match["quoted"] or ("--" if match["dash"] else " "), text)
        if re.search("(?<!\\S)[\u2018\u201c]", text) and not re.search("['\"]", text):
            raise InputError(f"{origin} has curly quotes. Use straight ones.")
        try:
            return shlex.split(text)
        except ValueError as error:
            raise InputError(f"{origin} cannot be split into words: {error}.") from error

    @classmethod
    def parse(
        cls, given: str | Sequence[str], origin: str = "--engine-args", engine: str | None = None
    ) -> "Flags":
        items: list[Flag] = []
        for word in cls.split(given, origin) if isinstance(given, str) else map(str, given):
            if _FLAG.fullmatch(word):
                name, equals, value = word.partition("=")  # llama-server refuses that form
                items.append(Flag(name, (value,) if equals else (), origin, engine))
            elif items:
                items[-1] = replace(items[-1], values=(*items[-1].values, word))
            else:
                raise InputError(f"{origin} begins with {word!r}, which is not a flag.")
        return cls(tuple(items))

    def __add__(self, other: "Flags") -> "Flags":
        return Flags(self.items + other.items)

    def __bool__(self) -> bool:
        return bool(self.items)

    def words(self) -> list[str]:
        return [word for flag in self.items for word in (flag.name, *flag.values)]

    def find(self, *spellings: str) -> Flag | None:
        """The last one given wins."""
        return next((flag for flag in reversed(self.items) if flag.key in spellings), None)

    def without(self, *spellings: str) -> "Flags":
        return Flags(tuple(flag for flag in self.items if flag.key not in spellings))

    def plus(self, name: str, *values: object) -> "Flags":
        return Flags((*self.items, Flag(name, tuple(map(str, values)))))

    def text(self, *spellings: str) -> str | None:
        flag = self.find(*spellings)
        if flag and len(flag.values) != 1:
            raise InputError(f"{flag.title} takes one value.")
        return flag.values[0] if flag else None

    def choice(
        self, *spellings: str, choices: Sequence[str] = (), among: Sequence[str] = ()
    ) -> str | None:
        among = among or choices
        text = self.text(*spellings)
        if text is not None and text.lower() not in among:
            raise self._bad(spellings, f"one of {', '.join(among)}")
        return text and text.lower()

    def number(
        self,
        *spellings: str,
        minimum: float = 0,
        maximum: float = 2**50,
        least: float | None = None,
        most: float | None = None,
    ) -> float | None:
        """With vLLM's suffixes: `1k` is 1,000 and `1K` is 1,024."""
        text = self.text(*spellings)
        if text is None:
            return None
        least, most = minimum if least is None else least, most or maximum
        match = re.fullmatch(r"(-?[0-9]{0,16}\.?[0-9]{1,16})([kmgKMG]?)", text)
        if match:
            power = " kmg".index(match[2].lower() or " ")
            value: float = float(match[1]) * (1024 if match[2].isupper() else 1000) ** power
            if least <= value <= most:
                return value
        raise self._bad(spellings, f"a number from {least:,} to {most:,}")

    def count(
        self,
        *spellings: str,
        minimum: int = 1,
        maximum: int = 2**31,
        least: int | None = None,
        most: int | None = None,
    ) -> int | None:
        value = self.number(*spellings, minimum=minimum, maximum=maximum, least=least, most=most)
        if value is not None and not value.is_integer():
            raise self._bad(spellings, "a whole number")
        return None if value is None else int(value)

    def _bad(self, spellings: Sequence[str], wanted: str) -> InputError:
        flag = self.find(*spellings)
        assert flag
        return InputError(f"{flag.title} is {flag.values[0]!r}; give {wanted}.")
