"""Answers decoders' queries on the device. All that the host needs comes back in one transfer."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from berth.inference.executor_interface import RandomSample, SamplerOutput, SamplingMetadata
from berth.inference.executors.torch.logits_processing import apply_filters, apply_masks, upload

_LEAST_TEMPERATURE = 1e-30  # that float32 can divide by


def sample_tokens(
    logits: Tensor,
    queries: Sequence[tuple[int, SamplingMetadata]],
    alignments: Mapping[int, Tensor],
) -> list[SamplerOutput]:
    """Each query comes with its row of `logits`. `alignments` are by a query's index."""
    asked, size = [query for _, query in queries], logits.shape[1]
    rows = logits.index_select(0, upload([row for row, _ in queries], logits)).float()
    if any(masks := [query.mask for query in asked]):
        apply_masks(rows, masks)
    normalisers = rows.logsumexp(1, keepdim=True)
    filtered = rows
    if any(filters := [query.filters for query in asked]):
        first = [bool(query.filters and query.filter_logprobs) for query in asked]
        filtered = rows - normalisers * upload(first, rows, np.float32)[:, None]
        apply_filters(filtered, filters)

    tokens = filtered.topk(min(size, max(query.num_candidates for query in asked))).indices
    if drawn := {i: query.random_sample for i, query in enumerate(asked) if query.random_sample}:
        which = upload(list(drawn), rows)
        tokens[:, 0].index_copy_(0, which, _draw(filtered[which], list(drawn.values())))
    best = rows.topk(min(size, max(query.num_top_logprobs for query in asked)))
    reported = [
        i * size + token for i, query in enumerate(asked) for token in query.logprob_token_ids
    ]
    fetched = _fetch(
        normalisers,
        tokens,
        rows.gather(1, tokens) - normalisers,
        filtered.gather(1, tokens),
        best.indices,
        best.values - normalisers,
        rows.view(-1)[upload(reported, rows)],
        *alignments.values(),
    )
    answers = _answers(asked, *fetched[:7])
    for index, alignment in zip(alignments, fetched[7:], strict=True):
        answers[index].alignment = alignment
    return answers


def _draw(scores: Tensor, draws: Sequence[RandomSample]) -> Tensor:
    """As on a CPU: each limit is on a score's gap below the best, so ties stay together, and the
    cumulative distribution is inverted in token order."""
    size = scores.shape[1]
    settings = [
        (max(d.temperature, _LEAST_TEMPERATURE), d.top_p, d.min_p, d.uniform) for d in draws
    ]
    temperature, top_p, min_p, uniform = upload(settings, scores, np.float32).T[:, :, None]
    gaps = scores.amax(1, keepdim=True) - scores
    weights = (gaps / -temperature).exp()
    kept = weights >= min_p
    if any(0 < draw.top_k < size or draw.top_p < 1 for draw in draws):
        ordered = gaps.sort(1).values
        places = [draw.top_k - 1 if 0 < draw.top_k < size else size - 1 for draw in draws]
        limit = ordered.gather(1, upload(places, scores)[:, None])
        mass = ((ordered / -temperature).exp() * (ordered <= limit)).cumsum(1)
        enough = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=size - 1)
        kept &= gaps <= torch.where(top_p < 1, limit.minimum(ordered.gather(1, enough)), limit)
    weights *= kept
    cumulative, possible = weights.cumsum(1), weights > 0
    # Rounding may put a draw past the end, or on a token with no weight.
    reached = possible & (cumulative > uniform * cumulative[:, -1:])
    return torch.where(reached.any(1), reached.byte().argmax(1), gaps.argmin(1))


def _fetch(*tensors: Tensor) -> list[Any]:
    """As float32, which holds a token's number exactly."""
    flat = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu().numpy()
    parts = np.split(flat, list(accumulate(tensor.numel() for tensor in tensors))[:-1])
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _answers(queries: Sequence[SamplingMetadata], *fetched: Any) -> list[SamplerOutput]:
    normalisers, tokens, logprobs, scores, best, best_logprobs, reported = fetched
    finite = np.isfinite(scores).sum(1).tolist()  # those that are not come last
    tokens, logprobs, scores = tokens.astype(int).tolist(), logprobs.tolist(), scores.tolist()
    answers, start = [], 0
    for i, query in enumerate(queries):
        normaliser, end = float(normalisers[i, 0]), start + len(query.logprob_token_ids)
        if not math.isfinite(normaliser):
            answers.append(SamplerOutput([], [], [], []))
        else:
            count = min(finite[i], 1 if query.random_sample else query.num_candidates)
            pairs = zip(best[i, : query.num_top_logprobs], best_logprobs[i], strict=False)
            answers.append(
                SamplerOutput(
                    tokens[i][:count],
                    logprobs[i][:count],
                    (scores if query.filters else logprobs)[i][:count],
                    [(int(token), float(value)) for token, value in pairs if value > -math.inf],
                    (reported[start:end] - normaliser).tolist() if query.logprob_token_ids else (),
                )
            )
        start = end
    return answers
