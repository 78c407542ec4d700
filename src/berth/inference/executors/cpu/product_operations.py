"""Records the operations that multiply by packed matrices."""

import numpy as np

from berth.inference.executors.cpu import _kernels, packing
from berth.inference.executors.cpu.recorder import Buffer, Recorder, get_array
from berth.inference.executors.cpu.weights import PackedRows
from berth.inference.executors.loader import Floats
from berth.models.layers import LinearSpec, MoESpec, ParameterSpec


class ProductOperations(Recorder):
    """Embeddings, linear layers and experts. Set `_weights` before recording any."""

    _weights: dict[LinearSpec, list[PackedRows]]

    def embed(self, spec: LinearSpec) -> Buffer:
        input_ids, [(_, weight)] = self._current_inputs.input_ids, self._weights[spec]
        out = self._allocate(spec.in_features, input_ids.counter)
        self._current_program.embed(out.counter, out.array, input_ids.values, weight)
        return out

    def linear(self, x: Buffer, spec: LinearSpec, residual: Buffer | None = None) -> Buffer:
        out = self._allocate(spec.output_width, x.counter)
        return self._record_linear(out, x.array, spec, get_array(residual))

    def _record_linear(
        self, out: Buffer, x: Floats, spec: LinearSpec, residual: Floats | None
    ) -> Buffer:
        for columns, (matrix, up, bias, activation) in self._list_products(spec):
            own_residual = None if residual is None else residual[:, columns]
            arguments = (out.array[:, columns], x, matrix, bias, own_residual, activation, up)
            self._current_program.linear(out.counter, *arguments)
        return out

    def linear_per_head(self, x: Buffer, spec: LinearSpec) -> Buffer:
        [(_, layer)], num_heads = self._list_products(spec), spec.num_experts
        out = self._allocate(num_heads * spec.output_width, x.counter)
        self._current_program.linear_per_head(x.counter, out.array, x.array, layer, num_heads)
        return out

    def fused_moe(
        self, x: Buffer, router_logits: Buffer, spec: MoESpec, residual: Buffer | None = None
    ) -> Buffer:
        def read(parameter: ParameterSpec | None, default: float) -> Floats:
            if parameter:
                return self._loader.read_parameter(parameter)
            return np.full(router_logits.width, default, np.float32)

        routing = (
            spec.top_k,
            spec.num_groups,
            spec.top_k_groups,
            spec.scoring == "sigmoid",
            spec.renormalize,
            spec.renormalize_eps,
            read(spec.selection_bias, 0),
            read(spec.expert_scales, 1) * np.float32(spec.routed_scale),
        )
        [(_, up)], [(_, down)] = map(self._list_products, (spec.gate_up_proj, spec.down_proj))
        out = self._allocate(spec.down_proj.output_width, x.counter)
        arrays = (out.array, x.array, router_logits.array, get_array(residual))
        inner_size = spec.down_proj.in_features
        self._current_program.fused_moe(x.counter, *arrays, up, down, inner_size, routing)
        return out

    def _list_products(self, spec: LinearSpec) -> "list[tuple[slice, _kernels.Layer]]":
        """List a layer's matrix products, each with the columns of the output that it gives."""
        activation = packing.KERNEL_ACTIVATIONS[spec.activation]
        biases = [self._loader.read_bias(spec, expert) for expert in range(spec.num_experts)]

        def pack_bias(*matrices: PackedRows) -> Floats | None:
            parts = [bias[m.rows] for m in matrices for bias in biases if bias is not None]
            return packing.pack_bias(*parts) if parts else None

        if spec.activation.is_gated:
            gate, up = self._weights[spec]
            return [(gate.rows, (gate.matrix, up.matrix, pack_bias(gate, up), activation))]
        return [(m.rows, (m.matrix, None, pack_bias(m), activation)) for m in self._weights[spec]]
