"""Fitting conversations to strict chat templates."""

from itertools import pairwise

import pytest

from tests.support.conversations import (
    CHATS,
    STRICT_TEMPLATES,
    find_problem,
    render_body,
    render_builtin,
    render_externally,
    translate,
    write_chat,
)

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


def list_problems(source, render_chat):
    prompts = {name: render_chat(source, chat) for name, chat in CHATS.items()}
    problems = {n: find_problem(CHATS[n], p) if p else "refused" for n, p in prompts.items()}
    return {name: problem for name, problem in problems.items() if problem}


ENGINES = pytest.mark.parametrize("render_chat", [render_builtin, render_externally])


@ENGINES
@pytest.mark.parametrize("template", STRICT_TEMPLATES)
def test_a_strict_template_renders_every_message_in_place(template, render_chat):
    assert list_problems(STRICT_TEMPLATES[template], render_chat) == {}


@pytest.mark.reference_data
@ENGINES
def test_real_templates_render_every_message_in_place(reference_data, render_chat):
    paths = sorted((reference_data / "templates").glob("*.jinja"))
    problems = {path.name: list_problems(path.read_text(), render_chat) for path in paths}
    assert paths and {name: each for name, each in problems.items() if each} == {}


@pytest.mark.parametrize("template", STRICT_TEMPLATES)
@pytest.mark.parametrize("letters", ["u", "su", "ssu", "uu", "au", "suasu", "uaau", "uctu", "uptt"])
def test_a_conversation_that_the_template_renders_is_left_alone(template, letters):
    source, chat = STRICT_TEMPLATES[template], write_chat(letters)
    prompt = render_body(source, chat)
    is_rendered = bool(prompt) and not find_problem(chat, prompt)
    assert (render_externally(source, chat) == prompt) == is_rendered


@ENGINES
@pytest.mark.parametrize("template", [name for name in STRICT_TEMPLATES if name != "drops calls"])
def test_an_agents_next_request_starts_with_the_same_prompt(template, render_chat):
    moves_system = template == "alternating around calls"  # It does so in any conversation.
    letters = ("" if moves_system else "sd") + "uusctspttsausctuau"
    source = STRICT_TEMPLATES[template]
    chat = write_chat(letters, "toolu_{}")
    ends = [index for index, letter in enumerate(letters) if letter in "acp"]
    prompts = [render_chat(source, chat | {"messages": chat["messages"][:end]}) for end in ends]
    assert all(longer.startswith(shorter) for shorter, longer in pairwise(prompts))


def test_a_later_system_message_becomes_a_users_where_it_stands():
    body = translate(STRICT_TEMPLATES["system only first"], write_chat("sduadu"))
    assert [(m["role"], m["content"]) for m in body["messages"]] == [
        ("system", "text0\n\ntext1"),
        ("user", "text2"),
        ("assistant", "text3"),
        ("user", "text4"),
        ("user", "text5"),
    ]


def test_merged_messages_keep_their_images_and_reasoning():
    chat = write_chat("uurru")
    chat["messages"][1]["content"] = [IMAGE]
    question, reply, _ = translate(STRICT_TEMPLATES["alternating around calls"], chat)["messages"]
    assert question["content"] == [{"type": "text", "text": "text0"}, IMAGE]
    assert (reply["content"], reply["reasoning_content"]) == ("text2\n\ntext3", "Hm.\n\nHm.")


def test_a_result_without_an_id_answers_the_call_with_its_name():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("time", "weather")]
    results = [{"role": "tool", "content": "", "name": "weather"}, {"role": "tool", "content": ""}]
    messages = [*write_chat("u")["messages"], {"role": "assistant", "tool_calls": calls}, *results]
    _, called, *answered = translate(STRICT_TEMPLATES["lenient"], {"messages": messages})[
        "messages"
    ]
    ids = [call["id"] for call in called["tool_calls"]]
    assert len(set(ids)) == 2 and [result["tool_call_id"] for result in answered] == ids[::-1]


@pytest.mark.parametrize(("is_continued", "content"), [(True, ""), (None, ""), (False, " ")])
def test_nothing_is_added_to_an_empty_message_that_may_be_continued(is_continued, content):
    chat = write_chat("un", continue_final_message=is_continued)
    body = translate(STRICT_TEMPLATES["alternating around calls"], chat)
    assert body["messages"][-1]["content"] == content


def test_reasoning_under_vllms_name_reaches_the_template():
    chat = write_chat("uau")
    chat["messages"][1]["reasoning"] = "Hm."
    assert translate(STRICT_TEMPLATES["lenient"], chat)["messages"][1]["reasoning_content"] == "Hm."
