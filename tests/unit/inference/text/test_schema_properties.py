"""No generated schema is refused, and whatever its grammar lets a model finish is valid."""

import contextlib
import json

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from berth.engines.builtin.adapter import BuiltinTranslator
from berth.engines.llamacpp.schemas import fit_schema, relax_tools
from berth.inference.text.reply_rules import OutputConstraint
from berth.protocol.errors import ApiError
from berth.protocol.output_parser import OutputSyntax
from berth.protocol.tool_calls.formats import TOOL_CALL_FORMATS
from tests.support.replies import get_grammars, parse_pieces
from tests.support.schema_strategies import SCHEMAS, SPOILED_SCHEMAS, validate
from tests.support.tools import tool

SEEDS = st.integers(0, 2**32)
FEWER = settings(max_examples=settings().max_examples // 5)
# Of the keywords that pydantic and zod write, only these are beyond a grammar.
UNENFORCED = ("uniqueItems", "pattern")
FORMATS = {each.name: each for each in TOOL_CALL_FORMATS}
SYNTAXES = {
    "json": ["hermes", "mistral", "llama3_json"],
    "tagged": ["qwen3_xml", "glm", "deepseek_v32", "minimax_m2"],
    "literal": ["gemma4", "lfm2"],
}


def write_outputs(constraint, seed):
    for offset in range(2):
        text = get_grammars().walk(constraint, seed + offset, max_tokens=600)
        event("an output is cut off" if text is None else "an output is finished")
        if text is not None:
            yield text


def write_arguments(schema, format_name, seed):
    tools, call_format = [tool("send", schema)], FORMATS[format_name]
    options = {"tools": tools, "tool_call_format": call_format}
    constraint = OutputConstraint(**options, requires_tool_call=True, allows_parallel_calls=False)
    syntax = OutputSyntax(**options, allows_bare_calls=constraint.allows_bare_calls)
    for text in write_outputs(constraint, seed):
        _, _, ((name, arguments),), finish_reason = parse_pieces(syntax, [text])
        assert (name, finish_reason) == ("send", "tool_calls")
        yield json.loads(arguments)


@FEWER
@given(SCHEMAS, SEEDS)
def test_every_finished_answer_is_valid_but_for_the_reported_keywords(schema, seed):
    fitted, lost = BuiltinTranslator().fit_schema(schema, is_strict=False)
    assert set(lost) <= set(UNENFORCED)
    for text in write_outputs(OutputConstraint(fitted), seed):
        validate(json.loads(text), schema, lost)


@pytest.mark.parametrize("syntax", SYNTAXES)
@FEWER
@given(SCHEMAS, SEEDS, st.data())
def test_a_tool_is_never_refused_and_every_finished_call_is_valid(syntax, schema, seed, data):
    for arguments in write_arguments(schema, data.draw(st.sampled_from(SYNTAXES[syntax])), seed):
        validate(arguments, schema, UNENFORCED)


@FEWER
@given(SPOILED_SCHEMAS, st.sampled_from(["hermes", "qwen3_xml", "gemma4", "lfm2"]), SEEDS)
def test_a_mistake_never_refuses_a_tool_and_is_at_worst_a_400_in_a_format(schema, name, seed):
    assert all(isinstance(each, dict) for each in write_arguments(schema, name, seed))
    assert relax_tools([tool("send", schema)]) and fit_schema(schema)
    with contextlib.suppress(ApiError):
        get_grammars().compile(OutputConstraint(schema))
