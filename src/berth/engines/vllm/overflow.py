"""Tells a prompt that is too long from a `max_tokens` that is too large.

vLLM refuses both with much the same words, which change between releases. It also stops counting a
prompt once it is over the limit. Berth therefore measures the prompt after such a refusal.
"""

import re

from berth.engines.base.translate import PostJson
from berth.protocol.errors import ContextLengthError
from berth.utils.validation import Json

_OVERFLOW = re.compile(
    rb"maximum (context|model) length|context length is only|cannot be greater than|is too large"
    rb"|max_tokens must be at least 1, got 0"  # The prompt fills the context exactly.
)
_CONTEXT = re.compile(rb"(?:context length (?:is (?:only )?|\()|model length of )(\d+)")
# The first pattern that matches gives the prompt's length, unless vLLM counted only characters.
_PROMPT_LENGTHS = [
    re.compile(rb"\d+ (?:input )?characters"),
    re.compile(rb"(\d+) (?:input tokens|in the messages|tokens in the (?:messages|input))"),
    re.compile(rb"(?:prompt \(length |Input length \()(\d+)"),
]
# The fields of a chat request that shape its prompt.
CHAT_PROMPT_FIELDS = (
    *("model", "messages", "tools", "chat_template_kwargs", "add_special_tokens"),
    *("add_generation_prompt", "continue_final_message"),
)


async def fit_to_context(body: Json, error: bytes, post: PostJson) -> Json | None:
    """Return a body whose `max_tokens` fits, or raise ContextLengthError if the prompt cannot."""
    param = next((name for name in ("messages", "prompt", "input") if name in body), None)
    if not param or not _OVERFLOW.search(error):
        return None
    num_tokens, context = await _measure_longest(body, param, post)
    max_prompt_tokens = context if param == "input" else context - 1
    if limit := body.get("truncate_prompt_tokens"):
        num_tokens = min(num_tokens, max_prompt_tokens if limit < 0 else limit)
    if context and num_tokens > max_prompt_tokens:
        raise ContextLengthError(param, num_tokens, context)
    if not body.get("max_tokens"):
        return None
    # A chat without a limit runs to the end of the context, whatever its images take up. A
    # completion without one may get 16 tokens.
    if not context or (param == "messages" and not limit):
        return body | {"max_tokens": None}
    room = context - num_tokens
    return body | {"max_tokens": room} if room < body["max_tokens"] else None


def read_context_error(error: bytes) -> ContextLengthError | None:
    """Take the lengths from vLLM's own words, for an overflow that measuring did not find."""
    context = _CONTEXT.search(error)
    length = next(filter(None, (pattern.search(error) for pattern in _PROMPT_LENGTHS)), None)
    if not context or not length:
        return None
    num_tokens = int(length[1]) if length.lastindex else int(context[1]) + 1
    param = "input" if b"tokens in the input" in error else "prompt"
    return ContextLengthError(param, num_tokens, int(context[1]))


async def _measure_longest(body: Json, param: str, post: PostJson) -> tuple[int, int]:
    """Return the longest prompt's tokens and the context length, which is 0 if vLLM tells none."""
    if param == "messages":
        questions, longest = [{k: body[k] for k in CHAT_PROMPT_FIELDS if k in body}], 0
    else:
        shared = {key: body[key] for key in ("model", "add_special_tokens") if key in body}
        # /tokenize also tells the context length, so it is called even if there is no text.
        texts = {prompt for prompt in body[param] if isinstance(prompt, str)} or {""}
        questions = [shared | {"prompt": text} for text in sorted(texts, key=len, reverse=True)]
        longest = max((len(ids) for ids in body[param] if not isinstance(ids, str)), default=0)
    for question in questions:
        answer = await post("/tokenize", question)
        longest, context = max(longest, answer.get("count", 0)), answer.get("max_model_len", 0)
        if longest > context:
            break
    return longest, context
