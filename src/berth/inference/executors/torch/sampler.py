"""Turns logits into tokens on the device. All that the host needs comes back in one transfer."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from berth.inference.executor_interface import (
    RandomSamplingParams,
    SamplerOutput,
    SamplingMetadata,
    SamplingRow,
)
from berth.inference.executors.torch.logits_processing import apply_filters, apply_masks, upload

_MIN_TEMPERATURE = 1e-30  # float32 can still divide by this
_SCORING_PIECE_ROWS = 128  # Scoring makes float32 copies of only this many rows at once.


def sample_tokens(
    logits: Tensor, sampling_rows: Sequence[SamplingRow], alignments: Mapping[int, Tensor]
) -> list[SamplerOutput]:
    """Return one output for each entry of `sampling_rows`, from its row of `logits`.

    `alignments` maps an entry's index to scores, which are fetched in the same transfer.
    """
    metadata, vocab_size = [m for _, m in sampling_rows], logits.shape[1]
    rows = logits.index_select(0, upload([row for row, _ in sampling_rows], logits)).float()
    if any(masks := [m.mask for m in metadata]):
        apply_masks(rows, masks)
    logsumexp = rows.logsumexp(1, keepdim=True)
    filtered = rows
    if any(filters := [m.filters for m in metadata]):
        is_log_softmax = [bool(m.filters and m.apply_filters_to_logprobs) for m in metadata]
        filtered = rows - logsumexp * upload(is_log_softmax, rows, np.float32)[:, None]
        apply_filters(filtered, filters)

    token_ids = filtered.topk(min(vocab_size, max(m.num_candidates for m in metadata))).indices
    if params := {i: m.random_sample for i, m in enumerate(metadata) if m.random_sample}:
        indices = upload(list(params), rows)
        token_ids[:, 0].index_copy_(0, indices, _sample(filtered[indices], list(params.values())))
    top = rows.topk(min(vocab_size, max(m.num_top_logprobs for m in metadata)))
    requested = [i * vocab_size + t for i, m in enumerate(metadata) for t in m.logprob_token_ids]
    results = (
        logsumexp,
        token_ids,
        rows.gather(1, token_ids) - logsumexp,
        filtered.gather(1, token_ids),
        top.indices,
        top.values - logsumexp,
        rows.view(-1)[upload(requested, rows)],
    )
    fetched = _copy_to_host(*results, *alignments.values())
    outputs = _build_outputs(metadata, *fetched[: len(results)])
    for index, alignment in zip(alignments, fetched[len(results) :], strict=True):
        outputs[index].alignment = alignment
    return outputs


def score_tokens(logits: Tensor, sampling_rows: Sequence[SamplingRow]) -> list[SamplerOutput]:
    """Return one output for each entry of `sampling_rows`, which all have a `scored_token_id`."""
    metadata = [m for _, m in sampling_rows]
    num_top = min(logits.shape[1], max(m.num_top_logprobs for m in metadata))
    pairs = upload([(row, m.scored_token_id) for row, m in sampling_rows], logits)
    pieces = [_score_rows(logits, each, num_top) for each in pairs.split(_SCORING_PIECE_ROWS)]
    results = _copy_to_host(*map(torch.cat, zip(*pieces, strict=True)))
    outputs = []
    for m, row_lse, logprob, rank, top_ids, top_logprobs in zip(
        metadata, *(each.tolist() for each in results), strict=True
    ):
        assert m.scored_token_id is not None
        if not math.isfinite(row_lse):
            outputs.append(SamplerOutput([], [], [], []))
            continue
        top = _pair_top_logprobs(top_ids[: m.num_top_logprobs], top_logprobs)
        outputs.append(SamplerOutput([m.scored_token_id], logprob, logprob, top, rank=int(rank)))
    return outputs


def _score_rows(logits: Tensor, pairs: Tensor, num_top: int) -> tuple[Tensor, ...]:
    """Score pairs of a row and a token id, with the same arithmetic as `sample_tokens`."""
    rows = logits.index_select(0, pairs[:, 0]).float()
    logsumexp = rows.logsumexp(1, keepdim=True)
    scored, top = rows.gather(1, pairs[:, 1:]), rows.topk(num_top)
    ranks = (rows >= scored).sum(1, dtype=torch.int32)
    return logsumexp[:, 0], scored - logsumexp, ranks, top.indices, top.values - logsumexp


def _pair_top_logprobs(token_ids: Any, logprobs: Any) -> list[tuple[int, float]]:
    pairs = zip(token_ids, logprobs, strict=False)
    return [(int(token), float(logprob)) for token, logprob in pairs if logprob > -math.inf]


def _sample(scores: Tensor, params: Sequence[RandomSamplingParams]) -> Tensor:
    """Sample a token from each row, by the same method as the C kernel.

    Top-k, top-p and min-p each limit a score's gap below the best, so that ties stay together.
    The cumulative distribution of the remaining tokens is then inverted in token order.
    """
    vocab_size = scores.shape[1]
    settings = [(max(p.temperature, _MIN_TEMPERATURE), p.top_p, p.min_p, p.uniform) for p in params]
    temperature, top_p, min_p, uniform = upload(settings, scores, np.float32).T[:, :, None]
    gaps = scores.amax(1, keepdim=True) - scores
    weights = (gaps / -temperature).exp()
    is_kept = weights >= min_p
    if any(0 < p.top_k < vocab_size or p.top_p < 1 for p in params):
        sorted_gaps = gaps.sort(1).values
        top_k_index = [p.top_k - 1 if 0 < p.top_k < vocab_size else vocab_size - 1 for p in params]
        limit = sorted_gaps.gather(1, upload(top_k_index, scores)[:, None])
        mass = ((sorted_gaps / -temperature).exp() * (sorted_gaps <= limit)).cumsum(1)
        top_p_index = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=vocab_size - 1)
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


def _build_outputs(metadata: Sequence[SamplingMetadata], *results: Any) -> list[SamplerOutput]:
    logsumexp, token_ids, logprobs, scores, top_ids, top_logprobs, requested_logits = results
    num_finite = np.isfinite(scores).sum(1).tolist()  # the finite scores come first
    token_ids, logprobs, scores = token_ids.astype(int).tolist(), logprobs.tolist(), scores.tolist()
    outputs, end = [], 0
    for i, m in enumerate(metadata):
        row_lse, start, end = float(logsumexp[i, 0]), end, end + len(m.logprob_token_ids)
        if not math.isfinite(row_lse):
            outputs.append(SamplerOutput([], [], [], []))
            continue
        count = min(num_finite[i], 1 if m.random_sample else m.num_candidates)
        outputs.append(
            SamplerOutput(
                token_ids[i][:count],
                logprobs[i][:count],
                (scores if m.filters else logprobs)[i][:count],
                _pair_top_logprobs(top_ids[i, : m.num_top_logprobs], top_logprobs[i]),
                (requested_logits[start:end] - row_lse).tolist() if end > start else (),
            )
        )
    return outputs
