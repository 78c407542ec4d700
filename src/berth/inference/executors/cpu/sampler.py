"""Answers decoders' queries from rows of logits."""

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

Floats = NDArray[np.float32]


def sample_tokens(
    instruction_set: str, rows: list[Floats], queries: Sequence[SamplingMetadata]
) -> list[SamplerOutput]:
    """`rows[i]` is read for `queries[i]` and left as it is: queries may share a row."""
    rows = [_masked(r, q.mask) if q.mask else r for r, q in zip(rows, queries, strict=True)]
    # Without filters, the pass that normalises a row also finds its candidates.
    counts = [
        max(q.num_top_logprobs, 0 if q.filters or q.random_sample else q.num_candidates)
        for q in queries
    ]
    normalisers, best = _rank(instruction_set, rows, counts)
    chosen = [ids[: query.num_candidates] for ids, query in zip(best, queries, strict=True)]

    filtered = rows.copy()
    for i, query in enumerate(queries):
        if query.filters:
            filtered[i] = rows[i] - (normalisers[i] if query.filter_logprobs else np.float32(0))
            apply_filters(filtered[i], query.filters)

    if ranked := [
        i for i, query in enumerate(queries) if query.filters and not query.random_sample
    ]:
        _, found = _rank(
            instruction_set,
            [filtered[i] for i in ranked],
            [queries[i].num_candidates for i in ranked],
        )
        for i, ids in zip(ranked, found, strict=True):
            chosen[i] = ids

    if drawn := [i for i, query in enumerate(queries) if query.random_sample]:
        tokens = np.empty(len(drawn), np.int32)
        settings = np.array([queries[i].random_sample for i in drawn], np.float64).ravel()
        _kernels.sample(instruction_set, tokens, [filtered[i] for i in drawn], settings)
        for place, i in enumerate(drawn):
            chosen[i] = tokens[place : place + 1]

    answers = []
    for i, query in enumerate(queries):
        row, normaliser = rows[i], normalisers[i]
        if not math.isfinite(normaliser):
            answers.append(SamplerOutput([], [], [], []))
            continue
        ids = _found(chosen[i])
        logprobs = (row[ids] - normaliser).tolist()
        scores = filtered[i][ids].tolist() if query.filters else logprobs
        alternatives = []
        if query.num_top_logprobs:
            top = _found(best[i][: query.num_top_logprobs])
            alternatives = list(zip(top.tolist(), (row[top] - normaliser).tolist(), strict=True))
        reported = (
            (row[_ids(query.logprob_token_ids)] - normaliser).tolist()
            if query.logprob_token_ids
            else ()
        )
        answers.append(SamplerOutput(ids.tolist(), logprobs, scores, alternatives, reported))
    return answers


def _masked(logits: Floats, mask: SuppressionMask) -> Floats:
    row = logits.copy()
    row[_ids(mask.banned_token_ids)] = -np.inf
    for start, end in mask.banned_ranges:
        row[start:end] = -np.inf
    if (first := mask.favored_from) and (peak := row[first:].max()) > -np.inf:
        together = peak + np.log(np.exp(row[first:] - peak).sum())
        if together > row[:first].max():
            row[:first] = -np.inf
    return row


def apply_filters(scores: Floats, filters: LogitsFilters) -> None:
    if filters.bias_token_ids:
        scores[_ids(filters.bias_token_ids)] += np.asarray(filters.bias_values, np.float32)
    if filters.repetition_penalty != 1:
        seen = np.concatenate([_ids(filters.prompt_token_ids), _ids(filters.output_token_ids)])
        values, penalty = scores[seen], filters.repetition_penalty
        scores[seen] = np.where(values < 0, values * penalty, values / penalty)
    if filters.presence_penalty or filters.frequency_penalty:
        tokens, counts = np.unique(_ids(filters.output_token_ids), return_counts=True)
        scores[tokens] -= filters.presence_penalty + filters.frequency_penalty * counts
    scores[_ids(filters.banned_token_ids)] = -np.inf
    if filters.grammar_bitmask:
        bits = np.frombuffer(filters.grammar_bitmask, np.uint8)
        banned = np.unpackbits(~bits, count=len(scores), bitorder="little").view(bool)
        np.putmask(scores, banned, -np.inf)


def _rank(
    instruction_set: str, rows: list[Floats], counts: list[int]
) -> tuple[Floats, list[NDArray[np.int32]]]:
    normalisers = np.empty(len(rows), np.float32)
    best = [np.empty(count, np.int32) for count in counts]
    _kernels.rank(instruction_set, normalisers, best, rows)
    return normalisers, best


def _ids(tokens: Sequence[int]) -> NDArray[np.int32]:
    return np.asarray(tokens, np.int32)


def _found(ids: NDArray[np.int32]) -> NDArray[np.int32]:
    """The kernels pad with -1 when too few scores are finite."""
    return ids if ids[-1] >= 0 else ids[ids >= 0]
