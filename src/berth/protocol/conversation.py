"""Reshapes a conversation so that a strict chat template renders every message of it.

Each change is made only where the template needs it, and where the message stands. A longer
conversation therefore starts with the same prompt, and the prefix cache keeps working.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from berth.protocol.tool_calls import history
from berth.utils.validation import Json

_EMPTY_USER: Json = {"role": "user", "content": ""}


@dataclass(frozen=True, kw_only=True)
class ConversationRules:
    """What a template renders completely and in order. By default, that is everything.

    Attributes:
        allows_system: A system message may come first.
        allows_developer: The template knows this role, OpenAI's newer name for the system's.
        allows_repeated_systems: Several system messages may come first.
        allows_later_system: A system message may come anywhere, and stays where it is.
        allows_system_as_reply: A system message may stand where the roles require an assistant's.
        keeps_system_after_reply: The system message is rendered even if a user's is not the last.
        allows_system_alone: A system message gets a reply even if it is the only message.
        renders_calls: A call is rendered, and its result too.
        renders_results: A tool result is rendered, even if calls are not.
        allows_text_before_call: An assistant's text may be followed by a message with calls.
        allows_user_after_result: A user may speak before the assistant has answered a tool result.
        allows_lone_result: A tool result is rendered even if it does not follow a call.
        requires_short_ids: A call's id must be nine letters or digits, or at least not shorter.
    """

    allows_system: bool = True
    allows_developer: bool = True
    allows_repeated_systems: bool = True
    allows_later_system: bool = True
    allows_system_as_reply: bool = True
    keeps_system_after_reply: bool = True

    allows_system_alone: bool = True
    allows_no_user: bool = True
    allows_assistant_first: bool = True
    allows_repeated_users: bool = True
    allows_repeated_assistants: bool = True
    allows_empty_assistant: bool = True

    renders_calls: bool = True
    renders_results: bool = True
    allows_call_first: bool = True
    allows_text_before_call: bool = True
    allows_user_after_result: bool = True
    allows_lone_result: bool = True
    allows_parallel_calls: bool = True
    requires_short_ids: bool = False
    requires_result_names: bool = False
    requires_tool_description: bool = False
    requires_tool_parameters: bool = False
    requires_tool_properties: bool = False


def fit_tools(tools: Sequence[Json], rules: ConversationRules) -> list[Json]:
    """Fill in the fields that are optional in OpenAI's API, but not in the template."""
    fitted = []
    for tool in tools:
        function = dict(tool["function"])
        if rules.requires_tool_description:
            function.setdefault("description", "")
        if rules.requires_tool_parameters:
            function.setdefault("parameters", {"type": "object", "properties": {}})
        if rules.requires_tool_properties and "properties" not in function.get("parameters", ()):
            function["parameters"] = function.get("parameters", {}) | {"properties": {}}
        fitted.append(tool | {"function": function})
    return fitted


def fit_messages(
    messages: Sequence[Json], rules: ConversationRules, *, may_continue: bool = False
) -> list[Json]:
    """Return messages that the template renders, given those of `history.complete_messages`.

    `may_continue` says that the engine may continue the last message, so nothing is added to it.
    """
    fitted = _fit_turns(_fit_system_messages(_fit_calls(messages, rules), rules), rules)
    if not rules.allows_empty_assistant:
        end = len(fitted) - may_continue
        fitted[:end] = [
            m | {"content": " "} if _is_reply(m) and not m["content"] else m for m in fitted[:end]
        ]
    return _fold_system_message(fitted, rules)


def _fit_calls(messages: Sequence[Json], rules: ConversationRules) -> Sequence[Json]:
    if rules.requires_result_names:
        messages = history.name_results(messages)
    if rules.requires_short_ids:
        messages = history.shorten_ids(messages)
    if not rules.allows_parallel_calls:
        messages = history.serialize_calls(messages)
    return messages if rules.allows_lone_result else history.write_lone_results_as_text(messages)


def _fit_system_messages(messages: Sequence[Json], rules: ConversationRules) -> list[Json]:
    """Join the first system messages, and give the later ones to the user, as far as needed."""
    if not rules.allows_developer:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    start = _count_leading_systems(messages)
    leading, later = list(messages[:start]), messages[start:]
    if leading and not rules.allows_repeated_systems:
        leading = [_merge(leading)]
    if rules.allows_later_system or (rules.allows_system_as_reply and _alternates(later)):
        return [*leading, *later]
    return [*leading, *(m | {"role": "user"} if _is_system(m) else m for m in later)]


