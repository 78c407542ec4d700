"""Each family's calls, from a request through the grammar to the message, on a scripted model."""

import json
import random

import jsonschema
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from berth.inference.core.engine import EngineCore
from berth.inference.entrypoints.responses import start_answer
from berth.inference.text.input_processor import InputProcessor
from berth.protocol.errors import ApiError
from berth.protocol.parsing import validate_request
from berth.protocol.requests import ChatRequest
from berth.protocol.tool_calls.formats import HERMES, MARKERS
from berth.protocol.tool_calls.history import as_plain_text
from berth.protocol.tool_calls.parser import Notation, ToolCallParser
from tests.support import checkpoints
from tests.support.engines import TableExecutor, run_requests
from tests.support.tools import TEMPLATES, TOOLS, WEATHER, closed, tool

SIZE, END = 259 + len(MARKERS), 257
OSLO, ROME = '{"city": "Oslo"}', '{"city": "R}\\"]"}'
TWO_CALLS = {
    "hermes": f'Let me see.\n\n<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n'
    f'</tool_call>\n<tool_call>\n{{"name": "weather", "arguments": {ROME}}}\n</tool_call>',
    "llama": f'{{"name": "weather", "parameters": {OSLO}}}; '
    f'{{"name": "weather", "parameters": {ROME}}}',
    "mistral": f'Let me see.[TOOL_CALLS] [{{"name": "weather", "arguments": {OSLO}}}, '
    f'{{"name": "weather", "arguments": {ROME}}}]',
    "later mistral": f"Let me see.[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]weather[ARGS]{ROME}",
}
TWO_CALLS["none"] = TWO_CALLS["hermes"]
HELLO = [{"role": "user", "content": "Hello"}]


class Model:
    """Writes its script where the grammar lets it. Elsewhere its logits are noise."""

    def __init__(self, folder, family, *, splits=False, after=""):
        (folder / "config.json").write_text(json.dumps({"eos_token_id": END}))
        checkpoints.write_byte_tokenizer(folder)
        words = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        (words.add_tokens if family in ("hermes", "none") else words.add_special_tokens)([*MARKERS])
        words.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(TEMPLATES[family] + after)
        self.intake = InputProcessor(folder, SIZE, 4096, 1024, splits)

    def prompt(self, **fields):
        ((_, job),) = self.intake.jobs(validate_request(ChatRequest, fields))
        return self.intake.tokenizer.decode(job.prompt)

    def answer(self, script="", seed=0, **fields):
        """Streamed and whole, which must agree."""
        whole = json.loads(self._run(script, seed, fields))["choices"]
        lines = self._run(script, seed, fields | {"stream": True}).split(b"\n\n")[:-2]
        chunks = [json.loads(line.removeprefix(b"data: "))["choices"][0] for line in lines]
        for choice in whole:
            own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
            assert gathered([chunk["delta"] for chunk in own]) == gathered([choice["message"]])
            assert own[-1]["finish_reason"] == choice["finish_reason"]
        return whole[0]

    def _run(self, script, seed, fields):
        fields = {"messages": HELLO, "temperature": 0, "max_tokens": 600} | fields
        request = validate_request(ChatRequest, fields)
        ((_, job),) = self.intake.jobs(request)
        wanted = [*self.intake.tokenizer.encode(script, add_special_tokens=False), END]

        def logits(tokens):
            written = tokens[len(job.prompt) :]
            row = np.random.default_rng([seed, *written]).normal(size=SIZE)
            row[END] += 2
            if script and written == wanted[: len(written)]:
                row[wanted[len(written)]] = 30
            return row

        answer = start_answer(request, [job], "m", self.intake.tokenizer)
        (progress,) = run_requests(EngineCore(TableExecutor(logits), 1024), [job])
        assert not any(item.error for item in progress)
        return answer.begin() + b"".join(answer.add(0, item) for item in progress) + answer.end()


def gathered(deltas):
    calls = []
    for call in (call["function"] for delta in deltas for call in delta.get("tool_calls", ())):
        calls += [[call["name"], ""]] if "name" in call else []
        calls[-1][1] += call["arguments"]
    texts = ("".join(d.get(key) or "" for d in deltas) for key in ("reasoning_content", "content"))
    return (*texts, calls)


@pytest.fixture(params=TEMPLATES)
def family(request):
    return request.param


def test_calls_as_the_family_writes_them(tmp_path, family):
    model = Model(tmp_path, family)
    choice = model.answer(TWO_CALLS[family], tools=TOOLS)
    content = "" if family == "llama" else "Let me see."
    assert gathered([choice["message"]]) == ("", content, [["weather", OSLO], ["weather", ROME]])
    assert choice["finish_reason"] == "tool_calls"
    assert len({call["id"] for call in choice["message"]["tool_calls"]}) == 2

    one = model.answer(TWO_CALLS[family], tools=TOOLS, parallel_tool_calls=False)
    assert gathered([one["message"]])[2] == [["weather", OSLO]]
    cut = model.answer(TWO_CALLS[family], tools=TOOLS, max_tokens=20)
    assert cut["finish_reason"] == "length"


@pytest.mark.parametrize("text", ["a < b <tool", '{"name": "Ann"}', " two\n\nlines \n", "[1]"])
def test_other_text_stays_as_it_is(tmp_path, family, text):
    choice = Model(tmp_path, family).answer(text, tools=TOOLS)
    assert (choice["message"], choice["finish_reason"]) == (
        {"role": "assistant", "content": text},
        "stop",
    )


