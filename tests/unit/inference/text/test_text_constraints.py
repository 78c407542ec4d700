"""Regular expressions, choices, and GBNF and Lark grammars allow exactly what they describe."""

import itertools
import re
from types import SimpleNamespace

import pytest

from berth.inference.core.engine import EngineCore
from berth.inference.sampling import grammar_state
from berth.protocol.errors import ApiError
from tests.support.engines import FakeExecutor, final_outputs, run_requests
from tests.support.replay import make_sentencepiece_backend

CHAT = [{"role": "user", "content": "Hello"}]
NESTED = '\nnested ::= "(" nested ")" | "!"'  # A grammar that uses this rule is not regular.


@pytest.fixture
def model(make_replayer):
    return make_replayer(words=["<think>", "</think>"])


@pytest.mark.parametrize(
    ("constraint", "allowed", "refused"),
    [
        ({"regex": r"^\d{2}/[a-c]+?\n$"}, ["12/ab\n"], ["12/ab", "1/a\n", "٣٣/a\n"]),
        ({"regex": ""}, [""], ["a"]),
        ({"choice": ["yes", "yes, but", 'a"\\\n\x7f/é🙂', ""]}, None, ["ye", "yes,", " yes"]),
        ({"grammar": 'start: WORD ("," WORD)*\nWORD: /[a-z]+/\n%ignore " "'}, ["a, b"], ["a,"]),
        ({"grammar": 'start: "a ::= b"'}, ["a ::= b"], ["a"]),
        (
            {"grammar": '# é\nroot ::=\n "\\x41\\u00e9#" # no\n | [^\\]\\-a-c/]'},
            ["Aé#", "🙂"],
            "]-b/",
        ),
        ({"grammar": "root ::= [a-] . [\\x00-\\U0010FFFF]{0}"}, ["-\n", "aé"], ["bb", "aaa"]),
        ({"grammar": 'root ::= "a" root | "b"?'}, ["a" * 3000, "aab"], ["ba"]),
        ({"grammar": 'root ::= root "+" root | [0-9]'}, ["1+2+3"], ["1+", "12"]),
        ({"grammar": "root ::= <s> !<end>* <end> [a]"}, ["<s>x<s><end>a"], ["<s></s><end>a", "a"]),
    ],
)
def test_a_constraint_allows_its_own_texts_and_no_others(model, constraint, allowed, refused):
    request = model.prepare(structured_outputs=constraint)
    assert all(model.allows(request, text) for text in allowed or constraint["choice"])
    assert not any(model.allows(request, text) for text in refused)


@pytest.mark.parametrize("ending", ["", " | nested"])
@pytest.mark.parametrize(
    ("rules", "regex"),
    [
        ('[ab]+ "ab"', "[ab]+ab"),
        ('("ab" | "a") "bb"?', "(ab|a)(bb)?"),
        ('("aab" | "a") "aa"', "(aab|a)aa"),
        ('"a"{1,2} "a"{2} ("b" | ){2,}', "a{3,4}b*"),
        ('list "b"\nlist ::= [ab] ("a" list)?', "[ab](a[ab])*b"),
        ('odd\nodd ::= "a" even\neven ::= | "a" odd | "b" even', "a(aa|b)*"),
    ],
)
def test_gbnf_keeps_its_meaning_where_a_greedy_lexer_would_change_it(model, rules, regex, ending):
    request = model.prepare(grammar=f"root ::= body{ending}\nbody ::= {rules}{NESTED}")
    for length in range(6):
        for text in map("".join, itertools.product("ab", repeat=length)):
            assert model.allows(request, text) == bool(re.fullmatch(regex, text)), text


@pytest.mark.parametrize(
    ("constraint", "problem"),
    [
        ({"regex": "a("}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no text satisfies"),
        ({"grammar": 'a ::= "a"'}, "'root' is not defined"),
        ({"grammar": 'root ::= "a"\nb ::= ("b"'}, "parenthesis, near line 2"),
        ({"grammar": 'root ::= "a'}, "not closed"),
        ({"grammar": 'root ::= "\\q"'}, "escape"),
        ({"grammar": 'root ::= "a"{3,2}'}, "wrong order"),
        ({"grammar": 'root ::= "a" root'}, "never end"),
        ({"grammar": "root ::= <none>"}, "not a token"),
        ({"grammar": "root ::= " + "(" * 9999}, "nested"),
        ({"grammar": "start: other"}, "other"),
        (
            {"grammar": "start: a0\n" + "".join(f"a{i}: a{i + 1}?\n" for i in range(15000))},
            "too complex",
        ),
    ],
)
def test_a_bad_constraint_is_refused_with_the_reason(model, constraint, problem):
    with pytest.raises(ApiError, match=problem) as caught:
        model.prepare(structured_outputs=constraint)
    assert (caught.value.status, caught.value.param) == (400, "structured_outputs")


def test_split_reasoning_may_come_before_constrained_content(model):
    grammar = f'root ::= "<ta>" | nested{NESTED}'
    request = model.prepare(messages=CHAT, grammar=grammar, split_reasoning=True)
    assert model.reply(request, "<ta>") == {"content": "<ta>"}
    message = model.reply(request, "<think>Hm.</think>\n\n(!)")
    assert message == {"reasoning_content": "Hm.", "content": "(!)"}
    assert not model.allows(request, "<think>Hm.</think>(!")
    assert not model.allows(model.prepare(messages=CHAT, grammar=grammar), "<think></think>!")


def test_a_constraint_applies_to_the_text_after_a_prefill(model):
    messages = [*CHAT, {"role": "assistant", "content": "yes or"}]
    request = model.prepare(messages=messages, continue_final_message=True, guided_choice=[" no"])
    assert model.reply(request, " no") == {"content": " no"}


@pytest.mark.parametrize("fields", [{}, {"messages": CHAT}])
def test_a_constrained_output_keeps_its_leading_space_on_sentencepiece(make_replayer, fields):
    model = make_replayer(backend=make_sentencepiece_backend())
    request = model.prepare(guided_regex=" ?[ab]", **fields)
    assert model.reply(request, ["▁a"]) == {"content": " a"}


def run(model, **fields):
    """Return the last output of a completion from a model to which all tokens are alike."""
    engine = EngineCore(FakeExecutor(lambda _: [0.0] * model.processor.vocab_size), 256)
    return run_requests(engine, [model.prepare(**fields)])[0]


def test_beams_over_a_choice_give_different_texts(make_replayer):
    model = make_replayer(words=["yes", "ye", "es"])
    fields = {"guided_choice": ["yes", "maybe"], "num_beams": 8, "n": 2, "length_penalty": 0}
    assert [each.text for each in final_outputs(run(model, **fields))] == ["yes", "maybe"]


@pytest.mark.parametrize(
    ("mask_seconds", "is_refused"), [([0.02], False), ([0.4, *[0] * 31], False), ([0.1], True)]
)
def test_slow_masks_are_counted_over_all_of_a_requests_sequences(
    model, monkeypatch, mask_seconds, is_refused
):
    clock = itertools.cycle(time for seconds in mask_seconds for time in (0, seconds))
    monkeypatch.setattr(grammar_state, "time", SimpleNamespace(thread_time=clock.__next__))
    outputs = run(model, guided_regex="a+b", n=16, temperature=1, max_tokens=2)
    assert outputs[-1].is_client_error == is_refused
