"""Turns logits into tokens on the device. All that the host needs comes back in one transfer."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from berth.inference.executor_interface import RandomSample, SamplerOutput, SamplingMetadata
from berth.inference.executors.torch.logits_processing import apply_filters, apply_masks, upload

_MIN_TEMPERATURE = 1e-30  # float32 can still divide by this


def sample_tokens(
    logits: Tensor,
    indexed_queries: Sequence[tuple[int, SamplingMetadata]],
    alignments: Mapping[int, Tensor],
) -> list[SamplerOutput]:
    """Answer each query from its row of `logits`.

    `alignments` maps a query's index to scores, which are fetched in the same transfer.
    """
    queries, vocab_size = [query for _, query in indexed_queries], logits.shape[1]
    rows = logits.index_select(0, upload([row for row, _ in indexed_queries], logits)).float()
    if any(masks := [query.mask for query in queries]):
        apply_masks(rows, masks)
    log_sums = rows.logsumexp(1, keepdim=True)
    filtered = rows
    if any(filters := [query.filters for query in queries]):
        normalize_first = [bool(query.filters and query.filter_logprobs) for query in queries]
        filtered = rows - log_sums * upload(normalize_first, rows, np.float32)[:, None]
        apply_filters(filtered, filters)

    token_ids = filtered.topk(min(vocab_size, max(q.num_candidates for q in queries))).indices
    if samples := {i: q.random_sample for i, q in enumerate(queries) if q.random_sample}:
        indices = upload(list(samples), rows)
        token_ids[:, 0].index_copy_(0, indices, _sample(filtered[indices], list(samples.values())))
    top = rows.topk(min(vocab_size, max(query.num_top_logprobs for query in queries)))
    requested = [i * vocab_size + id_ for i, q in enumerate(queries) for id_ in q.logprob_token_ids]
    results = (
        log_sums,
        token_ids,
        rows.gather(1, token_ids) - log_sums,
        filtered.gather(1, token_ids),
        top.indices,
        top.values - log_sums,
        rows.view(-1)[upload(requested, rows)],
    )
    fetched = _copy_to_host(*results, *alignments.values())
    outputs = _build_outputs(queries, *fetched[: len(results)])
    for index, alignment in zip(alignments, fetched[len(results) :], strict=True):
        outputs[index].alignment = alignment
    return outputs


def _sample(scores: Tensor, samples: Sequence[RandomSample]) -> Tensor:
    """Sample a token from each row, by the same method as the C kernel.

    Top-k, top-p and min-p each limit a score's gap below the best, so that ties stay together.
    The cumulative distribution of the remaining tokens is then inverted in token order.
    """
    size = scores.shape[1]
    settings = [
        (max(s.temperature, _MIN_TEMPERATURE), s.top_p, s.min_p, s.uniform) for s in samples
    ]
    temperature, top_p, min_p, uniform = upload(settings, scores, np.float32).T[:, :, None]
    gaps = scores.amax(1, keepdim=True) - scores
    weights = (gaps / -temperature).exp()
    is_kept = weights >= min_p
    if any(0 < sample.top_k < size or sample.top_p < 1 for sample in samples):
        sorted_gaps = gaps.sort(1).values
        top_k_index = [s.top_k - 1 if 0 < s.top_k < size else size - 1 for s in samples]
        limit = sorted_gaps.gather(1, upload(top_k_index, scores)[:, None])
        mass = ((sorted_gaps / -temperature).exp() * (sorted_gaps <= limit)).cumsum(1)
        top_p_index = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=size - 1)
        top_p_limit = limit.minimum(sorted_gaps.gather(1, top_p_index))
        is_kept &= gaps <= torch.where(top_p < 1, top_p_limit, limit)
    weights *= is_kept
    cumulative = weights.cumsum(1)
    # Rounding may put the uniform value past the end, or on a token with no weight.
    is_reached = (weights > 0) & (cumulative > uniform * cumulative[:, -1:])
    return torch.where(is_reached.any(1), is_reached.byte().argmax(1), gaps.argmin(1))


def _copy_to_host(*tensors: Tensor) -> list[Any]:
    """Copy tensors in a single transfer, as float32, which holds a token id exactly."""
    flat = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu().numpy()
    parts = np.split(flat, list(accumulate(tensor.numel() for tensor in tensors))[:-1])
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _build_outputs(queries: Sequence[SamplingMetadata], *results: Any) -> list[SamplerOutput]:
    log_sums, token_ids, logprobs, scores, top_ids, top_logprobs, requested_logits = results
    num_finite = np.isfinite(scores).sum(1).tolist()  # the finite scores come first
    token_ids, logprobs, scores = token_ids.astype(int).tolist(), logprobs.tolist(), scores.tolist()
    outputs, end = [], 0
    for i, query in enumerate(queries):
        log_sum, start, end = float(log_sums[i, 0]), end, end + len(query.logprob_token_ids)
        if not math.isfinite(log_sum):
            outputs.append(SamplerOutput([], [], [], []))
            continue
        count = min(num_finite[i], 1 if query.random_sample else query.num_candidates)
        top = zip(top_ids[i, : query.num_top_logprobs], top_logprobs[i], strict=False)
        outputs.append(
            SamplerOutput(
                token_ids[i][:count],
                logprobs[i][:count],
                (scores if query.filters else logprobs)[i][:count],
                [(int(token), float(logprob)) for token, logprob in top if logprob > -math.inf],
                (requested_logits[start:end] - log_sum).tolist() if end > start else (),
            )
        )
    return outputs
