"""The recurrent layers as Triton kernels. One launch computes a layer for any batch.

Each program takes a part of the state, for one independent group of runs, and executes those runs
in order. The part stays in registers during a run, so a state is read once and written once, and
nothing but the output is allocated. A padding group has no runs, and so it touches no state.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from berth.inference.executors.torch.linear import ACTIVATIONS
from berth.inference.executors.torch.recurrent import RecurrentLayer
from berth.inference.executors.torch.state_runs import StateMetadata
from berth.models.layers import Activation
from berth.models.recurrent import CausalConvSpec, DeltaRuleSpec, RecurrentSpec

_CONV_TOKENS, _CONV_CHANNELS = 8, 128  # the tile that a convolution computes at once
_SCAN_VALUES = 2048  # of a state, which one warp holds, so that no sum has to cross warps


@triton.jit  # type: ignore[untyped-decorator]
def _load_history(
    inputs: tl.tensor,
    row_stride: tl.tensor,
    num_tokens: tl.tensor,
    state: tl.tensor,
    earliest: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
) -> tl.tensor:
    """Load some of a run's inputs. A negative token precedes the run, and is in its state."""
    is_channel = channel < NUM_CHANNELS
    in_run, in_state = (token >= 0) & (token < num_tokens), (token < 0) & (token >= earliest)
    new = tl.load(inputs + token * row_stride + channel, in_run & is_channel, other=0.0)
    old = tl.load(state + (HISTORY + token) * NUM_CHANNELS + channel, in_state & is_channel, 0.0)
    return new.to(tl.float32) + old


@triton.jit  # type: ignore[untyped-decorator]
def convolve(
    out: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    groups: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,  # the kernel size, less one
    PADDED_HISTORY: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
    HAS_SILU: tl.constexpr,
) -> None:
    """Convolve one tile of channels."""
    group = groups + 2 * tl.program_id(0)
    channel = (tl.program_id(1) * CHANNEL_TILE + tl.arange(0, CHANNEL_TILE))[None, :]
    is_channel = channel < NUM_CHANNELS
    for run in range(tl.load(group), tl.load(group + 1)):
        first_row, num_tokens = tl.load(runs + 4 * run), tl.load(runs + 4 * run + 1).to(tl.int32)
        source, target = tl.load(runs + 4 * run + 2), tl.load(runs + 4 * run + 3)
        inputs, state = x + first_row * x_stride, states + source * HISTORY * NUM_CHANNELS
        earliest = tl.where(source >= 0, -HISTORY, 0)  # only zeros precede a sequence
        for tile_start in range(0, num_tokens, TOKEN_TILE):
            token = (tile_start + tl.arange(0, TOKEN_TILE))[:, None]
            total = tl.zeros([TOKEN_TILE, CHANNEL_TILE], tl.float32)
            total += tl.load(bias + channel, is_channel, other=0.0)
            for tap in tl.static_range(HISTORY + 1):
                tap_token = token + (tap - HISTORY)
                tap_input = _load_history(
                    inputs,
                    x_stride,
                    num_tokens,
                    state,
                    earliest,
                    tap_token,
                    channel,
                    NUM_CHANNELS,
                    HISTORY,
                )
                total += tap_input * tl.load(weight + tap * NUM_CHANNELS + channel, is_channel, 0.0)
            if HAS_SILU:
                total *= tl.sigmoid(total)
            offset = (first_row + token) * NUM_CHANNELS + channel
            tl.store(
                out + offset, total.to(out.dtype.element_ty), (token < num_tokens) & is_channel
            )

        index = tl.arange(0, PADDED_HISTORY)[:, None]
        last = num_tokens - HISTORY + index
        history = _load_history(
            inputs, x_stride, num_tokens, state, earliest, last, channel, NUM_CHANNELS, HISTORY
        )
        tl.debug_barrier()  # the target may be the source, which other threads read
        new_state = states + (target * HISTORY + index) * NUM_CHANNELS + channel
        tl.store(new_state, history, (index < HISTORY) & is_channel)
        tl.debug_barrier()  # the next run may read the target


@triton.jit  # type: ignore[untyped-decorator]
def _softplus(x: tl.tensor) -> tl.tensor:
    """Compute `log(1 + exp(x))`. A series replaces the logarithm where adding 1 would round."""
    y = tl.exp(-tl.abs(x))
    series = y * (1 - y * (1 / 2 - y * (1 / 3 - y / 4)))
    return tl.maximum(x, 0.0) + tl.where(y < 0.03, series, tl.log(1 + y))


