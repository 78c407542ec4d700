"""The parsers that vLLM gets, and what Berth does to replies. tests/vllm runs the real parsers."""

import asyncio
import json
from dataclasses import replace

import pytest

from berth.checkpoints.control_tokens import ControlTokens
from berth.checkpoints.store import ModelStore
from berth.config.flags import Flags
from berth.engines.registry import ADAPTERS
from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.reasoning import REASONING_FORMATS
from berth.protocol.requests import ChatRequest
from berth.protocol.thinking import ThinkingControls
from berth.protocol.tool_calls.formats import TOOL_CALL_FORMATS
from tests.support.adapters import make_install, make_plan, make_served
from tests.support.family_model import JSON_FORMAT, TOOLS, WEATHER

VLLM = ADAPTERS["vllm"]
CALL_FORMATS = {each.name: each for each in TOOL_CALL_FORMATS}
THOUGHT_FORMATS = {each.name: each for each in REASONING_FORMATS}
OPEN, CLOSED, PLAIN = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n", "assistant\n"
NAMED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}


class Model:
    """A served model and its plan, on one release of vLLM."""

    def __init__(self, served, version=(0, 36, 0), flags=""):
        self.served = served
        self.plan = make_plan(make_install("vllm", version=version), engine_args=flags)
        self.launch = VLLM.build_command(served, self.plan, {})
        self.translator = VLLM.model_translator(served, self.plan)

    @property
    def parsers(self):
        flags = Flags.parse(" ".join(self.launch.command[3:]))
        names = [flag.key for flag in flags.items]
        assert len(set(names)) == len(names)
        return flags.text("--tool-call-parser"), flags.text("--reasoning-parser")

    def chat(self, prompt_end=PLAIN, **fields):
        async def post(route, body):
            return {"tokens": [1], "prompt": prompt_end}

        request = {"messages": [{"role": "user", "content": "Why?"}], **fields}
        translated = self.translator.translate(ChatRequest.model_validate(request))
        return asyncio.run(translated.resolve(post))


@pytest.fixture
def model(llama):
    def make(calls, thought=None, *, switch=None, family="llama", tokens=(), split=False, **more):
        template = ChatTemplateInfo(
            supports_tools=True,
            supports_tool_history=True,
            tool_call_format=CALL_FORMATS.get(calls),
            reasoning_format=THOUGHT_FORMATS.get(thought),
            thinking=ThinkingControls(can_think=bool(thought), switch=switch),
        )
        served = make_served(llama, splits_reasoning=split)
        shape, known = replace(llama.shape, family=family), ControlTokens(frozenset(tokens))
        checkpoint = replace(served.checkpoint, shape=shape, control_tokens=known)
        return Model(replace(served, checkpoint=checkpoint, template=template), **more)

    return make


def read_reply(translate, *deltas):
    """Pass a reply through the rewrite, whole and as a stream, and return its joined message."""

    def join(messages):
        joined = {}
        for key, value in (item for message in messages for item in message.items()):
            if key == "tool_calls":
                value = "".join(text for call in value for text in call["function"].values())
            if value and key != "role":
                joined[key] = joined.get(key, "") + value
        return joined

    whole = {"choices": [{"message": join(deltas), "finish_reason": "stop"}]}
    pieces = [{key: char} for delta in deltas for key, text in delta.items() for char in text]
    chunks = [{"choices": [{"delta": piece}]} for piece in pieces]
    chunks.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
    rewrite = translate().rewrite
    streamed = join(rewrite(chunk)["choices"][0]["delta"] for chunk in chunks)
    assert join([translate().rewrite(whole)["choices"][0]["message"]]) == streamed
    return streamed


