"""Each tool call format, from a request through the grammar to the response, on a fake model."""

import asyncio
import json

import jsonschema
import numpy as np
import pytest
import tokenizers

from berth.inference.core.engine import EngineCore
from berth.inference.entrypoints.responses import ChatWriter
from berth.inference.entrypoints.routes import make_engine_requests
from berth.inference.text.input_processor import InputProcessor
from berth.protocol.errors import ApiError
from berth.protocol.parsing import validate_request
from berth.protocol.requests import ChatRequest
from tests.support import checkpoints
from tests.support.engines import FakeExecutor, make_config, run_requests
from tests.support.replies import merge_deltas
from tests.support.tools import TEMPLATES, TOOLS, WEATHER, closed, tool

SPECIAL_TOKENS = (
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[ARGS]",
)
VOCAB_SIZE, EOS = 259 + len(SPECIAL_TOKENS), 257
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


class ScriptedModel:
    """Generates a script for as long as the grammar allows it, and otherwise random tokens."""

    def __init__(self, folder, family, *, split_reasoning=False, template_suffix=""):
        model_config = {"model_type": "llama", **checkpoints.SHAPE, "eos_token_id": EOS}
        (folder / "config.json").write_text(json.dumps(model_config))
        checkpoints.write_byte_tokenizer(folder)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        add = tokenizer.add_tokens if family in ("hermes", "none") else tokenizer.add_special_tokens
        add(sorted(SPECIAL_TOKENS))
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(TEMPLATES[family] + template_suffix)
        sizes = {"max_model_len": 4096, "kv_cache_tokens": 16384}
        config = make_config(folder, split_reasoning=split_reasoning, **sizes)
        self._processor = InputProcessor(config, VOCAB_SIZE)

    def render_prompt(self, **fields):
        ((_, prompt),) = make_engine_requests(
            validate_request(ChatRequest, fields), self._processor
        )
        return self._processor.tokenizer.decode(prompt.prompt_token_ids)

    def chat(self, script="", seed=0, **fields):
        """Return the first choice, after checking that a stream gives the same choices."""
        choices = json.loads(self.respond(script, seed, **fields))["choices"]
        events = self.respond(script, seed, stream=True, **fields).split(b"\n\n")[:-2]
        chunks = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
        for choice in choices:
            own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
            assert merge_deltas([chunk["delta"] for chunk in own]) == merge_deltas(
                [choice["message"]]
            )
            assert own[-1]["finish_reason"] == choice["finish_reason"]
        return choices[0]

    def respond(self, script="", seed=0, **fields):
        """Return the bytes of the response."""
        fields = {"messages": HELLO, "temperature": 0, "max_tokens": 600} | fields
        request, tokenizer = validate_request(ChatRequest, fields), self._processor.tokenizer
        ((_, prompt),) = make_engine_requests(request, self._processor)
        script_ids = [*tokenizer.encode(script, add_special_tokens=False), EOS]

        def compute_logits(token_ids):
            generated = token_ids[len(prompt.prompt_token_ids) :]
            row = np.random.default_rng([seed, *generated]).normal(size=VOCAB_SIZE)
            row[EOS] += 4  # Otherwise one call would follow another until the token limit.
            if script and generated == script_ids[: len(generated)]:
                row[script_ids[len(generated)]] = 30
            return row

        async def generate():
            for output in run_requests(EngineCore(FakeExecutor(compute_logits), 1024), [prompt])[0]:
                assert not output.error
                yield 0, output

        async def write():
            writer = ChatWriter(request, [prompt], "model", tokenizer)
            return b"".join([piece async for piece in writer.write(generate())])

        return asyncio.run(write())


def make_json_format(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


@pytest.fixture(params=TEMPLATES)
def family(request):
    return request.param


@pytest.fixture
def model(tmp_path, family):
    return ScriptedModel(tmp_path, family)


def test_calls_in_the_familys_format_are_parsed(model, family):
    choice = model.chat(TWO_CALLS[family], tools=TOOLS)
    content = "" if family == "llama" else "Let me see."
    assert merge_deltas([choice["message"]]) == (
        "",
        content,
        [["weather", OSLO], ["weather", ROME]],
    )
    assert choice["finish_reason"] == "tool_calls"
    assert len({call["id"] for call in choice["message"]["tool_calls"]}) == 2

    single = model.chat(TWO_CALLS[family], tools=TOOLS, parallel_tool_calls=False)
    assert merge_deltas([single["message"]])[2] == [["weather", OSLO]]
    truncated = model.chat(TWO_CALLS[family], tools=TOOLS, max_tokens=20)
    assert truncated["finish_reason"] == "length"


@pytest.mark.parametrize("text", ["a < b <tool", '{"name": "Ann"}', " two\n\nlines \n", "[1]"])
def test_text_that_is_not_a_call_is_unchanged(model, text):
    choice = model.chat(text, tools=TOOLS)
    assert choice["message"] == {"role": "assistant", "content": text}
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("num_beams", [1, 4])
def test_a_required_call_is_valid_even_with_random_logits(model, num_beams):
    functions = {each["function"]["name"]: each["function"] for each in TOOLS}
    for seed, tool_choice in enumerate(["required"] * 3 + [tool(name) for name in functions]):
        choice = model.chat(seed=seed, tools=TOOLS, tool_choice=tool_choice, num_beams=num_beams)
        assert choice["finish_reason"] == "tool_calls" and choice["message"]["content"] is None
        calls = merge_deltas([choice["message"]])[2]
        if tool_choice != "required":
            assert [name for name, _ in calls] == [tool_choice["function"]["name"]]
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), functions[name].get("parameters", closed()))


