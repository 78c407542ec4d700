"""Continuing an assistant's message, with reasoning, tools and JSON formats."""

import pytest

from berth.protocol.errors import ApiError
from tests.support.families import FAMILIES
from tests.support.replay import make_sentencepiece_backend
from tests.support.scripted_model import AGENT_TEMPLATE
from tests.support.tools import DIGIT, TEMPLATES, WEATHER, closed

USER = {"role": "user", "content": "Is <think> a tag?"}
FORMAT = {"type": "json_schema", "json_schema": {"schema": closed(a=DIGIT)}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def prefilled(text, **fields):
    messages = [USER, {"role": "assistant", "content": text}]
    return {"messages": messages, "continue_final_message": True, **fields}


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "one,<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": False}, "one,<|im_end|>\n"),
        ({"continue_final_message": True}, "assistant\none,"),
    ],
)
def test_the_last_message_is_continued_only_on_request(make_replayer, fields, ending):
    model = make_replayer()
    request = model.prepare(messages=prefilled("one,")["messages"], **fields)
    assert model.tokenizer.decode(request.prompt_token_ids).rstrip().endswith(ending.rstrip())


@pytest.mark.parametrize(("prefill", "content"), [("b", " a b"), ("", "a b")])
def test_a_continuation_keeps_its_leading_space_on_sentencepiece(make_replayer, prefill, content):
    model = make_replayer(backend=make_sentencepiece_backend())
    assert model.reply(model.prepare(**prefilled(prefill)), ["▁a", "▁b"]) == {"content": content}


@pytest.mark.parametrize(
    ("prefill", "output", "message"),
    [
        (
            "<think>Two",
            " and two.</think>\n\n4",
            {"reasoning_content": " and two.", "content": "4"},
        ),
        ("<think>", "\nHm.</think>4", {"reasoning_content": "Hm.", "content": "4"}),
        ("<think>Hm, ", "yes.</think>4", {"reasoning_content": "yes.", "content": "4"}),
        ("<think>Hm.</think>It is", " 4", {"content": " 4"}),
        ("It is ", " <think>", {"content": " <think>"}),
        ("a\n\n", "\n", {"content": "\n"}),
    ],
)
def test_reasoning_is_split_from_where_the_prefill_ends(make_replayer, prefill, output, message):
    model = make_replayer()
    assert model.reply(model.prepare(**prefilled(prefill, split_reasoning=True)), output) == message


@pytest.mark.parametrize("output", ["<think> opens a thought.", " \n a </think> b\n"])
def test_a_request_splits_nothing_from_a_model_that_does_not_think(make_replayer, output):
    model = make_replayer(template="{% for m in messages %}{{ m.content }}{% endfor %}")
    request = model.prepare(messages=[USER], split_reasoning=True)
    assert model.reply(request, output) == {"content": output}


def test_a_template_that_opens_the_reasoning_itself_is_followed(make_replayer):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}<think>\n"
    model = make_replayer(template=template, split_reasoning=True)
    message = model.reply(model.prepare(**prefilled("So")), " four.</think>4")
    assert message == {"reasoning_content": " four.", "content": "4"}


@pytest.mark.parametrize("split_reasoning", [False, True])
@pytest.mark.parametrize(
    ("prefill", "output"),
    [
        ("{", '"a": 1}'),
        (' {\n  "a', '": 1}'),
        ('{"a": 1}', ""),
        ("<think>Hm.</think>\n{", '"a": 1}'),
        ("<think>Hm", '.</think>{"a": 1}'),
        ("Here it is:\n```json\n", '{"a": 1}'),
        ("Here it is:\n```json\n{", '"a": 1}'),
        ("As [1] says: ", '{"a": 1}'),
    ],
)
def test_a_json_format_goes_on_from_the_prefill(make_replayer, split_reasoning, prefill, output):
    model = make_replayer(split_reasoning=split_reasoning)
    request = model.prepare(**prefilled(prefill, response_format=FORMAT))
    assert output.endswith(model.reply(request, output).get("content", ""))
    for wrong in {'{"a": 1}', '"a": 1}', "a"} - {output}:
        assert not model.allows(request, wrong)


def test_a_prefill_that_breaks_the_schema_is_refused(make_replayer):
    with pytest.raises(ApiError, match="response_format") as caught:
        make_replayer().prepare(**prefilled('{"b":', response_format=FORMAT))
    assert caught.value.param == "messages"


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("cut", [0, 5, 11, 24, 50])
def test_a_call_that_the_prefill_begins_is_returned_whole(make_replayer, tool_choice, cut):
    model = make_replayer()
    fields = prefilled(CALL[:cut] or "Let me see. ", tools=[WEATHER], tool_choice=tool_choice)
    request = model.prepare(**fields)
    message = model.reply(request, CALL[cut:])
    (call,) = message.pop("tool_calls")
    assert (call["function"], message) == ({"name": "weather", "arguments": '{"city": "Oslo"}'}, {})
    assert not model.allows(request, CALL[cut:].replace('o"}', 'o", "x": 1}'))


@pytest.mark.parametrize("template", [AGENT_TEMPLATE, TEMPLATES["llama"]])
def test_a_prefill_that_looks_like_the_start_of_a_call_is_not_repeated(make_replayer, template):
    model = make_replayer(template=template)
    for prefill in ("{", "a <"):
        request = model.prepare(**prefilled(prefill, tools=[WEATHER]))
        assert model.reply(request, '"b": 1}') == {"content": '"b": 1}'}


# A family, what its prompt has before a reply, the opening of a thought, and what closes one.
THINKERS = [
    ("qwen3", "<|im_start|>assistant\n", "<think>\n", "\n</think>\n\n"),
    ("qwen3.5", "<|im_start|>assistant\n", "<think>\n", "\n</think>\n\n"),
    ("ministral", "[/INST]", "[THINK]", "[/THINK]"),
    ("gemma4", "<|turn>model\n", "<|channel>thought\n", "\n<channel|>"),
    (
        "gpt-oss",
        "<|end|><|start|>assistant",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
]


@pytest.mark.reference_data
@pytest.mark.parametrize(("name", "header", "start", "end"), THINKERS)
def test_a_prefill_is_continued_in_the_familys_own_reasoning_format(
    make_replayer, reference_data, name, header, start, end
):
    family = FAMILIES[name]
    template = (reference_data / "templates" / family.template).read_text()
    model = make_replayer(template=template, words=f"{family.control} {family.markers}".split())
    fields = {"split_reasoning": True, "chat_template_kwargs": {"enable_thinking": True}}
    for prefill, output, more, message in [
        (f"{start}Two", f" and two.{end}4", {}, {"reasoning_content": " and two.", "content": "4"}),
        (f"{start}Hm.{end}It is", " 4", {}, {"content": " 4"}),
        (f"{start}Hm.{end}{{", '"a": 1}', {"response_format": FORMAT}, {"content": '"a": 1}'}),
        (f"{start}Hm.{end}It is", " 4", {"guided_choice": [" 4"]}, {"content": " 4"}),
    ]:
        request = model.prepare(**prefilled(prefill, **fields, **more))
        assert model.tokenizer.decode(request.prompt_token_ids).endswith(header + prefill)
        assert model.reply(request, output) == message
    request = model.prepare(**prefilled("It is", **fields))
    assert model.reply(request, " 4") == {"content": " 4"}