def _fit_turns(messages: list[Json], rules: ConversationRules) -> list[Json]:
    """Merge neighbors that have one role, and add an empty turn where the template needs one."""
    start = _count_leading_systems(messages)
    turns = messages[start:]
    if _needs_first_user(turns, rules):
        turns = [_EMPTY_USER, *turns]

    runs: list[list[Json]] = []
    for message in turns:
        if runs and _must_merge(runs[-1][-1], message, rules):
            runs[-1].append(message)
        else:
            runs.append([message])

    fitted = messages[:start]
    last_speaker = None  # Templates that check for alternation pass over calls and results.
    for message in map(_merge, runs):
        if not _is_tool_step(message):
            role = message["role"]
            follows_step = role == last_speaker and _is_tool_step(fitted[-1])
            if follows_step and not rules.allows_user_after_result:
                fitted.append({"role": "assistant" if role == "user" else "user", "content": ""})
            last_speaker = role
        fitted.append(message)
    return fitted


def _needs_first_user(turns: Sequence[Json], rules: ConversationRules) -> bool:
    if not turns:
        return rules.allows_system and not rules.allows_system_alone
    first_speaker = next((m["role"] for m in turns if not _is_tool_step(m)), None)
    return (
        (first_speaker == "assistant" and not rules.allows_assistant_first)
        or (_is_tool_step(turns[0]) and not rules.allows_call_first)
        or not (rules.allows_no_user or any(map(_is_query, turns)))
    )


def _must_merge(first: Json, second: Json, rules: ConversationRules) -> bool:
    if first["role"] == second["role"] == "user":
        return not rules.allows_repeated_users
    if not _is_reply(first) or second["role"] != "assistant":
        return False
    if second.get("tool_calls"):
        return not rules.allows_text_before_call
    return not rules.allows_repeated_assistants


def _fold_system_message(messages: list[Json], rules: ConversationRules) -> list[Json]:
    """Put the system message into a user's, if the template would otherwise lose it."""
    is_kept = rules.keeps_system_after_reply or messages[-1]["role"] == "user"
    if not _is_system(messages[0]) or (rules.allows_system and is_kept):
        return messages
    system, *rest = messages
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not users:
        return [system | {"role": "user"}, *rest]
    # Mistral's templates join it to the last user message, and llama.cpp to the first one.
    index, separator = (users[-1], "\n\n") if rules.allows_system else (users[0], "\n")
    rest[index] = _merge([system, rest[index]], separator)
    return rest


def _merge(messages: Sequence[Json], separator: str = "\n\n") -> Json:
    """Join messages into one, which has the role of the last."""
    if len(messages) == 1:
        return messages[0]
    merged = {key: value for message in messages for key, value in message.items()}
    for key in ("content", "reasoning_content"):
        values = [message[key] for message in messages if message.get(key)]
        if values and all(isinstance(value, str) for value in values):
            merged[key] = separator.join(values)
        elif values and key == "content":
            merged[key] = list(_list_parts(values))
    return merged


def _list_parts(contents: Sequence[str | list[Json]]) -> Iterator[Json]:
    for content in contents:
        yield from [{"type": "text", "text": content}] if isinstance(content, str) else content


def _alternates(messages: Sequence[Json]) -> bool:
    """Whether every second message is a user's, apart from calls and results."""
    turns = (message for message in messages if not _is_tool_step(message))
    return all((m["role"] == "user") == (index % 2 == 0) for index, m in enumerate(turns))


def _count_leading_systems(messages: Sequence[Json]) -> int:
    return next((i for i, message in enumerate(messages) if not _is_system(message)), len(messages))


def _is_system(message: Json) -> bool:
    return message["role"] in ("system", "developer")


def _is_query(message: Json) -> bool:
    """Whether a message is the user's own. Qwen's templates tell a tool result by its tag."""
    content = message.get("content")
    is_result = isinstance(content, str) and content.startswith(history.RESULT_START)
    return message["role"] == "user" and not is_result


def _is_reply(message: Json) -> bool:
    return message["role"] == "assistant" and not message.get("tool_calls")


def _is_tool_step(message: Json) -> bool:
    return message["role"] == "tool" or bool(message.get("tool_calls"))