@pytest.mark.parametrize("width", [1, 4])
def test_even_noise_makes_valid_calls(tmp_path, family, width):
    model, schemas = Model(tmp_path, family), {t["function"]["name"]: t["function"] for t in TOOLS}
    for seed, choice in enumerate(["required"] * 3 + [tool(name) for name in schemas]):
        answer = model.answer(seed=seed, tools=TOOLS, tool_choice=choice, num_beams=width)
        assert answer["finish_reason"] == "tool_calls" and answer["message"]["content"] is None
        calls = gathered([answer["message"]])[2]
        assert choice == "required" or [name for name, _ in calls] == [choice["function"]["name"]]
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), schemas[name].get("parameters", closed()))


def test_tools_beside_a_schema(tmp_path, family):
    model, schema = Model(tmp_path, family), closed(name={"const": "weather"})
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    answer = model.answer('{"name": "weather"}', tools=TOOLS, **fields)["message"]
    assert answer == {"role": "assistant", "content": '{"name": "weather"}'}
    script = TWO_CALLS[family].removeprefix("Let me see.").lstrip()
    script = "<|python_tag|>" * (family == "llama") + script
    assert len(model.answer(script, tools=TOOLS, **fields)["message"]["tool_calls"]) == 2


def test_earlier_calls_and_results_reach_the_prompt(tmp_path, family):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "weather", "arguments": text}}
        for n, text in enumerate([OSLO, ROME])
    ]
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": c["id"], "content": "sunny"} for c in calls]
    prompt = Model(tmp_path, family).prompt(messages=messages, tools=[WEATHER])
    assert OSLO in prompt and ROME in prompt and prompt.count("sunny") == 2
    assert "The weather in a city" in prompt


def test_tags_stay_in_the_content_unless_they_are_asked_for(tmp_path):
    text = f"<think>\nhm <tool_call>\n</think>\n\n{TWO_CALLS['hermes']}"
    model = Model(tmp_path, "hermes", after="{# <think> #}")
    assert model.answer(text)["message"]["content"] == text
    assert model.answer(text, tools=TOOLS, tool_choice="none")["message"]["content"] == text
    _, content, calls = gathered([model.answer(text, tools=TOOLS)["message"]])
    assert (content, len(calls)) == ("<think>\nhm <tool_call>\n</think>\n\nLet me see.", 2)


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("family", ["hermes", "mistral"])
def test_reasoning_is_split_out(tmp_path, family, opened):
    model = Model(tmp_path, family, splits=True, after="<think>\n" * opened)
    thought = "<think>\n" * (not opened) + "Two and two.\n</think>\n\n"
    assert gathered([model.answer(f"{thought}Four.")["message"]]) == ("Two and two.", "Four.", [])
    shaped = model.answer(thought + '{"a": 4}', response_format={"type": "json_object"})
    assert gathered([shaped["message"]]) == ("Two and two.", '{"a": 4}', [])


def test_a_search_gives_n_choices_where_the_grammar_has_one_answer(tmp_path):
    shape = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    body = Model(tmp_path, "none")._run("", 0, {"response_format": shape, "num_beams": 4, "n": 4})
    assert [choice["message"]["content"] for choice in json.loads(body)["choices"]] == ["7"] * 4


def test_a_tool_is_held_to_unknown_keywords_only_if_it_is_strict(tmp_path):
    model, schema = Model(tmp_path, "hermes"), closed(tags={"type": "array", "uniqueItems": True})
    assert "uniqueItems" in model.prompt(messages=HELLO, tools=[tool("tag", schema)])
    with pytest.raises(ApiError, match=r"tools\[1\]: .*uniqueItems"):
        model.prompt(messages=HELLO, tools=[WEATHER, tool("tag", schema, strict=True)])


PIECES = [*MARKERS, " ", "\n", "<", "a", "{", "}", '"', "\\", '{"name": "f", "arguments": ', "{}"]


@given(st.lists(st.sampled_from(PIECES), max_size=30), st.booleans(), st.integers())
def test_any_cutting_of_any_text_reads_as_the_whole_does(pieces, splits, seed):
    notation, text = Notation(HERMES, ["f"], splits_reasoning=splits), "".join(pieces)
    cuts = sorted(random.Random(seed).choices(range(len(text) + 1), k=6))
    reader = ToolCallParser(notation)
    deltas = [
        reader.parse_delta(text[a:b], last=False) for a, b in zip([0, *cuts], cuts, strict=False)
    ]
    deltas.append(reader.parse_delta(text[cuts[-1] :], last=True))
    whole = gathered([ToolCallParser(notation).parse_message(text)])
    assert gathered(deltas) == whole
    assert splits or whole[2] or whole[1] == text


def test_llamas_call_is_held_to_its_schema_however_it_is_spaced(tmp_path):
    script = '\n{"name":"weather",\n  "parameters":{"city":7}}'
    ((_, arguments),) = gathered(
        [
            Model(tmp_path, "llama").answer(script, tools=[WEATHER], parallel_tool_calls=False)[
                "message"
            ]
        ]
    )[2]
    assert isinstance(json.loads(arguments)["city"], str)


def test_arguments_that_are_no_object_are_no_call():
    text = '<tool_call>{"name": "f", "arguments": null}</tool_call>'
    assert ToolCallParser(Notation(HERMES, ["f"])).parse_message(text)["content"] == text


def test_a_template_with_no_tools_and_no_system_gets_alternating_roles():
    call = {"function": {"name": "weather", "arguments": '{"city": "\\ud83d"}'}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "sun"}, {"role": "user", "content": "And now?"}]
    plain = as_plain_text(messages, [WEATHER], has_system=False)
    assert [message["role"] for message in plain] == ["user", "assistant", "user"]
    assert "The weather" in plain[0]["content"] and plain[1]["content"].encode()
    assert plain[2]["content"].endswith("</tool_response>\nAnd now?")
