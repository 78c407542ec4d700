"""Masks and filters for a whole batch of scores, [queries, vocabulary], changed in place.

Their indices are worked out on the host, so nothing here waits for the device.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from berth.inference.executor_interface import LogitsFilters, SuppressionMask

_NEVER = float("-inf")


def upload(values: Any, like: Tensor, dtype: type[np.generic] = np.int64) -> Tensor:
    """CUDA has its own copy of the values when this returns; other devices may not."""
    tensor = torch.from_numpy(np.array(values, dtype))
    return tensor.to(like.device, non_blocking=like.is_cuda)


def apply_masks(scores: Tensor, masks: Sequence[SuppressionMask | None]) -> None:
    size = scores.shape[1]
    flat, tokens = scores.view(-1), torch.arange(size, device=scores.device)
    flat.index_fill_(
        0, _places(scores, [mask.banned_token_ids if mask else () for mask in masks]), _NEVER
    )

    ranges = np.zeros((max(len(m.banned_ranges) for m in masks if m), 2, len(masks), 1), np.int64)
    for row, mask in enumerate(masks):
        for number, (start, end) in enumerate(mask.banned_ranges if mask else ()):
            ranges[number, :, row, 0] = start, size if end is None else end
    for starts, ends in upload(ranges, scores):
        scores.masked_fill_((tokens >= starts) & (tokens < ends), _NEVER)

    if any(firsts := [(mask and mask.favored_from) or 0 for mask in masks]):
        below = tokens < upload(firsts, scores)[:, None]
        together = scores.masked_fill(below, _NEVER).logsumexp(1)
        wins = together > scores.masked_fill(~below, _NEVER).amax(1)
        scores.masked_fill_(below & wins[:, None], _NEVER)


def apply_filters(scores: Tensor, filters: Sequence[LogitsFilters | None]) -> None:
    flat, count = scores.view(-1), len(filters)
    biased: list[Any] = [()] * count
    repeated, counted, banned = biased.copy(), biased.copy(), biased.copy()
    biases, penalties, costs = [], [], []
    for row, each in enumerate(filters):
        if each is None:
            continue
        biased[row], banned[row] = each.bias_token_ids, each.banned_token_ids
        biases.append(np.asarray(each.bias_values))
        if each.repetition_penalty != 1:
            repeated[row] = np.union1d(each.prompt_token_ids, each.output_token_ids)
            penalties.append(np.full(len(repeated[row]), each.repetition_penalty))
        if each.presence_penalty or each.frequency_penalty:
            counted[row], times = np.unique(each.output_token_ids, return_counts=True)
            costs.append(-each.presence_penalty - each.frequency_penalty * times)

    if any(map(len, biased)):
        flat.index_add_(0, _places(scores, biased), _floats(scores, biases))
    if penalties:
        places, penalty = _places(scores, repeated), _floats(scores, penalties)
        seen = flat[places]
        flat.index_copy_(0, places, torch.where(seen < 0, seen * penalty, seen / penalty))
    if costs:
        flat.index_add_(0, _places(scores, counted), _floats(scores, costs))
    flat.index_fill_(0, _places(scores, banned), _NEVER)
    if guided := {
        row: each.grammar_bitmask
        for row, each in enumerate(filters)
        if each and each.grammar_bitmask
    }:
        _keep_allowed(scores, guided)


def _keep_allowed(scores: Tensor, allowed: Mapping[int, bytes]) -> None:
    """The bits are spread out on the device, so an eighth as much is sent there."""
    rows = upload(list(allowed), scores)
    packed = upload([np.frombuffer(bits, np.uint8) for bits in allowed.values()], scores, np.uint8)
    bits = packed[:, :, None] & upload(1 << np.arange(8), scores, np.uint8)
    scores[rows] = scores[rows].masked_fill(bits.flatten(1)[:, : scores.shape[1]] == 0, _NEVER)


def _places(scores: Tensor, tokens: Sequence[Sequence[int]]) -> Tensor:
    """In the flattened scores, from each row's tokens."""
    size = scores.shape[1]
    places = [np.asarray(own, np.int64) + row * size for row, own in enumerate(tokens) if len(own)]
    return upload(np.concatenate(places) if places else [], scores)


def _floats(scores: Tensor, parts: Sequence[Any]) -> Tensor:
    return upload(np.concatenate(parts), scores, np.float32)
