"""Tells llama-server whether to continue a conversation's last message or to start a new turn.

By default it continues any final assistant message, and no request can prevent that. Berth
therefore turns the default off with `PREFILL_VARIABLE`, and asks for each continuation itself.
"""

import enum

from berth.engines.base import ReplicaPlan
from berth.engines.base.translate import PostJson
from berth.protocol.errors import FieldError
from berth.protocol.reasoning import ReasoningFormat
from berth.protocol.requests import ChatRequest
from berth.utils.validation import Json

PREFILL_VARIABLE = "LLAMA_ARG_PREFILL_ASSISTANT"
_ON_FLAG, _OFF_FLAG = "--prefill-assistant", "--no-prefill-assistant"


class PrefillDefault(enum.Enum):
    """What happens to a final assistant message if the request does not say."""

    BERTH_CONTINUES = enum.auto()
    ENGINE_CONTINUES = enum.auto()  # The build is too old to be told, or the user gave the flag.
    NEW_TURN = enum.auto()


def read_prefill_default(plan: ReplicaPlan) -> PrefillDefault:
    if flag := plan.flags.find(_ON_FLAG, _OFF_FLAG):
        return PrefillDefault.NEW_TURN if flag.key == _OFF_FLAG else PrefillDefault.ENGINE_CONTINUES
    if PREFILL_VARIABLE in plan.install.env:
        return PrefillDefault.BERTH_CONTINUES
    return PrefillDefault.ENGINE_CONTINUES


def build_prefill_fields(
    request: ChatRequest, messages: list[Json], default: PrefillDefault
) -> Json:
    """Return the body's `messages`, with the fields that say how the prompt ends."""
    continues, last = request.continue_final_message, messages[-1]
    if continues and not request.ends_with_assistant_text:
        problem = "llama.cpp can continue only an assistant message that has no tool calls"
        name = request.get_client_name("continue_final_message")
        raise FieldError(name, f"{problem}. Leave it out, or use --engine builtin.")
    if continues is None and default is PrefillDefault.BERTH_CONTINUES:
        continues = request.ends_with_assistant_text
    if continues and not (last["content"] or last.get("reasoning_content")):
        # Given an empty message to continue, llama-server would not open the assistant's turn.
        return _build_new_turn_fields(messages[:-1] or messages, default)
    if continues:
        return {
            "messages": messages,
            "continue_final_message": True,
            "add_generation_prompt": False,
        }
    fields = (
        {"messages": messages} if continues is None else _build_new_turn_fields(messages, default)
    )
    if request.add_generation_prompt is False:
        return fields | {"add_generation_prompt": False}
    return fields


def _build_new_turn_fields(messages: list[Json], default: PrefillDefault) -> Json:
    if messages[-1]["role"] == "assistant" and default is PrefillDefault.ENGINE_CONTINUES:
        problem = "end with an assistant message, which this llama-server always continues"
        fix = f"To start a new turn, serve the model with --engine-args={_OFF_FLAG}."
        raise FieldError("messages", f"{problem}. {fix}")
    return {"messages": messages}


def continues_thought(body: Json, tags: ReasoningFormat) -> bool:
    """Return whether the text to continue begins with reasoning, in the model's own markers."""
    last = body["messages"][-1] if body.get("continue_final_message") else {}
    content = None if last.get("reasoning_content") else last.get("content")
    return isinstance(content, str) and content.lstrip().startswith(tags.start.strip())


async def move_thought(body: Json, tags: ReasoningFormat, post: PostJson) -> Json:
    """Move that reasoning to `reasoning_content`, if llama-server writes the markers itself."""
    *history, last = body["messages"]
    prompt = (await post("/apply-template", body))["prompt"].removesuffix(last["content"])
    if not prompt.rstrip().endswith((tags.end, *tags.content_starts)):
        return body
    text = last["content"].lstrip().removeprefix(tags.start.strip()).lstrip()
    thought, end, answer = text.partition(tags.end)
    for header in (tags.separator, *tags.content_starts):
        answer = answer.removeprefix(header)
    moved = continue_reply(body | {"messages": history}, thought, answer.lstrip())
    return moved if end else moved | {"continue_final_message": "reasoning_content"}


def continue_reply(body: Json, thought: str, answer: str) -> Json:
    """Return a body whose prompt has the model's closed reasoning and the start of its answer."""
    # A list of parts keeps llama-server from skipping a message that has no text.
    parts = [{"type": "text", "text": answer}]
    message = {"role": "assistant", "reasoning_content": thought, "content": parts}
    ending = {"continue_final_message": "content", "add_generation_prompt": False}
    return body | {"messages": [*body["messages"], message]} | ending
