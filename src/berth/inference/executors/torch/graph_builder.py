"""Implements a model's operations in PyTorch, by recording calls on a `Tape`."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from berth.errors import InputError
from berth.inference.config import EngineConfig
from berth.inference.executor_interface import KVCacheSpec
from berth.inference.executors.loader import WeightLoader
from berth.inference.executors.torch import attention
from berth.inference.executors.torch.batch import DeviceBatch
from berth.inference.executors.torch.kv_cache import CacheShape, KVCache, LayerKVCache, Pool
from berth.inference.executors.torch.linear import ACTIVATIONS, LinearMethod, UnquantizedMethod
from berth.inference.executors.torch.tape import Handle, Tape
from berth.models.layers import AttentionSpec, EmbeddingSpec, LinearSpec, MoESpec, NormSpec
from berth.models.registry import build_model_definition
from berth.models.rope import RopeSpec


class TorchGraphBuilder:
    """Loads a checkpoint, and records its model's forward pass.

    Most methods implement `berth.models.operations`, and only record a call. The builder is kept
    after loading, since it owns what was recorded. Allocate `kv_cache` once. Then, to run a batch,
    set `batch` and call `run`.

    Attributes:
        is_capturable: Whether a CUDA graph can hold a step. It cannot if the host must read a
            value in the middle of one.
        encoder_stages: The encoder's tapes, if the model has one. They work on one input at a time.
        encoder_features: The encoder's input, as [frames, channels]. Set it before the first stage.
        cross_slot_mapping: Where the encoder's output goes in the cross-attention caches. Set it
            before the first stage too.
    """

    batch: DeviceBatch
    cross_slot_mapping: Tensor

    def __init__(self, config: EngineConfig) -> None:
        self.device, self.dtype = torch.device(config.device), getattr(torch, config.precision)
        self._max_model_len = config.max_model_len
        self._loader = WeightLoader(config.checkpoint)
        self._weights: dict[tuple[LinearSpec, int], LinearMethod] = {}
        self._cos_sin: dict[RopeSpec, Handle] = {}
        self.kv_cache = KVCache(config.num_blocks)
        self.layer_caches: dict[AttentionSpec, LayerKVCache] = {}
        self.encoder_stages: list[Tape] = []
        self.encoder_features, self.num_encoder_positions = Handle(), 0
        self.decode_attention: attention.DecodeAttention = attention.reference_decode_attention
        self.queries_per_kv = 1
        self.is_capturable = True
        self.tape = self._current_tape = Tape()  # an encoder records on tapes of its own
        self._is_recording_encoder = False
        self._output: Handle = build_model_definition(config.checkpoint).forward(self)

    def run(self) -> Tensor:
        self.tape.play()
        output, self._output.value = self._output.value, None
        assert output is not None
        return output

    def _to_device(self, array: NDArray[Any], name: str) -> Tensor:
        if array.dtype.name == "bfloat16":  # PyTorch does not recognize NumPy's bfloat16
            stored = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            stored = torch.from_numpy(array.astype(np.float32) if array.itemsize > 4 else array)
        tensor = stored.to(self.device, self.dtype)
        if all(extreme.isfinite() for extreme in tensor.aminmax()):
            return tensor
        if not stored.isfinite().all():
            raise self._loader.non_finite_error(name)
        raise InputError(
            f"The weights of {name} overflow float16. Use --precision bfloat16 or float32.",
            code="precision_overflow",
        )

    def _load_weight(self, spec: LinearSpec, expert: int = 0) -> LinearMethod:
        key = self._loader.resolve_tie(spec), expert
        if key not in self._weights:
            weight = self._to_device(self._loader.read_weight(*key), spec.name)
            self._weights[key] = UnquantizedMethod(weight)
        return self._weights[key]

    def _load_linear(self, spec: LinearSpec, expert: int = 0) -> Callable[[Tensor], Tensor]:
        stored_bias = self._loader.read_bias(spec)
        bias = None if stored_bias is None else self._to_device(stored_bias, spec.name)
        weight, activate = self._load_weight(spec, expert), ACTIVATIONS[spec.activation]
        return lambda x: activate(weight.apply(x, bias))

    def _record(self, function: Callable[..., Tensor | None], *inputs: Handle) -> Handle:
        return self._current_tape.record(function, *inputs)

    def _record_with_residual(
        self, function: Callable[[Tensor], Tensor], x: Handle, residual: Handle | None
    ) -> Handle:
        if residual is None:
            return self._record(function, x)
        return self._record(lambda x, residual: function(x).add_(residual), x, residual)

    def embed(self, spec: LinearSpec) -> Handle:
        weight = self._load_weight(spec)
        return self._record(lambda: weight.embed(self.batch.input_ids))

    def add_embeddings(self, x: Handle, spec: EmbeddingSpec) -> Handle:
        table = self._to_device(self._loader.read_embeddings(spec), spec.name)
        if spec.index == "token_type":
            return self._record(lambda x: x.add_(table[0]), x)
        if self._is_recording_encoder:  # it has a row for every position
            return self._record(lambda x: x.add_(table), x)
        return self._record(lambda x: x.add_(table.index_select(0, self.batch.positions)), x)

    def linear(self, x: Handle, spec: LinearSpec, residual: Handle | None = None) -> Handle:
        return self._record_with_residual(self._load_linear(spec), x, residual)

    def fused_moe(
        self, x: Handle, router_logits: Handle, spec: MoESpec, residual: Handle
    ) -> Handle:
        experts = [
            (self._load_linear(spec.gate_up_proj, index), self._load_linear(spec.down_proj, index))
            for index in range(spec.down_proj.num_experts)
        ]

        def fused_moe(x: Tensor, router_logits: Tensor, residual: Tensor) -> Tensor:
            weights, expert_ids = router_logits.float().softmax(1).topk(spec.top_k)
            if spec.renormalize:
                weights = weights / weights.sum(1, keepdim=True)
            # Sort the (token, choice) pairs by expert, so that each expert runs once.
            order = expert_ids.flatten().argsort()
            counts = expert_ids.flatten().bincount(minlength=len(experts)).tolist()
            outputs = x.new_empty(len(order), x.shape[1])
            for (gate_up, down), pairs in zip(experts, order.split(counts), strict=True):
                if len(pairs):
                    outputs[pairs] = down(gate_up(x[pairs // spec.top_k]))
            weighted: Tensor = outputs.unflatten(0, (len(x), spec.top_k)) * weights[:, :, None]
            return residual + weighted.sum(1).to(x.dtype)

        self.is_capturable = False  # because of `tolist`
        return self._record(fused_moe, x, router_logits, residual)

    def norm(self, x: Handle, spec: NormSpec, residual: Handle | None = None) -> Handle:
        stored_weight, stored_bias = self._loader.read_norm(spec)
        weight = self._to_device(stored_weight, spec.name)
        bias = None if stored_bias is None else self._to_device(stored_bias, spec.name)

        def norm(x: Tensor) -> Tensor:
            groups = x.unflatten(1, (x.shape[1] // spec.size, spec.size))
            if bias is None:
                return functional.rms_norm(groups, weight.shape, weight, spec.eps).flatten(1)
            return functional.layer_norm(groups, weight.shape, weight, bias, spec.eps).flatten(1)

        return self._record_with_residual(norm, x, residual)

    def split(self, x: Handle, widths: Sequence[int]) -> list[Handle]:
        def select_columns(start: int, end: int) -> Handle:
            return self._record(lambda x: x[:, start:end], x)

        ends = accumulate(widths)
        return [select_columns(end - width, end) for width, end in zip(widths, ends, strict=True)]

    def apply_rope(self, x: Handle, spec: RopeSpec) -> Handle:
        size, head_size = spec.rotary_size, spec.head_size

        def apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
            heads = x.unflatten(1, (-1, head_size))
            rotated: Tensor = heads[:, :, :size]
            rotated = (rotated * cos_sin[0]).addcmul_(rotated.roll(size // 2, 2), cos_sin[1])
            if size < head_size:
                rotated = torch.cat([rotated, heads[:, :, size:]], 2)
            return rotated.flatten(1)

        if spec not in self._cos_sin:
            self._cos_sin[spec] = self._record_cos_sin(spec)
        return self._record(apply_rope, x, self._cos_sin[spec])

    def _record_cos_sin(self, spec: RopeSpec) -> Handle:
        frequencies, scale = spec.compute_frequencies(self._max_model_len)
        half = torch.tensor(frequencies, dtype=torch.float32, device=self.device)
        # A head's first half is rotated by minus the sine, so one product serves both halves.
        signed = torch.cat([-half, half])

        def compute_cos_sin() -> Tensor:
            angles = self.batch.positions[:, None, None] * signed
            return (torch.stack([angles.cos(), angles.sin()]) * scale).to(self.dtype)

        return self._record(compute_cos_sin)

    def select_logits_rows(self, x: Handle) -> Handle:
        return self._record(lambda x: x.index_select(0, self.batch.logits_indices), x)

    def write_kv(self, spec: AttentionSpec, key: Handle, value: Handle) -> None:
        """Add the layer to `kv_cache`, which allocates it later, and record the write to it."""
        pool: Pool = "cross" if spec.kind == "cross" else KVCacheSpec(spec.sliding_window)
        shape = CacheShape(pool, spec.num_kv_heads, spec.head_size)
        self.layer_caches[spec] = cache = self.kv_cache.add_layer(shape)

        def write(key: Tensor, value: Tensor) -> None:
            if pool == "cross":
                cache.write(self.cross_slot_mapping, key, value)
            else:
                cache.write(self.batch.attention_metadata[pool].slot_mapping, key, value)

        self._record(write, key, value)

    def attention(
        self, spec: AttentionSpec, query: Handle, key: Any = None, value: Any = None
    ) -> Handle:
        is_one_sequence = self._is_recording_encoder

        def attend_bidirectionally(*qkv: Tensor) -> Tensor:
            q, k, v = (x.unflatten(1, (-1, spec.head_size)) for x in qkv)
            padding = None if is_one_sequence else self.batch.padding
            return attention.bidirectional_attention(q, k, v, spec.scale, padding).flatten(1)

        def attend_to_cache(query: Tensor) -> Tensor:
            heads, kernel = query.unflatten(1, (-1, spec.head_size)), self.decode_attention
            metadata = self.batch.attention_metadata[cache.shape.pool]
            return attention.paged_attention(heads, cache, metadata, spec.scale, kernel).flatten(1)

        if spec.kind == "bidirectional":
            return self._record(attend_bidirectionally, query, key, value)
        if key is not None:
            self.write_kv(spec, key, value)
        cache, self.queries_per_kv = self.layer_caches[spec], spec.num_heads // spec.num_kv_heads
        return self._record(attend_to_cache, query)

    def begin_encoder(self, num_frames: int, num_channels: int, num_positions: int) -> Handle:
        self.num_encoder_positions, self._is_recording_encoder = num_positions, True
        self.next_encoder_stage()
        return self.encoder_features

    def next_encoder_stage(self) -> None:
        self._current_tape = Tape()
        self.encoder_stages.append(self._current_tape)

    def conv1d(self, x: Handle, spec: LinearSpec, stride: int) -> Handle:
        """Run a matrix product over patches, which needs no convolution library on any device."""

        def extract_patches(x: Tensor) -> Tensor:
            patches = functional.pad(x, (0, 0, 1, 1)).unfold(0, spec.kernel_size, stride)
            return patches.transpose(1, 2).flatten(1)

        return self.linear(self._record(extract_patches, x), spec)

    def end_encoder(self) -> None:
        self._current_tape, self._is_recording_encoder = self.tape, False
