"""Applies masks and filters in place to a batch of scores, [rows, vocabulary].

The indices are computed on the host, so nothing here waits for the device.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from berth.inference.executor_interface import LogitsFilters, SuppressionMask

_BANNED = float("-inf")


def upload(values: Any, like: Tensor, dtype: type[np.generic] = np.int64) -> Tensor:
    """Copy values to the device of `like`.

    The copy is asynchronous only on CUDA, which stages the data before the call returns.
    """
    tensor = torch.from_numpy(np.array(values, dtype))
    return tensor.to(like.device, non_blocking=like.is_cuda)


def apply_masks(scores: Tensor, masks: Sequence[SuppressionMask | None]) -> None:
    vocab_size = scores.shape[1]
    token_ids = torch.arange(vocab_size, device=scores.device)
    banned = {row: mask.banned_token_ids for row, mask in enumerate(masks) if mask}
    scores.view(-1).index_fill_(0, _flatten_indices(scores, banned), _BANNED)

    max_num_ranges = max(len(mask.banned_ranges) for mask in masks if mask)
    ranges = np.zeros((max_num_ranges, 2, len(masks), 1), np.int64)
    for row, mask in enumerate(masks):
        for i, (start, end) in enumerate(mask.banned_ranges if mask else ()):
            ranges[i, :, row, 0] = start, vocab_size if end is None else end
    for starts, ends in upload(ranges, scores):
        scores.masked_fill_((token_ids >= starts) & (token_ids < ends), _BANNED)

    if any(favored_from := [(mask and mask.favored_from) or 0 for mask in masks]):
        is_other = token_ids < upload(favored_from, scores)[:, None]
        favored_logsumexp = scores.masked_fill(is_other, _BANNED).logsumexp(1)
        favored_win = favored_logsumexp > scores.masked_fill(~is_other, _BANNED).amax(1)
        scores.masked_fill_(is_other & favored_win[:, None], _BANNED)


def apply_filters(scores: Tensor, filters: Sequence[LogitsFilters | None]) -> None:
    flat, by_row = scores.view(-1), {row: f for row, f in enumerate(filters) if f}
    if biased := {row: f.bias_token_ids for row, f in by_row.items() if f.bias_token_ids}:
        biases = _concatenate(scores, [by_row[row].bias_values for row in biased])
        flat.index_add_(0, _flatten_indices(scores, biased), biases)

    seen, repetition_penalties, generated, count_penalties = {}, [], {}, []
    for row, f in by_row.items():
        if f.repetition_penalty != 1:
            seen[row] = np.union1d(f.prompt_token_ids, f.output_token_ids)
            repetition_penalties.append(np.full(len(seen[row]), f.repetition_penalty))
        if f.presence_penalty or f.frequency_penalty:
            generated[row], counts = np.unique(f.output_token_ids, return_counts=True)
            count_penalties.append(-f.presence_penalty - f.frequency_penalty * counts)
    if seen:
        indices = _flatten_indices(scores, seen)
        penalty = _concatenate(scores, repetition_penalties)
        values = flat[indices]
        flat.index_copy_(0, indices, torch.where(values < 0, values * penalty, values / penalty))
    if generated:
        penalty = _concatenate(scores, count_penalties)
        flat.index_add_(0, _flatten_indices(scores, generated), penalty)

    banned = {row: f.banned_token_ids for row, f in by_row.items()}
    flat.index_fill_(0, _flatten_indices(scores, banned), _BANNED)
    if bitmasks := {row: f.grammar_bitmask for row, f in by_row.items() if f.grammar_bitmask}:
        _apply_grammar_bitmasks(scores, bitmasks)


def _apply_grammar_bitmasks(scores: Tensor, bitmasks: Mapping[int, bytes]) -> None:
    """Ban each token whose bit is clear. The bits are unpacked on the device, to copy less."""
    rows = upload(list(bitmasks), scores)
    packed = upload([np.frombuffer(bits, np.uint8) for bits in bitmasks.values()], scores, np.uint8)
    bits = packed[:, :, None] & upload(1 << np.arange(8), scores, np.uint8)
    scores[rows] = scores[rows].masked_fill(bits.flatten(1)[:, : scores.shape[1]] == 0, _BANNED)


def _flatten_indices(scores: Tensor, token_ids: Mapping[int, Any]) -> Tensor:
    """Turn token ids by row into indices of the flattened scores."""
    vocab_size = scores.shape[1]
    indices = [np.asarray(ids, np.int64) + row * vocab_size for row, ids in token_ids.items()]
    return upload(np.concatenate(indices), scores)


def _concatenate(scores: Tensor, parts: Sequence[Any]) -> Tensor:
    return upload(np.concatenate(parts), scores, np.float32)
