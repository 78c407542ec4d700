"""Collects the rules of a grammar in llguidance's dialect of Lark.

llguidance's lexer takes the longest match and never backtracks. So the rules that are written with
this module put optional white space inside a terminal, and never make it a terminal of its own.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from berth.protocol import markup

ANY_TEXT = "(?s:.*)"
# This is enough white space to indent with. With no bound, a weak model writes nothing else.
SPACE = r"(?: |\n{1,2}[ \t]{0,20})?"
EMPTY = '""'
# Forcing allows only one tokenization of fixed text, and so bans tokens that a grammar accepts.
OPTIONS = '\n%llguidance {"no_forcing": true}'
_MAX_TRACKED_MEMBERS = 64  # A rule's parameter has this many bits.


def markup_pattern(*spellings: str, **placeholders: str) -> str:
    """Return an expression for any spelling of some markup, with the white space before it."""
    return SPACE + markup.any_of(markup.to_pattern(s, SPACE, **placeholders) for s in spellings)


def markup_terminal(*spellings: str, **placeholders: str) -> str:
    """Return the terminal for `markup_pattern`, or nothing if the markup has no text."""
    has_text = any(map(str.strip, spellings))
    return f"/{markup_pattern(*spellings, **placeholders)}/" if has_text else ""


@dataclass(frozen=True)
class Member:
    """The rule for one key of an object together with its value."""

    rule: str
    is_required: bool


class Rules:
    """The rules of one grammar. Equal rules share a name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = count()

    def write(self, start: str) -> str:
        """Return the source of the grammar that starts with the given expression."""
        return "\n".join([f"start: {start}", *self._lines]) + OPTIONS

    def reserve(self) -> str:
        """Return a name for a rule that is used before `define` is called for it."""
        return f"r{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body.strip() or EMPTY}")

    def add(self, body: str) -> str:
        return self._add("r{}", body)

    def add_choice(self, alternatives: Iterable[str]) -> str:
        return self.add(" | ".join(each.strip() or EMPTY for each in alternatives))

    def add_terminal(self, body: str) -> str:
        """Add a terminal, which may combine expressions with `&` (and) and `~` (not)."""
        return self._add("T{}", body)

    def add_lazy(self, pattern: str) -> str:
        """Add a rule that ends at its first match, and so wins over text that matches as well."""
        return self._add("r{}[lazy]", f"/{pattern}/")

    def add_in_order(self, members: list[Member], other: str | None, separator: str) -> str:
        """Add a rule for the members in their order, and then for any number of `other`."""
        rest = self.add(f"({separator} {other})*") if other else ""
        first = self.add_choice([f"{other} {rest}", ""] if other else [""])
        for member in reversed(members):
            options = [f"{member.rule} {rest}"] + [first] * (not member.is_required)
            first = self.add_choice(options)
            rest = self.add(
                f"({separator} {member.rule}){'' if member.is_required else '?'} {rest}"
            )
        return first

    def add_in_any_order(self, members: list[Member], other: str | None, separator: str) -> str:
        """Add a rule for the members in any order, among any number of `other`.

        A bit of the rules' parameter records each member that has been written, so that none is
        repeated and no required one is left out. Optional members beyond the last bit may repeat.
        """
        required = [member.rule for member in members if member.is_required]
        if len(required) > _MAX_TRACKED_MEMBERS or not members:
            return self.add_in_order(members, other, separator)
        ranked = required + [member.rule for member in members if not member.is_required]
        tracked = ranked[:_MAX_TRACKED_MEMBERS]
        repeatable = ranked[len(tracked) :] + ([other] if other else [])
        one, rest = self.reserve(), self.reserve()
        options = [
            f"{rule} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, rule in enumerate(tracked)
        ]
        options += [f"{self.add_choice(repeatable)} {rest}::_"] if repeatable else []
        self.define(f"{one}::_", " | ".join(options))
        if_done = f"%if is_ones([0:{len(required)}])" if required else ""
        if_more = "" if repeatable else f"%if not(is_ones([0:{len(tracked)}]))"
        self.define(f"{rest}::_", f"{EMPTY} {if_done} | {separator} {one}::_ {if_more}")
        return self.add_choice([f"{one}::0x0"] + [""] * (not required))

    def _add(self, heading: str, body: str) -> str:
        if (heading, body) not in self._names:
            named = heading.format(next(self._numbers))
            self._names[heading, body] = named.partition("[")[0]
            self.define(named, body)
        return self._names[heading, body]
