"""Answers decoders' queries from rows of logits."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from berth.inference.executors.cpu import _kernels
from berth.inference.step import Candidates, Filters, Mask, Query

Floats = NDArray[np.float32]


def select(instruction_set: str, rows: list[Floats], queries: Sequence[Query]) -> list[Candidates]:
    """`rows[i]` is read for `queries[i]` and left as it is: queries may share a row."""
    rows = [_masked(r, q.mask) if q.mask else r for r, q in zip(rows, queries, strict=True)]
    # Without filters, the pass that normalises a row also finds its candidates.
    counts = [max(q.alternatives, 0 if q.filters or q.draw else q.count) for q in queries]
    normalisers, best = _rank(instruction_set, rows, counts)
    chosen = [ids[: query.count] for ids, query in zip(best, queries, strict=True)]

    filtered = rows.copy()
    for i, query in enumerate(queries):
        if query.filters:
            filtered[i] = rows[i] - (normalisers[i] if query.filter_logprobs else np.float32(0))
            apply_filters(filtered[i], query.filters)

    if ranked := [i for i, query in enumerate(queries) if query.filters and not query.draw]:
        _, found = _rank(
            instruction_set, [filtered[i] for i in ranked], [queries[i].count for i in ranked]
        )
        for i, ids in zip(ranked, found, strict=True):
            chosen[i] = ids

    if drawn := [i for i, query in enumerate(queries) if query.draw]:
        tokens = np.empty(len(drawn), np.int32)
        settings = np.array([queries[i].draw for i in drawn], np.float64).ravel()
        _kernels.sample(instruction_set, tokens, [filtered[i] for i in drawn], settings)
        for place, i in enumerate(drawn):
            chosen[i] = tokens[place : place + 1]

    answers = []
    for i, query in enumerate(queries):
        row, normaliser = rows[i], normalisers[i]
        if not math.isfinite(normaliser):
            answers.append(Candidates([], [], [], []))
            continue
        ids = _found(chosen[i])
        logprobs = (row[ids] - normaliser).tolist()
        scores = filtered[i][ids].tolist() if query.filters else logprobs
        alternatives = []
        if query.alternatives:
            top = _found(best[i][: query.alternatives])
            alternatives = list(zip(top.tolist(), (row[top] - normaliser).tolist(), strict=True))
        reported = (row[_ids(query.reported)] - normaliser).tolist() if query.reported else ()
        answers.append(Candidates(ids.tolist(), logprobs, scores, alternatives, reported))
    return answers


def _masked(logits: Floats, mask: Mask) -> Floats:
    row = logits.copy()
    row[_ids(mask.banned)] = -np.inf
    for start, end in mask.banned_ranges:
        row[start:end] = -np.inf
    if (first := mask.favoured_from) and (peak := row[first:].max()) > -np.inf:
        together = peak + np.log(np.exp(row[first:] - peak).sum())
        if together > row[:first].max():
            row[:first] = -np.inf
    return row


def apply_filters(scores: Floats, filters: Filters) -> None:
    if filters.biased:
        scores[_ids(filters.biased)] += np.asarray(filters.biases, np.float32)
    if filters.repetition_penalty != 1:
        seen = np.concatenate([_ids(filters.prompt), _ids(filters.output)])
        values, penalty = scores[seen], filters.repetition_penalty
        scores[seen] = np.where(values < 0, values * penalty, values / penalty)
    if filters.presence_penalty or filters.frequency_penalty:
        tokens, counts = np.unique(_ids(filters.output), return_counts=True)
        scores[tokens] -= filters.presence_penalty + filters.frequency_penalty * counts
    scores[_ids(filters.banned)] = -np.inf
    if filters.allowed:
        bits = np.frombuffer(filters.allowed, np.uint8)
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