@pytest.mark.reference_data
@pytest.mark.parametrize(
    ("folder", "tool_parser", "usual", "when_split"),
    [
        ("gpt-oss-20b", "openai", "openai_gptoss", "openai_gptoss"),
        ("gemma-4-26B-A4B", "gemma4", "gemma4", "gemma4"),
        ("GLM-4.7-Flash", "glm47", "glm45", "glm45"),
        ("GLM-5.2-FP8", "glm47", "glm45", "glm45"),
        ("DeepSeek-V4-Flash", "deepseek_v4", "deepseek_v4", "deepseek_v4"),
        ("Kimi-K2-Instruct", "kimi_k2", None, None),
        ("NVIDIA-Nemotron-3-Super-120B-A12B-FP8", "qwen3_coder", "nemotron_v3", "nemotron_v3"),
        ("Qwen3.5-35B-A3B", "qwen3_coder", "qwen3", "qwen3"),
        ("Qwen3-Next-80B-A3B-Instruct", "hermes", None, None),
        ("Tongyi-DeepResearch-30B-A3B", "hermes", None, "qwen3"),
        ("Devstral-Small-2-24B-Instruct", "mistral", None, None),
    ],
)
def test_a_real_model_gets_its_familys_parsers(
    reference_data, folder, tool_parser, usual, when_split
):
    checkpoint = ModelStore().resolve(str(reference_data / "models" / folder), None)
    served = make_served(checkpoint, checkpoint.chat_templates.tool_use)
    for splits, reasoning_parser in [(False, usual), (True, when_split)]:
        chosen = Model(replace(served, splits_reasoning=splits))
        assert chosen.parsers == (tool_parser, reasoning_parser)
        assert "--enable-auto-tool-choice" in chosen.launch.command and not chosen.launch.warnings


@pytest.mark.parametrize(
    ("calls", "fields", "parsers"),
    [
        ("hermes", {"switch": "enable_thinking"}, ("hermes", "qwen3")),
        ("hermes", {"family": "granitemoehybrid"}, ("granite4", "deepseek_r1")),
        ("hermes", {"tokens": ["<|end|>"]}, ("hermes", None)),
        ("hermes", {"version": (0, 8, 5)}, ("hermes", None)),
        ("deepseek_v31", {"switch": "thinking"}, ("deepseek_v31", "deepseek_v3")),
        ("deepseek_v3", {"tokens": ["<think>", "</think>"]}, (None, "deepseek_r1")),
        ("minimax_m2", {}, ("minimax_m2", "minimax_m2")),
        ("glm", {"version": (0, 15), "family": "glm4_moe"}, ("glm45", "glm45")),
        ("glm", {"version": (0, 15), "family": "glm4_moe_lite"}, ("glm47", "glm45")),
        ("glm", {"flags": "--tool_call_parser a --reasoning-parser=b"}, ("a", "b")),
        ("glm", {"flags": "--tool-call-parser hf"}, ("hf", "hf")),
        ("glm", {"flags": "--structured-outputs-config.reasoning_parser b"}, ("glm47", None)),
    ],
)
def test_the_choice_follows_the_release_the_tokens_and_the_users_flags(
    model, calls, fields, parsers
):
    assert model(calls, "think", split=True, **fields).parsers == parsers


def test_a_model_that_does_not_think_gets_no_reasoning_parser(model):
    assert model("qwen3_xml", split=True).parsers == ("qwen3_coder", None)


@pytest.mark.parametrize(
    ("calls", "fields", "cause", "effect"),
    [
        ("lfm2", {"version": (0, 20, 1)}, "needs vLLM 0.21 or later", "Berth parses"),
        ("lfm2", {"tokens": ["<s>"]}, "needs the token <|tool_call_start|>", "Berth parses"),
        ("minimax_m1", {}, "no usable parser for the minimax_m1 format", "Berth parses"),
        ("harmony", {}, "no usable parser for the harmony format", "Berth parses"),
        (None, {}, "does not recognize the format", "vLLM will refuse"),
    ],
)
def test_a_missing_tool_parser_is_a_warning_until_the_user_names_one(
    model, calls, fields, cause, effect
):
    (warning,) = model(calls, **fields).launch.warnings
    assert cause in warning and effect in warning and "--tool-call-parser NAME" in warning
    assert not model(calls, flags="--tool-call-parser a", **fields).launch.warnings


def test_berth_parses_the_calls_and_channels_that_vllm_cannot(model):
    harmony = model("harmony", "harmony")
    body = harmony.chat(tools=TOOLS).body
    assert (body["tool_choice"], body["skip_special_tokens"]) == ("none", False)
    text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    text += CALL_FORMATS["harmony"].write_calls([WEATHER])
    assert read_reply(lambda: harmony.chat(tools=TOOLS), {"content": text}) == {
        "reasoning_content": "Hm",
        "tool_calls": "weather" + json.dumps(WEATHER[1]),
    }
    required = harmony.chat(tools=TOOLS, tool_choice="required").body
    assert required["tool_choice"] == "none" and "structural_tag" in required["structured_outputs"]


