"""What a draft model adds to a built-in replica: its memory, its flags and a line in the plan."""

from dataclasses import dataclass
from typing import Self

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.settings import DeploymentConfig
from berth.engines.base import CachePool
from berth.engines.builtin import pools, weights
from berth.errors import InputError
from berth.models import registry
from berth.protocol.engine_limits import DRAFT_KV_TOKENS, DRAFT_STATE_SLOTS
from berth.utils.units import format_file_size


@dataclass(frozen=True)
class DraftPlan:
    """A draft model on the CPU kernels. Its pools have a fixed size, whatever the context."""

    checkpoint: Checkpoint
    precision: str
    weights_bytes: int
    pool: CachePool

    @classmethod
    def build(cls, draft: Checkpoint, config: DeploymentConfig, head_padding: int) -> Self:
        if reason := registry.unsupported_reason(draft):
            raise InputError(
                f"The built-in engine cannot run the draft model {draft.name}, because {reason}. "
                "Give --draft another model, or leave the option out.",
                code="incompatible_draft",
            )
        default = "stored" if weights.is_prequantized(draft) else "int8"
        precision, sizes = config.draft_precision or default, weights.trace_sizes(draft)
        token_bytes = sum(
            pools.count_token_bytes(s, "float16", head_padding) for s in sizes.kv_caches
        )
        state_values = sum(pools.count_state_values(spec, head_padding) for spec in sizes.states)
        size_bytes = DRAFT_KV_TOKENS * token_bytes + 4 * DRAFT_STATE_SLOTS * state_values
        pool = CachePool("draft_model", DRAFT_KV_TOKENS, "tokens", size_bytes)
        return cls(draft, precision, weights.count_weights_bytes(draft, precision), pool)

    def explain(self) -> str:
        return (
            f"The draft model {self.checkpoint.name} proposes tokens wherever that is measured to "
            f"be faster. The memory includes its weights ({self.precision}, "
            f"{format_file_size(self.weights_bytes)}) and its cache "
            f"({format_file_size(self.pool.size_bytes)})."
        )
