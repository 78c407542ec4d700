"""What a model's replica needs. Its port and key are bound later, at launch."""

from dataclasses import dataclass

from berth.settings.runtime import Precision


@dataclass(frozen=True)
class ReplicaPlan:
    precision: Precision
    threads: int
    context: int
    kv_tokens: int
    reasons: tuple[str, ...]  # a sentence for each choice that the user did not make
