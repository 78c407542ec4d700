"""llguidance's limits, which only a real vocabulary reaches."""

import pytest
from llguidance import LLParserLimits
from tokenizers import Tokenizer as Backend

from berth.inference.sampling.grammar_state import GrammarError
from berth.inference.text import grammar
from berth.inference.text.reply_rules import OutputConstraint
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.structured_output import MAX_TOOLS
from berth.protocol.tool_calls.formats import DEEPSEEK_V32, HERMES
from tests.support.tools import closed, tool


@pytest.fixture
def follows(smollm):
    """Return a function that says whether every mask allows the next token of a text."""
    backend = Backend.from_file(str(smollm / "tokenizer.json"))
    tokenizer, eos_ids = Tokenizer(backend), {backend.token_to_id("<|im_end|>")}
    compiler = grammar.GrammarCompiler(tokenizer, backend.get_vocab_size(), eos_ids, set())

    def follows(constraint, text):
        state = compiler.compile(constraint)
        for token_id in tokenizer.encode(text, add_special_tokens=False):
            if not state.compute_bitmask()[token_id // 8] >> token_id % 8 & 1:
                return False
            state = state.advance(token_id)
        return True

    return follows


@pytest.mark.parametrize("call_format", [HERMES, DEEPSEEK_V32], ids=lambda each: each.name)
def test_any_of_the_most_tools_that_a_request_may_have_can_be_called(follows, call_format):
    parameters = closed(path={"type": "string"})
    tools = [tool(f"mcp__files__read_{n}", parameters) for n in range(MAX_TOOLS)]
    constraint = OutputConstraint(tools=tools, tool_call_format=call_format)
    for name, exists in (("mcp__files__read_300", True), ("mcp__files__read_900", False)):
        assert follows(constraint, call_format.write_calls([(name, {"path": "a"})])) == exists


def test_a_request_that_exceeds_the_lexers_limit_does_not_fail_later_ones(follows, monkeypatch):
    monkeypatch.setattr(grammar, "_LIMITS", LLParserLimits(max_lexer_states=600))
    constraint = OutputConstraint({"type": "string", "maxLength": 5000})
    with pytest.raises(GrammarError):
        follows(constraint, '"' + "word " * 900)
    assert follows(constraint, '"word"')
