"""Turns rows of logits into tokens and log-probabilities, on the CPU."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from berth.inference.executor_interface import (
    LogitsFilters,
    SamplerOutput,
    SamplingMetadata,
    SuppressionMask,
)
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.loader import Floats


def sample_tokens(
    instruction_set: str, rows: list[Floats], metadata: Sequence[SamplingMetadata]
) -> list[SamplerOutput]:
    """Sample from each row as its metadata says. No row is modified, since one may appear twice."""
    rows = [_apply_mask(r, m.mask) if m.mask else r for r, m in zip(rows, metadata, strict=True)]
    # Greedy decoding is top-1 from this call, which also returns each row's log-sum-exp. A row with
    # filters or random sampling gets its tokens from one of the later calls instead.
    num_top_ids = [
        max(m.num_top_logprobs, 0 if m.filters or m.random_sample else m.num_candidates)
        for m in metadata
    ]
    logsumexp = np.empty(len(rows), np.float32)
    top_ids = _top_k(instruction_set, rows, num_top_ids, logsumexp)
    candidate_ids = [ids[: m.num_candidates] for ids, m in zip(top_ids, metadata, strict=True)]

    filtered = _filter_rows(rows, metadata, logsumexp)
    filtered_greedy_rows = [i for i, m in enumerate(metadata) if m.filters and not m.random_sample]
    if filtered_greedy_rows:
        greedy_scores = [filtered[i] for i in filtered_greedy_rows]
        num_top_ids = [metadata[i].num_candidates for i in filtered_greedy_rows]
        best_ids = _top_k(instruction_set, greedy_scores, num_top_ids)
        for i, best in zip(filtered_greedy_rows, best_ids, strict=True):
            candidate_ids[i] = best

    if random_rows := [i for i, m in enumerate(metadata) if m.random_sample]:
        sampled_ids = np.empty(len(random_rows), np.int32)
        settings = np.array([metadata[i].random_sample for i in random_rows], np.float64).ravel()
        _kernels.sample(instruction_set, sampled_ids, [filtered[i] for i in random_rows], settings)
        for index, i in enumerate(random_rows):
            candidate_ids[i] = sampled_ids[index : index + 1]

    outputs = []
    for i, m in enumerate(metadata):
        row, row_lse = rows[i], logsumexp[i]
        if not math.isfinite(row_lse):
            outputs.append(SamplerOutput([], [], [], []))
            continue
        ids = _list_ids(candidate_ids[i]) if m.scored_token_id is None else [m.scored_token_id]
        logprobs = _take(row, ids, row_lse)
        scores = _take(filtered[i], ids, np.float32(0)) if m.filters else logprobs
        output = SamplerOutput(ids, logprobs, scores, [])
        if m.scored_token_id is not None:
            output.rank = int(np.count_nonzero(row >= row[ids[0]]))
        if m.num_top_logprobs:
            top = _list_ids(top_ids[i][: m.num_top_logprobs])
            output.top_logprobs += zip(top, _take(row, top, row_lse), strict=True)
        if m.logprob_token_ids:
            output.requested_logprobs = (row[_as_ids(m.logprob_token_ids)] - row_lse).tolist()
        outputs.append(output)
    return outputs


def _apply_mask(logits: Floats, mask: SuppressionMask) -> Floats:
    row = logits.copy()
    row[_as_ids(mask.banned_token_ids)] = -np.inf
    for start, end in mask.banned_ranges:
        row[start:end] = -np.inf
    if (first := mask.favored_from) and (peak := row[first:].max()) > -np.inf:
        favored_logsumexp = peak + np.log(np.exp(row[first:] - peak).sum())
        if favored_logsumexp > row[:first].max():
            row[:first] = -np.inf
    return row


def _filter_rows(
    rows: list[Floats], metadata: Sequence[SamplingMetadata], logsumexp: Floats
) -> list[Floats]:
    """Return the rows after their filters. What touches a whole row runs in C, on all threads."""
    filters = {i: m.filters for i, m in enumerate(metadata) if m.filters}
    if not filters:
        return rows
    offsets = [logsumexp[i] if metadata[i].apply_filters_to_logprobs else 0 for i in filters]
    bitmasks = [each.grammar_bitmask or b"" for each in filters.values()]
    copies, filtered = np.empty((len(filters), len(rows[0])), np.float32), rows.copy()
    _kernels.copy_logits(
        copies, [rows[i] for i in filters], np.array(offsets, np.float32), bitmasks
    )
    for (i, each), scores in zip(filters.items(), copies, strict=True):
        _apply_sparse_filters(scores, each)
        filtered[i] = scores
    return filtered


def _apply_sparse_filters(scores: Floats, filters: LogitsFilters) -> None:
    if filters.bias_token_ids:
        scores[_as_ids(filters.bias_token_ids)] += np.asarray(filters.bias_values, np.float32)
    if (penalty := filters.repetition_penalty) != 1:
        prompt, output = _as_ids(filters.prompt_token_ids), _as_ids(filters.output_token_ids)
        seen = np.concatenate([prompt, output])
        values = scores[seen]
        scores[seen] = np.where(values < 0, values * penalty, values / penalty)
    if filters.presence_penalty or filters.frequency_penalty:
        tokens, counts = np.unique(_as_ids(filters.output_token_ids), return_counts=True)
        scores[tokens] -= filters.presence_penalty + filters.frequency_penalty * counts
    if filters.banned_token_ids:
        scores[_as_ids(filters.banned_token_ids)] = -np.inf


def _top_k(
    instruction_set: str, rows: list[Floats], counts: list[int], logsumexp: Floats | None = None
) -> list[NDArray[np.int32]]:
    """Return the ids of each row's `counts[i]` highest scores, and fill in any `logsumexp`."""
    top_ids = [np.empty(count, np.int32) for count in counts]
    _kernels.top_k(instruction_set, logsumexp, top_ids, rows)
    return top_ids


def _as_ids(token_ids: Sequence[int]) -> NDArray[np.int32]:
    return np.asarray(token_ids, np.int32)


def _list_ids(ids: NDArray[np.int32]) -> list[int]:
    """Drop the -1 that the kernels pad with when too few scores are finite."""
    return [token_id for token_id in ids.tolist() if token_id >= 0]


def _take(row: Floats, ids: list[int], offset: np.float32) -> list[float]:
    """Return `row[ids] - offset`.

    A forward pass leaves none of NumPy's code in the CPU's caches, and scalars need far less of it.
    """
    if len(ids) == 1:
        return [float(row[ids[0]] - offset)]
    values: list[float] = (row[_as_ids(ids)] - offset).tolist()
    return values
