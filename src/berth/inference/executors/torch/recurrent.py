"""The recurrent layers in plain PyTorch, in float32. This runs on any device.

Runs of one token are batched. A longer run is computed in chunks: the tokens of a chunk interact
through matrix products, and only the state passes from one chunk to the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from berth.inference.executor_interface import NO_STATE
from berth.inference.executors.torch.linear import ACTIVATIONS
from berth.inference.executors.torch.state_runs import StateMetadata
from berth.inference.executors.torch.weights import DeviceWeights
from berth.models.recurrent import CausalConvSpec, DeltaRuleSpec, RecurrentSpec, SelectiveScanSpec

_CHUNK_SIZE = 64
# In one float32 temporary. About 16 of them are alive at once.
_MAX_TEMPORARY_VALUES = 2**22


@dataclass(eq=False)
class RecurrentLayer:
    """One layer's float32 parameters and, once they are allocated, its states.

    Attributes:
        parameters: A convolution has its weight, as [kernel size, channels], and its bias. The
            others have `-exp(a_log)` and `dt_bias`, and a selective scan also has `d`.
        states: [slots, *spec.state_shape]
    """

    spec: RecurrentSpec
    parameters: Sequence[Tensor]
    states: Tensor = field(default_factory=lambda: torch.empty(0))

    @classmethod
    def load(cls, spec: RecurrentSpec, weights: DeviceWeights) -> "RecurrentLayer":
        load = weights.load_parameter
        if isinstance(spec, CausalConvSpec):
            weight = load(spec.weight_spec)[:, 0].T.contiguous()
            bias = load(spec.bias_spec) if spec.bias_spec else torch.zeros_like(weight[0])
            return cls(spec, [weight, bias])
        parameters = [-load(spec.a_log).exp(), load(spec.dt_bias)]
        if isinstance(spec, SelectiveScanSpec):
            parameters.append(load(spec.d))
        return cls(spec, [parameter.flatten() for parameter in parameters])

    def allocate(self, num_slots: int) -> None:
        self.states = self.parameters[0].new_zeros(num_slots, *self.spec.state_shape)

    @property
    def input_widths(self) -> list[int]:
        """The widths of the operation's inputs, in the order of its arguments."""
        spec = self.spec
        if isinstance(spec, CausalConvSpec):
            return [spec.num_channels]
        if isinstance(spec, DeltaRuleSpec):
            key_width, heads = spec.num_key_heads * spec.key_size, spec.num_value_heads
            return [key_width, key_width, self.output_width, heads, heads]
        group_width = spec.num_groups * spec.state_size
        return [self.output_width, group_width, group_width, spec.num_heads]

    @property
    def output_width(self) -> int:
        shape = self.spec.state_shape
        return shape[1] if isinstance(self.spec, CausalConvSpec) else shape[0] * shape[2]


# Takes the operation's inputs, each [rows, width]. It writes only the runs' target slots.
RecurrentKernel = Callable[[RecurrentLayer, StateMetadata, Sequence[Tensor]], Tensor]


