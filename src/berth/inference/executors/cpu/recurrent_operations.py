"""Records the layers that have a recurrent state, and allocates their slots."""

import math

import numpy as np

from berth.inference.executors.cpu import _kernels, packing
from berth.inference.executors.cpu.memory import allocate_lazily
from berth.inference.executors.cpu.recorder import Buffer, Recorder
from berth.inference.executors.loader import Floats
from berth.models.recurrent import CausalConvSpec, DeltaRuleSpec, SelectiveScanSpec
from berth.utils.units import round_up


class RecurrentOperations(Recorder):
    """The causal convolution, and the recurrences of Gated DeltaNet and Mamba-2."""

    has_recurrent_state = False

    def causal_conv1d(self, x: Buffer, spec: CausalConvSpec) -> Buffer:
        out, read = self._allocate(x.width, x.counter), self._loader.read_parameter
        self._current_program.causal_conv1d(
            self.inputs.state_runs.counter,
            out.array,
            x.array,
            self._allocate_states(math.prod(spec.state_shape)),
            np.ascontiguousarray(read(spec.weight_spec)[:, 0].T),
            read(spec.bias_spec) if spec.bias_spec else np.zeros(x.width, np.float32),
            packing.KERNEL_ACTIVATIONS[spec.activation],
        )
        return out

    def gated_delta_rule(
        self, spec: DeltaRuleSpec, query: Buffer, key: Buffer, value: Buffer, a: Buffer, b: Buffer
    ) -> Buffer:
        return self._record_recurrence(spec, query, key, value, a, betas=b.array)

    def selective_scan(
        self, spec: SelectiveScanSpec, x: Buffer, b: Buffer, c: Buffer, dt: Buffer
    ) -> Buffer:
        d = self._loader.read_parameter(spec.d)
        return self._record_recurrence(spec, c, b, x, dt, skip_weights=d, limits=spec.dt_limits)

    def _record_recurrence(
        self,
        spec: DeltaRuleSpec | SelectiveScanSpec,
        query: Buffer,
        key: Buffer,
        value: Buffer,
        steps: Buffer,
        *,
        betas: Floats | None = None,
        skip_weights: Floats | None = None,
        limits: tuple[float, float] = (0, math.inf),
    ) -> Buffer:
        out, read = self._allocate(value.width, value.counter), self._loader.read_parameter
        num_heads, key_size, value_size = spec.state_shape
        padded_size = round_up(value_size, _kernels.STATE_ALIGN)
        self._current_program.recurrence(
            self.inputs.state_runs.counter,
            *(out.array, query.array, key.array, value.array, steps.array, betas),
            self._allocate_states(num_heads * key_size * padded_size),
            key_size,
            -np.exp(read(spec.a_log)),
            read(spec.dt_bias),
            skip_weights,
            limits,
        )
        return out

    def _allocate_states(self, slot_size: int) -> "_kernels.States":
        """Allocate one layer's slots. A slot takes memory only once it has been used."""
        self.has_recurrent_state, inputs = True, self.inputs
        slots = allocate_lazily((self._config.num_state_slots, max(slot_size, 1)), np.float32)
        return slots, inputs.state_runs.values, inputs.tokens.request_start_per_token.values
