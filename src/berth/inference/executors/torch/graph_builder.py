"""Implements a model's operations in PyTorch, by recording calls on a `Tape`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from berth.inference.config import EngineConfig
from berth.inference.executor_interface import KVCacheSpec
from berth.inference.executors.loader import WeightLoader
from berth.inference.executors.torch import attention, rope
from berth.inference.executors.torch.batch import DeviceBatch
from berth.inference.executors.torch.kv_cache import CacheShape, KVCache, LayerKVCache, Pool
from berth.inference.executors.torch.linear import ACTIVATIONS
from berth.inference.executors.torch.moe import MixtureOfExperts
from berth.inference.executors.torch.recurrent import (
    RecurrentKernel,
    RecurrentLayer,
    reference_recurrence,
)
from berth.inference.executors.torch.tape import Handle, Tape
from berth.inference.executors.torch.weights import DeviceWeights
from berth.models.layers import (
    Activation,
    AttentionSpec,
    EmbeddingSpec,
    LinearSpec,
    MoESpec,
    NormSpec,
    ParameterSpec,
)
from berth.models.recurrent import CausalConvSpec, DeltaRuleSpec, RecurrentSpec, SelectiveScanSpec
from berth.models.rope import RopeSpec


class TorchGraphBuilder:
    """Loads a checkpoint, and records its model's forward pass.

    Most methods implement `berth.models.operations`, and only record a call. The builder is kept
    after loading, since it owns what was recorded. Allocate `kv_cache` and `recurrent_layers`
    once. Then, to run a batch, set `batch` and call `run`.

    Attributes:
        is_capturable: Whether a CUDA graph can hold a step. It cannot if the host must read a
            value in the middle of one.
        needs_logits_rows: Whether an operation reads `batch.logits_rows`.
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
        loader = WeightLoader(config.checkpoint)
        self._weights = DeviceWeights(loader, self.device, self.dtype)
        self._cos_sin: dict[tuple[RopeSpec, bool], Handle] = {}
        self.kv_cache = KVCache(config.count_pool_blocks)
        self.attention_layers: list[attention.AttentionLayer] = []
        self.recurrent_layers: list[RecurrentLayer] = []
        self.layer_caches: dict[AttentionSpec, LayerKVCache] = {}
        self.encoder_stages: list[Tape] = []
        self.encoder_features, self.num_encoder_positions = Handle(), 0
        self.decode_attention: attention.DecodeAttention = attention.reference_decode_attention
        self.recurrent_kernel: RecurrentKernel = reference_recurrence
        self.needs_logits_rows = False
        self.is_capturable = True
        self.tape = self._current_tape = Tape()  # an encoder records on tapes of its own
        self._is_recording_encoder = False
        self._output: Handle = loader.model.forward(self)

    def run(self) -> Tensor:
        self.tape.play()
        output, self._output.value = self._output.value, None
        assert output is not None
        return output

    def _record(self, function: Callable[..., Tensor | None], *inputs: Handle) -> Handle:
        return self._current_tape.record(function, *inputs)

    def _record_with_residual(
        self, function: Callable[..., Tensor], *inputs: Handle, residual: Handle | None
    ) -> Handle:
        """Record `function`, whose result must be a new tensor, and add `residual` to that."""
        if residual is None:
            return self._record(function, *inputs)
        return self._record(lambda residual, *xs: function(*xs).add_(residual), residual, *inputs)

    def _find_rows(self, x: Handle) -> Callable[[], DeviceBatch]:
        """Return a function that gives the positions and block tables of the rows that `x` has."""

        def find_logits_rows() -> DeviceBatch:
            assert self.batch.logits_rows
            return self.batch.logits_rows

        self.needs_logits_rows |= x.has_logits_rows
        return find_logits_rows if x.has_logits_rows else lambda: self.batch

    def embed(self, spec: LinearSpec) -> Handle:
        weight = self._weights.load_matrix(spec)
        return self._record(lambda: weight.embed(self.batch.input_ids))

    def add_embeddings(self, x: Handle, spec: EmbeddingSpec) -> Handle:
        table = self._weights.load_embeddings(spec)
        if spec.index == "token_type":
            return self._record(lambda x: x.add_(table[0]), x)
        if self._is_recording_encoder:  # it has a row for every position
            return self._record(lambda x: x.add_(table), x)
        rows = self._find_rows(x)
        return self._record(lambda x: x.add_(table.index_select(0, rows().positions)), x)

    def linear(self, x: Handle, spec: LinearSpec, residual: Handle | None = None) -> Handle:
        if spec.min_bits < 32 or self.dtype == torch.float32:
            return self._record_with_residual(self._weights.load_linear(spec), x, residual=residual)
        # This is a router, whose 16-bit logits would often tie, or be in the wrong order.
        layer = self._weights.load_linear(spec, dtype=torch.float32)
        unrounded = self._record_with_residual(lambda x: layer(x.float()), x, residual=residual)
        rounded = self._record(lambda x: x.to(self.dtype), unrounded)
        rounded.unrounded = unrounded
        return rounded

    def linear_per_head(self, x: Handle, spec: LinearSpec) -> Handle:
        return self._record(self._weights.load_linear_per_head(spec), x)

    def fused_moe(
        self, x: Handle, router_logits: Handle, spec: MoESpec, residual: Handle | None = None
    ) -> Handle:
        self.is_capturable = False
        experts, logits = MixtureOfExperts(spec, self._weights), router_logits.unrounded
        return self._record_with_residual(experts, x, logits or router_logits, residual=residual)

    def norm(self, x: Handle, spec: NormSpec, residual: Handle | None = None) -> Handle:
        weight, bias = self._weights.load_norm(spec)

        def norm(x: Tensor) -> Tensor:
            groups = x.unflatten(1, (x.shape[1] // spec.size, spec.size))
            if bias is None:
                return functional.rms_norm(groups, weight.shape, weight, spec.eps).flatten(1)
            return functional.layer_norm(groups, weight.shape, weight, bias, spec.eps).flatten(1)

        return self._record_with_residual(norm, x, residual=residual)

    def multiply(
        self,
        x: Handle,
        gate: Handle,
        activation: Activation = Activation.NONE,
        residual: Handle | None = None,
    ) -> Handle:
        activate = ACTIVATIONS[activation]
        return self._record_with_residual(lambda x, g: x * activate(g), x, gate, residual=residual)

    def scale(
        self, x: Handle, factor: float | ParameterSpec, residual: Handle | None = None
    ) -> Handle:
        if isinstance(factor, ParameterSpec):
            factors = self._weights.load_parameter(factor, self.dtype).flatten()
            return self._record_with_residual(lambda x: x * factors, x, residual=residual)
        if residual is None:
            return self._record(lambda x: x * factor, x)
        return self._record(lambda x, residual: residual.add(x, alpha=factor), x, residual)

    def softcap(self, x: Handle, cap: float) -> Handle:
        return self._record(lambda x: x.div_(cap).tanh_().mul_(cap), x)

    def take_columns(self, inputs: Sequence[Handle], columns: Sequence[int]) -> Handle:
        indices = torch.tensor(list(columns), device=self.device)

        def take_columns(*inputs: Tensor) -> Tensor:
            joined = torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0]
            return joined.index_select(1, indices)

        return self._record(take_columns, *inputs)

    def split(self, x: Handle, widths: Sequence[int]) -> list[Handle]:
        def select_columns(start: int, end: int) -> Handle:
            return self._record(lambda x: x[:, start:end], x)

        ends = accumulate(widths)
        return [select_columns(end - width, end) for width, end in zip(widths, ends, strict=True)]

    def apply_rope(self, x: Handle, spec: RopeSpec) -> Handle:
        key, rows = (spec, x.has_logits_rows), self._find_rows(x)
        if key not in self._cos_sin:
            embedding = rope.RotaryEmbedding(spec, self._max_model_len, self.device, self.dtype)
            self._cos_sin[key] = self._record(lambda: embedding.compute_cos_sin(rows().positions))
        return self._record(partial(rope.apply_rope, spec), x, self._cos_sin[key])

    def select_logits_rows(self, x: Handle) -> Handle:
        selected = self._record(lambda x: x.index_select(0, self.batch.logits_indices), x)
        selected.has_logits_rows = True
        return selected

    def write_kv(self, spec: AttentionSpec, key: Handle, value: Handle | None) -> None:
        """Add the layer to `kv_cache`, which allocates it later, and record the write to it."""
        pool: Pool = "cross" if spec.kind == "cross" else KVCacheSpec(spec.sliding_window)
        shape = CacheShape(pool, spec.num_kv_heads, spec.head_size, spec.latent_size)
        self.layer_caches[spec] = cache = self.kv_cache.add_layer(shape)

        def write(*key_and_value: Tensor) -> None:
            if pool == "cross":
                cache.write(self.cross_slot_mapping, *key_and_value)
            else:
                cache.write(self.batch.attention_metadata[pool].slot_mapping, *key_and_value)

        self._record(write, *([key, value] if value else [key]))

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
            metadata = rows().attention_metadata[layer.cache.shape.pool]
            return attention.paged_attention(heads, layer, metadata, kernel).flatten(1)

        if spec.kind == "bidirectional":
            return self._record(attend_bidirectionally, query, key, value)
        if key is not None:
            self.write_kv(spec, key, value)
        sinks = self._weights.load_parameter(spec.sinks).flatten() if spec.sinks else None
        layer = attention.AttentionLayer(self.layer_caches[spec], spec.num_heads, spec.scale, sinks)
        self.attention_layers.append(layer)
        rows = self._find_rows(query)
        return self._record(attend_to_cache, query)

    def causal_conv1d(self, x: Handle, spec: CausalConvSpec) -> Handle:
        return self._record_recurrence(spec, x)

    def gated_delta_rule(
        self, spec: DeltaRuleSpec, query: Handle, key: Handle, value: Handle, a: Handle, b: Handle
    ) -> Handle:
        return self._record_recurrence(spec, query, key, value, a, b)

    def selective_scan(
        self, spec: SelectiveScanSpec, x: Handle, b: Handle, c: Handle, dt: Handle
    ) -> Handle:
        return self._record_recurrence(spec, x, b, c, dt)

    def _record_recurrence(self, spec: RecurrentSpec, *inputs: Handle) -> Handle:
        layer = RecurrentLayer.load(spec, self._weights)
        self.recurrent_layers.append(layer)

        def run_layer(*inputs: Tensor) -> Tensor:
            assert self.batch.state_metadata, "A batch for a recurrent model needs state runs."
            return self.recurrent_kernel(layer, self.batch.state_metadata, inputs)

        return self._record(run_layer, *inputs)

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
