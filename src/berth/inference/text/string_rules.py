"""Writes the keywords of a string's schema as a terminal, for a string that is not in JSON."""

from llguidance import regex_to_lark

from berth.inference.text.lark import ANY_TEXT
from berth.protocol.markup import any_of, escape
from berth.protocol.schema_algebra import list_patterns
from berth.protocol.schema_patterns import UnsupportedError, write_pattern
from berth.utils.validation import Json

_DATE = (
    "[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)|[0-9]{2}(?:0[48]|[2468][048]|[13579][26])-02-29"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_URI_CHAR = rf"(?:[A-Za-z0-9._~!$&'()*+,;=:@\x2f?-]|%{_HEX}{{2}})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"(?:{_DATE})T{_TIME}",
    "duration": f"P(?:[0-9]+W|{_DAYS}(?:{_HOURS})?|{_HOURS})",
    "email": rf"[A-Za-z0-9_%+'-]+(?:\.[A-Za-z0-9_%+'-]+)*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": any_of(
        [f"{_GROUP}(?::{_GROUP}){{7}}", f"(?:{_GROUP}:){{7}}:"]
        + [
            f"(?:{_GROUP}:){{{n}}}:" * bool(n)
            + "::" * (not n)
            + f"(?:{_GROUP}(?::{_GROUP}){{0,{6 - n}}})?"
            for n in range(7)
        ]
    ),
    "uuid": "-".join(f"{_HEX}{{{size}}}" for size in (8, 4, 4, 4, 12)),
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_CHAR}*(?:#{_URI_CHAR}*)?",
}


def write_string_constraint(case: Json, excluded: str) -> str | None:
    """Return the body of a terminal for a case's strings, or None if the case allows any string.

    None of the strings contains a match of the expression `excluded`.
    """
    patterns = []
    if "enum" in case:
        patterns.append(any_of(map(escape, case["enum"])))
    if case.get("minLength") or "maxLength" in case:
        patterns.append(f"(?s:.{{{case.get('minLength', 0)},{case.get('maxLength', '')}}})")
    if isinstance(name := case.get("format"), str) and name in _FORMATS:
        patterns.append(_FORMATS[name])
    patterns += map(_write_pattern, list_patterns(case))
    if not patterns:
        return None
    return " & ".join(f"/{each}/" for each in patterns) + f" & ~/{ANY_TEXT}{excluded}{ANY_TEXT}/"


def _write_pattern(pattern: str) -> str:
    try:
        return write_pattern(pattern, is_raw=True)
    except UnsupportedError:  # llguidance also knows flags and Unicode properties.
        # A schema's pattern may match anywhere in the string, and a terminal's matches all of it.
        before = "" if pattern.startswith("^") else ANY_TEXT
        after = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else ANY_TEXT
        return f"{before}(?:{regex_to_lark(pattern, 'dw')}){after}"