@triton.jit  # type: ignore[untyped-decorator]
def scan(
    out: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    groups: tl.tensor,
    queries: tl.tensor,  # a selective scan's `c`
    query_stride: tl.tensor,
    keys: tl.tensor,  # its `b`
    key_stride: tl.tensor,
    values: tl.tensor,  # its `x`
    value_stride: tl.tensor,
    steps: tl.tensor,  # its `dt`, or the delta rule's `a`
    step_stride: tl.tensor,
    betas: tl.tensor,  # the delta rule's `b`
    beta_stride: tl.tensor,
    rates: tl.tensor,
    dt_biases: tl.tensor,
    skips: tl.tensor,  # a selective scan's `d`
    min_step: tl.tensor,
    max_step: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    IS_DELTA_RULE: tl.constexpr,
) -> None:
    """Run the delta rule or a selective scan on some columns of one head's state."""
    group, head = groups + 2 * tl.program_id(0), tl.program_id(1)
    key_dim = tl.arange(0, PADDED_KEY_SIZE)
    value_dim = tl.program_id(2) * VALUE_TILE + tl.arange(0, VALUE_TILE)
    is_key, is_value = key_dim < KEY_SIZE, value_dim < VALUE_SIZE
    key_column = head // HEADS_PER_KEY * KEY_SIZE + key_dim
    value_column = head * VALUE_SIZE + value_dim
    tile = states + (head * KEY_SIZE + key_dim[:, None]) * VALUE_SIZE + value_dim[None, :]
    in_tile, slot_size = is_key[:, None] & is_value[None, :], NUM_HEADS * KEY_SIZE * VALUE_SIZE
    rate, dt_bias = tl.load(rates + head), tl.load(dt_biases + head)
    for run in range(tl.load(group), tl.load(group + 1)):
        first_row, num_tokens = tl.load(runs + 4 * run), tl.load(runs + 4 * run + 1)
        source, target = tl.load(runs + 4 * run + 2), tl.load(runs + 4 * run + 3)
        is_stored = key_dim[:, None] < tl.where(source >= 0, KEY_SIZE, 0)  # a first run has zeros
        state = tl.load(tile + source * slot_size, in_tile & is_stored, other=0.0)
        for row in range(first_row, first_row + num_tokens):
            query = tl.load(queries + row * query_stride + key_column, is_key, 0.0).to(tl.float32)
            key = tl.load(keys + row * key_stride + key_column, is_key, 0.0).to(tl.float32)
            value = tl.load(values + row * value_stride + value_column, is_value, other=0.0)
            value = value.to(tl.float32)
            step = _softplus(tl.load(steps + row * step_stride + head).to(tl.float32) + dt_bias)
            if IS_DELTA_RULE:
                beta = tl.sigmoid(tl.load(betas + row * beta_stride + head).to(tl.float32))
                query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_SIZE)
                key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
                state *= tl.exp(rate * step)
                update = (value - tl.sum(key[:, None] * state, 0)) * beta
                state += key[:, None] * update[None, :]
                result = tl.sum(query[:, None] * state, 0)
            else:
                step = tl.minimum(tl.maximum(step, min_step), max_step)
                state = state * tl.exp(rate * step) + key[:, None] * (value * step)[None, :]
                result = tl.sum(query[:, None] * state, 0) + tl.load(skips + head) * value
            offset = row * NUM_HEADS * VALUE_SIZE + value_column
            tl.store(out + offset, result.to(out.dtype.element_ty), is_value)
        tl.debug_barrier()  # the target may be the source, which other threads read
        tl.store(tile + target * slot_size, state, in_tile)
        tl.debug_barrier()  # the next run may read the target


def choose_constants(spec: RecurrentSpec) -> dict[str, int]:
    """Return what a layer's kernel is compiled for, and the compiler's options.

    Loads are not pipelined, since a run may read the state that the run before it stores.
    """
    if isinstance(spec, CausalConvSpec):
        return {
            "NUM_CHANNELS": spec.num_channels,
            "HISTORY": spec.kernel_size - 1,
            "PADDED_HISTORY": triton.next_power_of_2(spec.kernel_size),
            "TOKEN_TILE": _CONV_TOKENS,
            "CHANNEL_TILE": _CONV_CHANNELS,
            "HAS_SILU": spec.activation == Activation.SILU,
            "num_warps": 4,
            "num_stages": 1,
        }
    num_heads, key_size, value_size = spec.state_shape
    num_key_heads = spec.num_key_heads if isinstance(spec, DeltaRuleSpec) else spec.num_groups
    padded_key_size = triton.next_power_of_2(key_size)
    return {
        "NUM_HEADS": num_heads,
        "HEADS_PER_KEY": num_heads // num_key_heads,
        "KEY_SIZE": key_size,
        "PADDED_KEY_SIZE": padded_key_size,
        "VALUE_SIZE": value_size,
        "VALUE_TILE": min(_SCAN_VALUES // padded_key_size, triton.next_power_of_2(value_size)),
        "IS_DELTA_RULE": isinstance(spec, DeltaRuleSpec),
        "num_warps": 1,
        "num_stages": 1,
    }


def recurrence(layer: RecurrentLayer, metadata: StateMetadata, inputs: Sequence[Tensor]) -> Tensor:
    """Launch a layer's kernel. The launch depends on no tensor's values, so it can be captured."""
    spec, constants, num_groups = layer.spec, choose_constants(layer.spec), len(metadata.groups)
    out = inputs[0].new_empty(len(inputs[0]), layer.output_width)
    common = out, layer.states, metadata.runs, metadata.groups
    strided = [(x, x.stride(0)) for x in inputs]
    if isinstance(spec, CausalConvSpec):
        num_tiles = triton.cdiv(spec.num_channels, _CONV_CHANNELS)
        convolve[num_groups, num_tiles](*common, *strided[0], *layer.parameters, **constants)
        return out if constants["HAS_SILU"] else ACTIVATIONS[spec.activation](out)
    num_heads, _, value_size = spec.state_shape
    launch = scan[num_groups, num_heads, triton.cdiv(value_size, constants["VALUE_TILE"])]
    if isinstance(spec, DeltaRuleSpec):
        query, key, value, a, b = strided
        launch(
            *common, *query, *key, *value, *a, *b, *layer.parameters, None, 0.0, 0.0, **constants
        )
    else:
        (x, b, c, dt), limits = strided, map(float, spec.dt_limits)
        launch(*common, *c, *b, *x, *dt, None, 0, *layer.parameters, *limits, **constants)
    return out
