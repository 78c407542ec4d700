"""Rotary position embeddings in PyTorch."""

import torch
from torch import Tensor

from berth.models.rope import RopeSpec


class RotaryEmbedding:
    """Computes the cosines and sines of one `RopeSpec`, which all of its layers then use."""

    def __init__(
        self, spec: RopeSpec, max_model_len: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._spec, self._dtype = spec, dtype
        frequencies, self._scale = spec.compute_frequencies(max_model_len)
        half = torch.tensor(frequencies, dtype=torch.float32, device=device)
        # A head's first half is rotated by minus the sine, so one product serves both halves.
        self._frequencies = torch.cat([-half, half])

    def compute_cos_sin(self, positions: Tensor) -> Tensor:
        """Return [2, rows, 1, rotary size]."""
        positions, (beta, length) = positions[:, None, None], self._spec.position_scale
        angles = positions * self._frequencies
        cos_sin = torch.stack([angles.cos(), angles.sin()]) * self._scale
        if beta:
            cos_sin *= 1 + beta * (positions // length).float().log1p()
        return cos_sin.to(self._dtype)


def apply_rope(spec: RopeSpec, x: Tensor, cos_sin: Tensor) -> Tensor:
    size, head_size = spec.rotary_size, spec.head_size
    heads = x.unflatten(1, (-1, head_size))
    rotated: Tensor = heads[:, :, :size]
    rotated = (rotated * cos_sin[0]).addcmul_(rotated.roll(size // 2, 2), cos_sin[1])
    if size < head_size:
        rotated = torch.cat([rotated, heads[:, :, size:]], 2)
    return rotated.flatten(1)