def test_a_control_token_channel_has_both_of_its_names(model):
    reply = read_reply(model("gemma4", "gemma4").chat, {"reasoning": "Hm"}, {"content": "So"})
    assert reply == {"reasoning": "Hm", "reasoning_content": "Hm", "content": "So"}


def test_a_plain_chat_passes_through_where_vllm_leaves_the_tags(model):
    for chosen in (model("hermes", "think"), model("glm", "think", version=(0, 23))):
        assert chosen.parsers[1] is None and chosen.chat(OPEN, tools=TOOLS).rewrite is None
    assert model("glm", "think", flags="--reasoning-parser a").chat(OPEN).rewrite is None


@pytest.mark.parametrize(("prompt_end", "start"), [(OPEN, ""), (PLAIN, "<think>")])
def test_a_thought_returns_to_the_content_unless_it_is_asked_for(model, prompt_end, start):
    glm, deltas = model("glm", "think"), [{"reasoning": "Hm"}, {"content": "So"}]
    assert read_reply(lambda: glm.chat(prompt_end), *deltas) == {"content": f"{start}Hm</think>So"}
    assert read_reply(lambda: glm.chat(prompt_end), deltas[0]) == {"content": f"{start}Hm"}
    for fields in ({"split_reasoning": True}, {"response_format": JSON_FORMAT}):
        reply = read_reply(lambda fields=fields: glm.chat(prompt_end, **fields), *deltas)
        assert reply == {"reasoning_content": "Hm", "content": "So"}


@pytest.mark.parametrize("split", [False, True])
def test_vllms_parser_is_told_that_a_template_has_thinking_off_by_default(model, split):
    body = model("qwen3_xml", "think", switch="enable_thinking", split=split).chat(CLOSED).body
    assert body["chat_template_kwargs"] == {"enable_thinking": False}


def read_tag(translated):
    tag = translated.body.get("structured_outputs", {}).get("structural_tag")
    return tag and json.loads(tag)["format"]


def test_an_open_thought_ends_before_a_constraint_applies(model):
    thinker = model("hermes", "think")
    translated = thinker.chat(OPEN, response_format=JSON_FORMAT)
    thought, _, answer = read_tag(translated)["elements"]
    assert (thought["begin"], thought["end"], answer["type"]) == ("", "</think>", "json_schema")
    assert "response_format" not in translated.body
    call = json.dumps({"name": WEATHER[0], "arguments": WEATHER[1]})
    assert read_reply(
        lambda: thinker.chat(OPEN, **NAMED), {"content": f"Hm</think>\n\n{call}"}
    ) == {
        "reasoning_content": "Hm",
        "tool_calls": "weather" + json.dumps(WEATHER[1]),
    }


@pytest.mark.parametrize(
    ("prompt_end", "split", "kind"),
    [(PLAIN, True, "or"), (PLAIN, False, None), (CLOSED, True, None)],
)
def test_a_thought_is_optional_only_where_it_can_be_separated(model, prompt_end, split, kind):
    translated = model("hermes", "think").chat(prompt_end, guided_regex="a+", split_reasoning=split)
    assert (read_tag(translated) or {}).get("type") == kind


@pytest.mark.parametrize(("version", "is_usable_later"), [((0, 34), False), ((0, 35), True)])
def test_a_schema_for_another_backend_is_sent_as_it_is(model, version, is_usable_later):
    thinker = model("hermes", "think", version=version)
    even = {"type": "json_schema", "json_schema": {"schema": {"type": "integer", "multipleOf": 2}}}
    assert "response_format" in thinker.chat(OPEN, response_format=even).body
    assert bool(read_tag(thinker.chat(OPEN, response_format=JSON_FORMAT))) == is_usable_later


@pytest.mark.parametrize(
    "fields", [{"version": (0, 11, 2)}, {"flags": "--structured-outputs-config.backend guidance"}]
)
def test_no_tag_goes_to_a_vllm_that_cannot_enforce_it(model, fields):
    translated = model("hermes", "think", **fields).chat(OPEN, response_format=JSON_FORMAT)
    assert "response_format" in translated.body and translated.rewrite is None