def test_with_tools_and_a_schema_the_model_may_use_either(model, family):
    fields = {
        "tools": TOOLS,
        "response_format": make_json_format(closed(name={"const": "weather"})),
    }
    message = model.chat('{"name": "weather"}', **fields)["message"]
    assert message == {"role": "assistant", "content": '{"name": "weather"}'}
    script = TWO_CALLS[family].removeprefix("Let me see.").lstrip()
    if family == "llama":
        script = f"<|python_tag|>{script}"
    assert len(model.chat(script, **fields)["message"]["tool_calls"]) == 2


def test_earlier_calls_and_results_reach_the_prompt(model):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "weather", "arguments": text}}
        for n, text in enumerate([OSLO, ROME])
    ]
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": call["id"], "content": "sunny"} for call in calls]
    prompt = model.render_prompt(messages=messages, tools=[WEATHER])
    assert OSLO in prompt and ROME in prompt and prompt.count("sunny") == 2
    assert "The weather in a city" in prompt


def test_tags_stay_in_the_content_unless_parsing_them_is_enabled(tmp_path):
    text = f"<think>\nhm <tool_call>\n</think>\n\n{TWO_CALLS['hermes']}"
    model = ScriptedModel(tmp_path, "hermes", template_suffix="Think in <think> tags.")
    assert model.chat(text)["message"]["content"] == text
    assert model.chat(text, tools=TOOLS, tool_choice="none")["message"]["content"] == text
    _, content, calls = merge_deltas([model.chat(text, tools=TOOLS)["message"]])
    assert (content, len(calls)) == ("<think>\nhm <tool_call>\n</think>\n\nLet me see.", 2)


@pytest.mark.parametrize(("in_prompt", "in_output"), [("<think>\n", ""), ("", "<think>\n")])
@pytest.mark.parametrize("family", ["hermes", "mistral"])
def test_reasoning_is_split_from_content(tmp_path, family, in_prompt, in_output):
    model = ScriptedModel(tmp_path, family, split_reasoning=True, template_suffix=in_prompt)
    reasoning = f"{in_output}Two and two.\n</think>\n\n"
    assert merge_deltas([model.chat(f"{reasoning}Four.")["message"]]) == (
        "Two and two.",
        "Four.",
        [],
    )
    choice = model.chat(reasoning + '{"a": 4}', response_format={"type": "json_object"})
    assert merge_deltas([choice["message"]]) == ("Two and two.", '{"a": 4}', [])


def test_beam_search_returns_n_choices_even_if_the_grammar_allows_only_one(tmp_path):
    model = ScriptedModel(tmp_path, "none")
    body = model.respond(response_format=make_json_format({"const": 7}), num_beams=4, n=4)
    assert [choice["message"]["content"] for choice in json.loads(body)["choices"]] == ["7"] * 4


def test_an_unenforceable_keyword_is_refused_only_in_a_strict_tool(tmp_path):
    model = ScriptedModel(tmp_path, "hermes")
    schema = closed(tags={"type": "array", "uniqueItems": True})
    assert "uniqueItems" in model.render_prompt(messages=HELLO, tools=[tool("tag", schema)])
    with pytest.raises(ApiError, match=r"tools\[1\]: .*uniqueItems") as caught:
        model.render_prompt(messages=HELLO, tools=[WEATHER, tool("tag", schema, strict=True)])
    assert caught.value.param == "tools"


def test_a_bare_llama_call_follows_its_schema_however_it_is_spaced(tmp_path):
    script = '\n{"name":"weather",\n  "parameters":{"city":7}}'
    choice = ScriptedModel(tmp_path, "llama").chat(
        script, tools=[WEATHER], parallel_tool_calls=False
    )
    ((_, arguments),) = merge_deltas([choice["message"]])[2]
    assert isinstance(json.loads(arguments)["city"], str)