def reference_recurrence(
    layer: RecurrentLayer, metadata: StateMetadata, inputs: Sequence[Tensor]
) -> Tensor:
    """Execute the runs in order, as many runs or tokens at a time as memory allows."""
    out, shape = inputs[0].new_empty(len(inputs[0]), layer.output_width), layer.spec.state_shape
    is_conv = isinstance(layer.spec, CausalConvSpec)
    values_per_token = shape[1] if is_conv else shape[0] * max(*shape[1:], _CHUNK_SIZE)
    max_tokens = max(1, _MAX_TEMPORARY_VALUES // (values_per_token * _CHUNK_SIZE)) * _CHUNK_SIZE
    # A batched step has only four temporaries, so each may be larger.
    max_runs = max(1, 4 * _MAX_TEMPORARY_VALUES // max(1, layer.states[0].numel()))
    for step in metadata.steps:
        for first in step[::max_runs]:
            num_runs = min(max_runs, step.stop - first)
            first_token, num_tokens, _, _ = metadata.host_runs[first]
            _, _, sources, targets = metadata.runs[first : first + num_runs].T
            state = layer.states[sources]
            state.flatten(1).masked_fill_(sources[:, None] == NO_STATE, 0)
            rows = slice(first_token, first_token + num_runs * num_tokens)
            runs = (x[rows].unflatten(0, (num_runs, num_tokens)) for x in (out, *inputs))
            for piece_out, *piece in zip(*(x.split(max_tokens, 1) for x in runs), strict=True):
                result, state = _advance(layer, state, [x.float() for x in piece])
                piece_out.copy_(result)
            layer.states.index_copy_(0, targets, state)
    return out


def _advance(layer: RecurrentLayer, state: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Take inputs of [runs, tokens, width], and return the outputs and each run's new state."""
    spec = layer.spec
    if isinstance(spec, CausalConvSpec):
        (x,), (weight, bias) = inputs, layer.parameters
        history, num_tokens = torch.cat([state, x], 1), x.shape[1]
        out = bias.addcmul(x, weight[-1])
        for tap in range(spec.kernel_size - 1):
            out.addcmul_(history[:, tap : tap + num_tokens], weight[tap])
        return ACTIVATIONS[spec.activation](out), history[:, num_tokens:]

    num_heads, key_size, value_size = spec.state_shape

    def split_heads(x: Tensor, size: int) -> Tensor:
        """Return [runs, heads, tokens, size], in which a shared head is repeated."""
        heads: Tensor = x.unflatten(2, (-1, size)).transpose(1, 2)
        return heads.repeat_interleave(num_heads // heads.shape[1], 1)

    scan = _scan_token if inputs[0].shape[1] == 1 else _scan_chunks
    if isinstance(spec, DeltaRuleSpec):
        (query, key, value, a, b), (rate, dt_bias) = inputs, layer.parameters
        query, key = (_normalize(split_heads(x, key_size)) for x in (query, key))
        log_decay, beta = rate * functional.softplus(a + dt_bias), b.sigmoid()
        query, value = query * key_size**-0.5, split_heads(value, value_size)
        out, state = scan(state, query, key, value, log_decay.mT[..., None], beta.mT[..., None])
    else:
        (x, b, c, dt), (rate, dt_bias, d) = inputs, layer.parameters
        step = functional.softplus(dt + dt_bias).clamp(*spec.dt_limits).mT[..., None]
        x, query, key = split_heads(x, value_size), *(split_heads(y, key_size) for y in (c, b))
        out, state = scan(state, query, key, x * step, rate[:, None, None] * step, None)
        out = out.addcmul_(x, d[:, None, None])
    return out.transpose(1, 2).flatten(2), state


def _normalize(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _scan_token(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Decay the state, add `outer(key, update)` to it, and read it with the query.

    The update is the value, or with `beta`, it is `(value - key @ state) * beta`. The inputs are
    [runs, heads, tokens, size], and the size of `log_decay` and `beta` is 1.
    """
    state = state * log_decay.exp()
    update = value if beta is None else (value - key @ state) * beta
    return query @ state.addcmul_(key.mT, update), state


def _scan_chunks(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Compute what `_scan_token` would for each token in turn."""
    num_tokens = query.shape[2]
    size = min(_CHUNK_SIZE, num_tokens)

    def split_chunks(x: Tensor) -> Tensor:
        """Return [chunks, runs, heads, size, width]. A token of zeros leaves a state as it is."""
        padded = functional.pad(x, (0, 0, 0, -num_tokens % size))
        return torch.stack(padded.split(size, 2))

    query, key, updates, log_decay = map(split_chunks, (query, key, value, log_decay))
    decay_from_start = log_decay.cumsum(-2).exp()
    # decay[i, j] is what remains at token i of token j's update. Each entry has its own sum, since
    # the difference of two running sums would lose precision after a token that decays strongly.
    decay = log_decay.expand(*log_decay.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()
    corrections = None
    if beta is not None:
        # Each update depends on the chunk's earlier ones, which makes a triangular system. Its
        # solution is `updates - corrections @ state`, for the state at the start of the chunk.
        beta = split_chunks(beta)
        identity = torch.eye(size, device=key.device)
        system = (key @ key.mT * decay * beta).tril(-1) + identity
        inverse = torch.linalg.solve_triangular(system, identity, upper=False) * beta.mT
        updates, corrections = inverse @ updates, inverse @ (key * decay_from_start)
    scores = query @ key.mT * decay
    query, key_at_end = query * decay_from_start, key.mT * decay[..., -1:, :]
    outputs = []
    for chunk, update in enumerate(updates):
        if corrections is not None:
            update -= corrections[chunk] @ state
        outputs.append(query[chunk] @ state + scores[chunk] @ update)
        state = state * decay_from_start[chunk, ..., -1:, :] + key_at_end[chunk] @ update
    return torch.cat(outputs, 2)[:, :, :num_tokens], state
