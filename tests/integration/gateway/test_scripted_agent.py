"""The scripted model behind OpenAI's chat route, on which the tests of the other APIs rely."""

from tests.support.scripted_model import ANSWER, GREETING
from tests.support.tools import WEATHER


def ask(server, model, *messages, **fields):
    reply = server.client.chat.completions.create(model=model, messages=messages, **fields)
    return reply.choices[0]


def user(text):
    return {"role": "user", "content": text}


def test_each_cue_gets_its_script(agent_server, agent_model):
    assert ask(agent_server, agent_model, user("Hi")).message.content == "".join(GREETING)
    thought = ask(agent_server, agent_model, user("Think first.")).message
    assert (thought.reasoning_content, thought.content) == (
        "The user asks about the sky.",
        "Blue, mostly.",
    )

    question = user("What is the weather?")
    message = ask(agent_server, agent_model, question, tools=[WEATHER]).message
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    history = [question, message.model_dump(exclude_none=True), result]
    answer = ask(agent_server, agent_model, *history, tools=[WEATHER])
    assert answer.message.content == "".join(ANSWER)
