"""The kinds of prompt that the engine takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from berth.utils.validation import Json


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation. Its messages and tools are dictionaries in OpenAI's format.

    Attributes:
        tools: The tools that the prompt describes.
        callable_tools: Those that the model may call in this turn. None means all of them.
        template_kwargs: Extra variables for the chat template.
        add_generation_prompt: Whether the prompt ends by starting a turn of the assistant.
        continue_final_message: Whether the last message is left open instead, and continued.
        split_reasoning: Whether to separate reasoning from content, if the model can think.
        escape_special_tokens: Whether a control token's name in the conversation is plain text.
    """

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    callable_tools: Sequence[Json] | None = None
    requires_tool_call: bool = False
    allows_parallel_calls: bool = True
    template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    split_reasoning: bool = False
    escape_special_tokens: bool = False

    @property
    def allowed_tools(self) -> Sequence[Json]:
        return self.tools if self.callable_tools is None else self.callable_tools

    @property
    def continues_turn(self) -> bool:
        """Whether something other than a user's message comes last, such as a tool's result."""
        return bool(self.messages) and self.messages[-1].get("role") in ("tool", "assistant")

    @property
    def continued_text(self) -> str:
        """The text that the output continues, which is empty for a new turn."""
        return (self.continue_final_message and self.messages[-1].get("content")) or ""


@dataclass(frozen=True)
class FimPrompt:
    """The code on each side of a gap to fill in, and the names and texts of other files."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()


Prompt = str | list[int] | ChatPrompt | FimPrompt  # A string or token ids are continued.
