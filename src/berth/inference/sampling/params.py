"""How one answer is decoded, with every default already filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from berth.inference.sampling.grammar_state import GrammarState


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    min_tokens: int = 0
    choices: int = 1
    stop: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()
    stream: bool = False
    top_logprobs: int | None = None  # None for no log-probabilities at all

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    guide: GrammarState | None = None  # at the start of the answer's grammar

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int = 0

    num_beams: int | None = None  # 1 is greedy decoding that reports a score
    length_penalty: float = 1
    early_stopping: bool | Literal["never"] = False

    @property
    def width(self) -> int:
        """The most sequences alive at once."""
        return self.num_beams or self.choices

    @property
    def searches(self) -> bool:
        return self.num_beams is not None and self.num_beams > 1
