"""Drafts with a checkpoint's own head for multi-token prediction (MTP)."""

import math
from collections.abc import Sequence
from typing import Any

from berth.inference.core.block_pool import BlockPool
from berth.inference.core.scheduler_request import ScheduledRequest
from berth.inference.core.speculation.proposer import Draft, DraftToken, Proposer
from berth.inference.executor_interface import (
    DraftHeadExecutor,
    ForwardBatch,
    KVCacheMetadata,
    KVCacheSpec,
)
from berth.protocol.engine_limits import BLOCK_SIZE, count_blocks

_POOL = KVCacheSpec()


class HeadProposer(Proposer):
    """The `Proposer` that continues from the hidden states of the target's latest step.

    The head has cached all that the target has computed. Each call runs it on the few tokens after
    those, drafts included, so it can return any block that it borrows before the call ends.
    """

    def __init__(self, head: DraftHeadExecutor, pool: BlockPool, max_num_tokens: int) -> None:
        self._head, self._pool, self._max_num_tokens = head, pool, max_num_tokens
        # By request, the hidden state before each uncomputed token. The head adds those of drafts.
        self._hidden_states: dict[int, list[Any]] = {}

    def observe(self, batch: ForwardBatch, scheduled: Sequence[ScheduledRequest]) -> None:
        self._hidden_states = {}
        for each in scheduled:
            seq, *others = each.request.sequences
            # A finished request has nothing computed.
            if others or len(each.chunks) > 1 or not (each.needs_logits and seq.num_computed):
                continue
            logits_row = batch.logits_indices[each.first_logits_row]
            row = logits_row + seq.num_computed - 1 - batch.positions[logits_row]
            self._head.roll_back(seq.block_tables[_POOL][-1], row)
            rows = range(row, row + seq.num_uncomputed)
            self._hidden_states[each.request.id] = [*map(self._head.get_hidden_state, rows)]

    def propose(self, drafts: Sequence[Draft]) -> list[DraftToken | None]:
        batch = ForwardBatch({_POOL: KVCacheMetadata()})
        hidden_states: list[Any] = []
        borrowed: list[int] = []
        added = [each for each in drafts if self._add(each, batch, hidden_states, borrowed)]
        for block in reversed(borrowed):  # Nothing else allocates before the head has run.
            self._pool.release(block)
        tokens: dict[Draft, DraftToken] = {}
        if added:
            rows = [(row, draft.metadata) for row, draft in enumerate(added)]
            results = self._head.execute_head(batch, hidden_states, rows)
            for draft, output, hidden_state in zip(added, *results, strict=True):
                self._hidden_states[draft.request.id].append(hidden_state)
                if output.token_ids:
                    tokens[draft] = DraftToken(output.token_ids[0], math.exp(output.logprobs[0]))
        return [tokens.get(draft) for draft in drafts]

    def _add(
        self, draft: Draft, batch: ForwardBatch, hidden_states: list[Any], borrowed: list[int]
    ) -> bool:
        """Add a draft's uncomputed tokens to the head's batch, and return whether that could be."""
        (seq,), first_row = draft.request.sequences, len(batch.input_ids)
        token_ids = seq.token_ids[seq.num_computed :] + draft.token_ids
        positions = range(seq.num_computed, seq.num_computed + len(token_ids))
        num_new_blocks = count_blocks(positions.stop) - count_blocks(positions.start)
        own_states = self._hidden_states.get(draft.request.id, [])
        del own_states[len(token_ids) :]
        if (
            len(own_states) < len(token_ids)
            or num_new_blocks > self._pool.num_free_blocks
            or first_row + len(token_ids) > self._max_num_tokens
        ):
            return False
        new_blocks = [self._pool.allocate() for _ in range(num_new_blocks)]
        borrowed += new_blocks
        table, metadata = seq.block_tables[_POOL] + new_blocks, batch.kv_metadata[_POOL]
        metadata.slot_mapping += [
            table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
            for position in positions
        ]
        metadata.table_starts += [len(metadata.block_tables)] * len(token_ids)
        metadata.block_tables += table
        batch.input_ids += token_ids
        batch.positions += positions
        batch.request_start_per_token += [first_row] * len(token_ids)
        batch.logits_indices.append(len(batch.input_ids) - 1)
        hidden_states += own_states
        return True
