"""The memory that a checkpoint's own head for multi-token prediction (MTP) adds to its model."""

from dataclasses import dataclass, replace
from functools import lru_cache

from berth.checkpoints.checkpoint import Checkpoint
from berth.engines.builtin import weights
from berth.models.registry import build_model_definition
from berth.models.tracing import ModelSizes, compute_model_sizes
from berth.protocol.engine_limits import CPU_MAX_NUM_BATCHED_TOKENS, count_blocks


@dataclass(frozen=True)
class DraftHeadSizes:
    """The sizes of a head on the CPU kernels.

    Attributes:
        checkpoint: The checkpoint, with the head's stored types in place of the model's.
        own: The head's weights, without the vocabulary matrices that it shares.
        with_model: The sizes of the two together. The head has one more layer of KV cache.
    """

    checkpoint: Checkpoint
    own: ModelSizes
    with_model: ModelSizes

    def count_weights_bytes(self, precision: str) -> int:
        return weights.count_loaded_bytes(self.checkpoint, self.own, precision)

    def count_hidden_state_bytes(self, kv_tokens: int) -> int:
        """Count a hidden state for each block of the KV cache, and two for each token of a step."""
        num_rows = count_blocks(kv_tokens) + 2 * CPU_MAX_NUM_BATCHED_TOKENS
        return 4 * num_rows * self.with_model.hidden_size


@lru_cache(maxsize=64)
def find_draft_head(checkpoint: Checkpoint) -> DraftHeadSizes | None:
    """Return the head's sizes, if the family has one and the headers list its weights.

    The config is not asked, since many fine-tunes and quantized copies name a head that they lack.
    """
    types = checkpoint.draft_types
    if not types or not all(each.scheme for each in types):
        return None
    model = build_model_definition(checkpoint)
    if not (head := model.build_draft_head()):
        return None
    alone, both = weights.trace_sizes(checkpoint), compute_model_sizes(model, head)
    num_parameters = both.num_parameters - alone.num_parameters
    # This rules out a few leftover tensors. The engine checks each one, and can run without a head.
    if 2 * sum(each.num_weights for each in types) < num_parameters:
        return None
    own = ModelSizes(num_parameters, matrices=both.matrices[len(alone.matrices) :])
    return DraftHeadSizes(replace(checkpoint, stored_types=types), own, both)
