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
    instruction_set: str, rows: list[Floats], queries: Sequence[SamplingMetadata]
) -> list[SamplerOutput]:
    """Answer `queries[i]` from `rows[i]`. No row is modified, since queries may share one."""
    rows = [_apply_mask(r, q.mask) if q.mask else r for r, q in zip(rows, queries, strict=True)]
    # With no filters and no random sample, the pass that normalizes a row finds its candidates too.
    counts = [
        max(q.num_top_logprobs, 0 if q.filters or q.random_sample else q.num_candidates)
        for q in queries
    ]
    log_sums, top_ids = _top_k(instruction_set, rows, counts)
    chosen = [ids[: query.num_candidates] for ids, query in zip(top_ids, queries, strict=True)]

    filtered = rows.copy()
    for i, query in enumerate(queries):
        if query.filters:
            filtered[i] = rows[i] - (log_sums[i] if query.filter_logprobs else np.float32(0))
            _apply_filters(filtered[i], query.filters)

    if ranked := [i for i, q in enumerate(queries) if q.filters and not q.random_sample]:
        counts = [queries[i].num_candidates for i in ranked]
        _, filtered_top_ids = _top_k(instruction_set, [filtered[i] for i in ranked], counts)
        for i, ids in zip(ranked, filtered_top_ids, strict=True):
            chosen[i] = ids

    if sampled := [i for i, query in enumerate(queries) if query.random_sample]:
        tokens = np.empty(len(sampled), np.int32)
        settings = np.array([queries[i].random_sample for i in sampled], np.float64).ravel()
        _kernels.sample(instruction_set, tokens, [filtered[i] for i in sampled], settings)
        for slot, i in enumerate(sampled):
            chosen[i] = tokens[slot : slot + 1]

    outputs = []
    for i, query in enumerate(queries):
        row, log_sum = rows[i], log_sums[i]
        if not math.isfinite(log_sum):
            outputs.append(SamplerOutput([], [], [], []))
            continue
        ids = _drop_padding(chosen[i])
        logprobs = (row[ids] - log_sum).tolist()
        scores = filtered[i][ids].tolist() if query.filters else logprobs
        output = SamplerOutput(ids.tolist(), logprobs, scores, [])
        if query.num_top_logprobs:
            top = _drop_padding(top_ids[i][: query.num_top_logprobs])
            output.top_logprobs += zip(top.tolist(), (row[top] - log_sum).tolist(), strict=True)
        if query.logprob_token_ids:
            output.requested_logprobs = (row[_as_ids(query.logprob_token_ids)] - log_sum).tolist()
        outputs.append(output)
    return outputs


def _apply_mask(logits: Floats, mask: SuppressionMask) -> Floats:
    row = logits.copy()
    row[_as_ids(mask.banned_token_ids)] = -np.inf
    for start, end in mask.banned_ranges:
        row[start:end] = -np.inf
    if (first := mask.favored_from) and (peak := row[first:].max()) > -np.inf:
        favored_log_sum = peak + np.log(np.exp(row[first:] - peak).sum())
        if favored_log_sum > row[:first].max():
            row[:first] = -np.inf
    return row


def _apply_filters(scores: Floats, filters: LogitsFilters) -> None:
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
    scores[_as_ids(filters.banned_token_ids)] = -np.inf
    if filters.grammar_bitmask:
        bits = np.frombuffer(filters.grammar_bitmask, np.uint8)
        banned = np.unpackbits(~bits, count=len(scores), bitorder="little").view(bool)
        np.putmask(scores, banned, -np.inf)


def _top_k(
    instruction_set: str, rows: list[Floats], counts: list[int]
) -> tuple[Floats, list[NDArray[np.int32]]]:
    """Return each row's log-sum-exp, and the ids of its `counts[i]` highest scores."""
    log_sums = np.empty(len(rows), np.float32)
    top_ids = [np.empty(count, np.int32) for count in counts]
    _kernels.top_k(instruction_set, log_sums, top_ids, rows)
    return log_sums, top_ids


def _as_ids(token_ids: Sequence[int]) -> NDArray[np.int32]:
    return np.asarray(token_ids, np.int32)


def _drop_padding(ids: NDArray[np.int32]) -> NDArray[np.int32]:
    """Drop the -1 that the kernels pad with when too few scores are finite."""
    return ids if ids[-1] >= 0 else ids[ids >= 0]
