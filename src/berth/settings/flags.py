"""An engine's own command-line flags."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from berth.errors import InputError

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)  # `-1` is a value


@dataclass(frozen=True)
class Flag:
    name: str
    values: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """Both engines read `_` as `-`. What follows a dot is a JSON key, and stays as it is."""
        name, dot, rest = self.name.partition(".")
        return name.replace("_", "-") + dot + rest


@dataclass(frozen=True)
class Flags:
    items: tuple[Flag, ...] = ()

    @classmethod
    def parse(cls, given: str | Sequence[str], origin: str = "--engine-args") -> "Flags":
        try:
            words = shlex.split(given) if isinstance(given, str) else [str(w) for w in given]
        except ValueError as error:
            raise InputError(f"{origin} cannot be split into words: {error}.") from error
        items: list[Flag] = []
        for word in words:
            if _FLAG.fullmatch(word):
                name, equals, value = word.partition("=")  # llama-server refuses that form
                items.append(Flag(name, (value,) if equals else ()))
            elif items:
                items[-1] = Flag(items[-1].name, (*items[-1].values, word))
            else:
                raise InputError(f"{origin} begins with {word!r}, which is not a flag.")
        return cls(tuple(items))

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
            raise InputError(f"The engine flag {flag.name} takes one value.")
        return flag.values[0] if flag else None

    def choice(self, *spellings: str, among: Sequence[str]) -> str | None:
        text = self.text(*spellings)
        if text is not None and text.lower() not in among:
            raise self._bad(spellings, f"one of {', '.join(among)}")
        return text and text.lower()

    def number(self, *spellings: str, least: float = 0, most: float = 2**50) -> float | None:
        """With vLLM's suffixes: `1k` is 1,000 and `1K` is 1,024."""
        text = self.text(*spellings)
        if text is None:
            return None
        match = re.fullmatch(r"(-?[0-9]{0,16}\.?[0-9]{1,16})([kmgKMG]?)", text)
        if match:
            power = " kmg".index(match[2].lower() or " ")
            value: float = float(match[1]) * (1024 if match[2].isupper() else 1000) ** power
            if least <= value <= most:
                return value
        raise self._bad(spellings, f"a number from {least:,} to {most:,}")

    def count(self, *spellings: str, least: int = 1, most: int = 2**31) -> int | None:
        value = self.number(*spellings, least=least, most=most)
        if value is not None and not value.is_integer():
            raise self._bad(spellings, "a whole number")
        return None if value is None else int(value)

    def _bad(self, spellings: Sequence[str], wanted: str) -> InputError:
        flag = self.find(*spellings)
        assert flag
        return InputError(f"The engine flag {flag.name} is {flag.values[0]!r}; give {wanted}.")
