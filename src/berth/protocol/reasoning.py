"""The registry of reasoning formats. To support another, add it to `REASONING_FORMATS`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """How one family of models sets its reasoning apart from its answer. See `markup`.

    Some families write a reply as a series of messages, each with a header of its own. Their
    formats also have `content_starts`, `content_ends` and perhaps a `separator`.

    Attributes:
        name: The name that the plan shows.
        stays_in_content: Whether the tags are plain text, which `/v1/chat/completions` leaves in
            `content` unless it is asked to split them. Control tokens are never shown.
        content_starts: The headers of a message with text for the user. The first is the usual one.
        content_ends: The markup that may close such a message.
        separator: The markup between the end of one message and the header of the next.
        prompt_cues: Text in a prompt that identifies the format, if a template lacks its tags.
    """

    name: str
    start: str
    end: str
    stays_in_content: bool = False
    content_starts: tuple[str, ...] = ()
    content_ends: tuple[str, ...] = ()
    separator: str = ""
    prompt_cues: tuple[str, ...] = ()

    @property
    def markup(self) -> tuple[str, ...]:
        return (self.start, self.end, self.separator, *self.content_starts, *self.content_ends)

    def is_open(self, prompt: str) -> bool:
        """Whether a prompt ends by opening the reasoning, so that the output starts inside it."""
        return prompt.rstrip().endswith(self.start.strip())


THINK = ReasoningFormat(
    name="think",
    start="<think>",
    end="</think>",
    stays_in_content=True,
    prompt_cues=("Your name is Phi, an AI math expert",),
)

REASONING_FORMATS: tuple[ReasoningFormat, ...] = (
    THINK,
    ReasoningFormat(name="mistral", start="[THINK]", end="[/THINK]"),
    ReasoningFormat(name="gemma4", start="<|channel>thought\n", end="<channel|>"),
    ReasoningFormat(
        name="harmony",
        start="<|channel|>analysis<|message|>",
        end="<|end|>",
        content_starts=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>$id<|message|>",
            "<|channel|>final json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        content_ends=("<|end|>",),
        separator="<|start|>assistant",
    ),
    ReasoningFormat(
        name="muse",
        start=" to=self<|message|>",
        end="<|eom|>",
        content_starts=(" to=user<|message|>", " to=commentary<|message|>"),
        content_ends=("<|eom|>",),
        separator="<|start|>assistant",
    ),
    ReasoningFormat(
        name="cohere",
        start="<|START_THINKING|>",
        end="<|END_THINKING|>",
        content_starts=("<|START_RESPONSE|>", "<|START_TEXT|>"),
        content_ends=("<|END_RESPONSE|>", "<|END_TEXT|>"),
    ),
    ReasoningFormat(
        name="seed_oss", start="<seed:think>", end="</seed:think>", stays_in_content=True
    ),
    ReasoningFormat(
        name="minimax_m3", start="<mm:think>", end="</mm:think>", stays_in_content=True
    ),
    ReasoningFormat(
        name="hy_v3", start="<think:opensource>", end="</think:opensource>", stays_in_content=True
    ),
    ReasoningFormat(
        name="k2_horizon", start="<ifm|think>", end="</ifm|think>", stays_in_content=True
    ),
    ReasoningFormat(
        name="apriel",
        start="Here are my reasoning steps:",
        end="[BEGIN FINAL RESPONSE]",
        stays_in_content=True,
    ),
    ReasoningFormat(
        name="apertus",
        start="<|inner_prefix|>",
        end="<|inner_suffix|>",
        prompt_cues=("<|developer_start|>Deliberation: ",),
    ),
    ReasoningFormat(
        name="solar",
        start="<|think|>",
        end="<|end|>",
        content_starts=("<|content|>",),
        content_ends=("<|end|>",),
        separator="<|begin|>assistant",
    ),
    ReasoningFormat(
        name="kimi_k3",
        start="<|open|>think<|sep|>",
        end="<|close|>think<|sep|>",
        # The markup that closes the turn stands where another message's header could.
        content_starts=("<|open|>response<|sep|>", "<|close|>message<|sep|>"),
        content_ends=("<|close|>response<|sep|>",),
    ),
)
