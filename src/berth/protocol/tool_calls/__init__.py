"""Tool calls and reasoning, as models write them in their output text."""

from berth.protocol.tool_calls.base import (
    THINK_END,
    THINK_START,
    ParserFactory,
    ToolCallFormat,
    ToolCallParser,
)
from berth.protocol.tool_calls.formats import FALLBACK_FORMAT, SPECIAL_TOKENS, detect_format

__all__ = [
    "FALLBACK_FORMAT",
    "SPECIAL_TOKENS",
    "THINK_END",
    "THINK_START",
    "ParserFactory",
    "ToolCallFormat",
    "ToolCallParser",
    "detect_format",
]
