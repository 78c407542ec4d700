"""The PyTorch executor's stateless operations and its attention, against float64 NumPy."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from berth.inference.config import EngineConfig
from berth.inference.executor_interface import ForwardBatch, KVCacheMetadata, KVCacheSpec
from berth.inference.executors.torch import attention
from berth.models.layers import (
    Activation,
    AttentionSpec,
    LinearSpec,
    MoESpec,
    NormSpec,
    ParameterSpec,
)
from berth.models.moe import declare_router
from berth.models.rope import RopeConfig, RopeSpec
from berth.protocol.engine_limits import BLOCK_SIZE, count_blocks
from tests.support.engines import as_array

NUM_TOKENS = 40


def normal(*shape, seed=0):
    """Return random multiples of 1/32, which every floating-point type holds exactly."""
    return np.round(np.random.default_rng([seed, *shape]).normal(size=shape) * 32) / 32


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def swiglu_oai(gate, up):
    gate = np.minimum(gate, 7)
    return gate * sigmoid(1.702 * gate) * (up.clip(-7, 7) + 1)


def activate(activation, x):
    function = {
        Activation.NONE: lambda x: x,
        Activation.GELU_TANH: gelu_tanh,
        Activation.SILU: lambda x: x * sigmoid(x),
        Activation.SIGMOID: sigmoid,
        Activation.RELU_SQUARED: lambda x: np.maximum(x, 0) ** 2,
        Activation.SILU_AND_MUL: lambda gate, up: gate * sigmoid(gate) * up,
        Activation.GELU_TANH_AND_MUL: lambda gate, up: gelu_tanh(gate) * up,
        Activation.SWIGLU_OAI: swiglu_oai,
    }[activation]
    return function(*np.split(x, 2 if activation.is_gated else 1, -1))


def run_tokens(executor, start=0, end=NUM_TOKENS, logits_positions=None):
    """Run some tokens of the sequence whose token i is at position i."""
    positions = list(range(start, end))
    zeros, table = [0] * len(positions), list(range(count_blocks(end)))
    wanted = positions if logits_positions is None else logits_positions
    batch = ForwardBatch(
        dict.fromkeys(executor.kv_cache_specs, KVCacheMetadata(positions, zeros, table)),
        input_ids=positions,
        positions=positions,
        request_start_per_token=zeros,
        logits_indices=[position - start for position in wanted],
    )
    return as_array(executor.forward(batch))


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max(initial=0))


@pytest.mark.parametrize("activation", [each for each in Activation if each != Activation.GELU])
def test_a_matrix_for_each_head_with_each_activation(load_operations, activation):
    x, weights, biases = 2 * normal(NUM_TOKENS, 3 * 8), normal(3, 6, 8), normal(3, 6)
    tensors = {f"w.{i}.weight": weights[i] for i in range(3)}
    tensors |= {f"w.{i}.bias": biases[i] for i in range(3)}
    spec = LinearSpec({"w.*": 6}, 8, bias=True, activation=activation, num_experts=3)
    executor = load_operations(lambda ops, x: ops.linear_per_head(x, spec), [x], tensors)
    expected = activate(
        activation, np.einsum("thi,hoi->tho", x.reshape(-1, 3, 8), weights) + biases
    )
    assert_close(run_tokens(executor), expected.reshape(NUM_TOKENS, -1))


def test_elementwise_operations_leave_their_inputs_as_they_were(load_operations):
    x, y, gate = normal(NUM_TOKENS, 6), normal(NUM_TOKENS, 6, seed=1), normal(NUM_TOKENS, 1)
    tensors = {"each": normal(6), "one": np.array([-1.5])}
    heads = x.reshape(-1, 2, 3)
    expected = [
        x * y,
        x * activate(Activation.RELU_SQUARED, y) + x,
        x * sigmoid(gate) + y,
        x,
        0.3 * x + y,
        x * tensors["each"] + y,
        x * -1.5,
        2 * np.tanh(x * 3 / 2),
        (heads / np.sqrt((heads**2).mean(2, keepdims=True) + 0.01)).reshape(x.shape),
        np.stack([gate[:, 0], x[:, 5], x[:, 0], x[:, 5], y[:, 1], y[:, 0]], 1),
        x[:, ::-1],
        y,
    ]

    def forward(ops, x, y, gate):
        results = [
            ops.multiply(x, y),
            ops.multiply(x, y, Activation.RELU_SQUARED, residual=x),
            ops.multiply(x, gate, Activation.SIGMOID, residual=y),
            ops.scale(x, 1),
            ops.scale(x, 0.3, residual=y),
            ops.scale(x, ParameterSpec("each", (6,)), residual=y),
            ops.scale(x, ParameterSpec("one", (1,))),
            ops.softcap(ops.scale(x, 3), 2),
            ops.norm(x, NormSpec("absent", 3, 0.01, has_weight=False)),
            ops.take_columns([x, gate, y], [6, 5, 0, 5, 8, 7]),
            ops.take_columns([x], range(5, -1, -1)),
            y,
        ]
        return ops.take_columns(results, range(6 * len(results)))

    executor = load_operations(forward, [x, y, gate], tensors)
    assert not executor.has_recurrent_state
    assert_close(run_tokens(executor), np.concatenate(expected, 1))


def mix_experts(spec, tensors, x, logits):
    scores = np.exp(logits) / np.exp(logits).sum() if spec.scoring == "softmax" else sigmoid(logits)
    biased = scores + (tensors["bias"] if spec.selection_bias else 0)
    groups = np.split(np.arange(len(scores)), spec.num_groups)
    groups.sort(key=lambda group: -np.sort(biased[group])[-2:].sum())
    allowed = np.concatenate(groups[: spec.top_k_groups])
    chosen, out = sorted(allowed, key=lambda expert: -biased[expert])[: spec.top_k], 0
    for i in chosen:
        weight = (
            scores[i] * spec.routed_scale * (tensors["factors"][i] if spec.expert_scales else 1)
        )
        weight /= scores[chosen].sum() + spec.renormalize_eps if spec.renormalize else 1
        inner = tensors[f"up.{i}.weight"] @ x + tensors[f"up.{i}.bias"]
        inner = activate(spec.gate_up_proj.activation, inner)
        out += weight * (tensors[f"down.{i}.weight"] @ inner + tensors[f"down.{i}.bias"])
    return out


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02)])
@pytest.mark.parametrize(
    ("activation", "options"),
    [
        (Activation.SWIGLU_OAI, {}),
        (Activation.RELU_SQUARED, {"renormalize": False, "scoring": "sigmoid"}),
        (Activation.GELU_TANH_AND_MUL, {"expert_scales": ParameterSpec("factors", (12,))}),
        (
            Activation.SILU_AND_MUL,
            {"scoring": "sigmoid", "selection_bias": ParameterSpec("bias", (12,))}
            | {"num_groups": 4, "top_k_groups": 2, "routed_scale": 2.5, "renormalize_eps": 0.1},
        ),
    ],
)
def test_routers_choose_and_weight_experts(
    load_operations, activation, options, precision, tolerance
):
    x, inner = normal(NUM_TOKENS, 8), 5 if activation.is_gated else 10
    # The experts' logits are so close that bfloat16 cannot order them.
    router = normal(8) / 4 + np.random.default_rng(0).normal(0, 2e-3, (12, 8))
    tensors = {"router.weight": router, "bias": normal(12) / 500 - 2, "factors": normal(12, seed=1)}
    for i in range(12):
        tensors |= {f"up.{i}.weight": normal(10, 8, seed=i), f"up.{i}.bias": normal(10, seed=i)}
        tensors |= {
            f"down.{i}.weight": normal(7, inner, seed=i),
            f"down.{i}.bias": normal(7, seed=i),
        }
    up = LinearSpec({"up.*": 10}, 8, bias=True, activation=activation, num_experts=12)
    down = LinearSpec({"down.*": 7}, inner, bias=True, num_experts=12)
    spec = replace(MoESpec(up, down, top_k=3, renormalize=True), **options)

    def forward(ops, x):
        x = ops.select_logits_rows(x)
        return ops.fused_moe(x, ops.linear(x, declare_router("router", 12, 8)), spec)

    executor = load_operations(forward, [x], tensors, precision=precision)
    expected = np.array([mix_experts(spec, tensors, row, router @ row) for row in x])
    assert_close(run_tokens(executor), expected, tolerance)
    assert run_tokens(executor, logits_positions=[]).shape == (0, 7)


def rotate(spec, x):
    heads, half = x.reshape(len(x), -1, spec.head_size).copy(), spec.rotary_size // 2
    positions, (beta, length) = np.arange(len(x))[:, None, None], spec.position_scale
    turns = np.exp(1j * positions * spec.config.rope_theta ** (-np.arange(half) / half))
    pairs = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * turns
    pairs *= 1 + beta * np.log(1 + positions // length)
    heads[..., : 2 * half] = np.concatenate([pairs.real, pairs.imag], 2)
    return heads.reshape(x.shape)


def attend(spec, sinks, query, key, value):
    query, key, value = (x.reshape(NUM_TOKENS, -1, spec.head_size) for x in (query, key, value))
    value = key[..., : spec.latent_size] if spec.latent_size else value
    out = np.zeros((NUM_TOKENS, spec.num_heads, spec.value_size))
    for row, head in np.ndindex(out.shape[:2]):
        first = max(0, row + 1 - (spec.sliding_window or NUM_TOKENS))
        visible = slice(first, row + 1), head * spec.num_kv_heads // spec.num_heads
        weights = np.exp(key[visible] @ query[row, head] * spec.scale)
        total = weights.sum() + (np.exp(sinks[head]) if spec.sinks else 0)
        out[row, head] = weights @ value[visible] / total
    return out.reshape(NUM_TOKENS, -1)


SINKS = ParameterSpec("sinks", (4,))
ATTENTION_SPECS = [
    AttentionSpec(4, 2, 16, 0.3, sinks=SINKS),
    AttentionSpec(4, 4, 12, 0.2, sinks=SINKS, sliding_window=9),
    AttentionSpec(4, 1, 576, 0.05, latent_size=512),
    AttentionSpec(4, 1, 24, 0.2, latent_size=20, sinks=SINKS),
    AttentionSpec(4, 2, 512, 0.04),
]
# Each step's first position, its end, and the positions that need logits.
STEPS = [(0, 12, []), (12, 30, [12, 13, 14, 20, 22, 29]), (30, 31, [30]), (31, 40, [39])]


def load_attention_layers(load_operations, specs=ATTENTION_SPECS, **settings):
    """Load layers of every shape. Each has a second one, which reads its cache from logits rows."""
    query, key, value = (normal(NUM_TOKENS, 4 * 576, seed=seed) for seed in range(3))
    sinks, expected = np.array([-1.3, 0.7, 2.9, 6.1]), []

    def declare(spec):
        rope = RopeSpec(RopeConfig(), spec.head_size, 8, 512, position_scale=(0.2, 7))
        return rope, spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size

    for spec in specs:
        rope, query_width, kv_width = declare(spec)
        kv = rotate(rope, key[:, :kv_width]), value[:, :kv_width]
        for x in query, value:
            expected.append(attend(spec, sinks, rotate(rope, x[:, :query_width]), *kv))
    expected = np.concatenate(expected, 1)

    def forward(ops, query, key, value):
        outputs = []
        for spec in specs:
            rope, query_width, kv_width = declare(spec)
            (q,), (second_q,) = (ops.split(x, [query_width]) for x in (query, value))
            (k,), (v,) = (ops.split(x, [kv_width]) for x in (key, value))
            q, k = ops.apply_rope(q, rope), ops.apply_rope(k, rope)
            attended = ops.attention(spec, q, k, None if spec.latent_size else v)
            second_q = ops.apply_rope(ops.select_logits_rows(second_q), rope)
            outputs += [ops.select_logits_rows(attended), ops.attention(spec, second_q)]
        return ops.take_columns(outputs, range(expected.shape[1]))

    return load_operations(forward, [query, key, value], {"sinks": sinks}, **settings), expected


@pytest.mark.parametrize(
    ("precision", "tolerance", "max_values"),
    [("float32", 1e-5, 2**26), ("float32", 1e-5, 300), ("bfloat16", 0.02, 2**26)],
)
def test_sinks_latents_large_heads_and_shared_caches_in_one_model(
    load_operations, monkeypatch, precision, tolerance, max_values
):
    monkeypatch.setattr(attention, "_MAX_TEMPORARY_VALUES", max_values)
    executor, expected = load_attention_layers(load_operations, precision=precision)
    assert_close(run_tokens(executor), expected, tolerance)
    for start, end, positions in STEPS:
        assert_close(run_tokens(executor, start, end, positions), expected[positions], tolerance)


def test_the_check_at_start_up_covers_every_shape_of_attention(load_operations, monkeypatch):
    kernels = pytest.importorskip("berth.inference.executors.torch.triton_attention")
    executor, _ = load_attention_layers(load_operations)
    checked = []

    def kernel(group_size, out, queries, layer, metadata):
        checked.append((layer.cache.shape.head_size, layer.sinks is not None))
        attention.reference_decode_attention(out, queries, layer, metadata)

    monkeypatch.setattr(kernels, "decode_attention", kernel)
    assert executor.enable_triton_attention()
    assert checked == [(spec.head_size, bool(spec.sinks)) for spec in ATTENTION_SPECS]


def test_triton_attends_from_logits_rows(load_operations, monkeypatch):
    """Rows of one sequence that are not consecutive form a decode group, as beams do."""
    kernels = pytest.importorskip("berth.inference.executors.torch.triton_attention")
    monkeypatch.setattr(kernels, "_MAX_SPLITS", 1)
    executor, expected = load_attention_layers(load_operations, [ATTENTION_SPECS[3]])
    executor._graph.decode_attention = partial(kernels.decode_attention, 4)
    executor._packer.max_group_size = 4
    assert executor.enable_graphs(lambda forward: forward, [2])
    for start, end, positions in STEPS:
        assert_close(run_tokens(executor, start, end, positions), expected[positions])


def test_each_pool_has_its_own_size_and_a_latent_cache_has_no_values(load_operations, monkeypatch):
    sizes = {KVCacheSpec(): 7, KVCacheSpec(9): 3}
    monkeypatch.setattr(EngineConfig, "count_pool_blocks", lambda _, spec: sizes[spec])
    executor, _ = load_attention_layers(load_operations)
    tensors = [x for layer in executor._graph.kv_cache.layers for x in (layer.keys, layer.values)]
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    full_width, window_width = 2 * 2 * 16 + 576 + 24 + 2 * 2 * 512, 2 * 4 * 12
    # Each pool has one more block, for the padding rows of CUDA graphs.
    assert sum(storages.values()) == 4 * BLOCK_SIZE * (8 * full_width + 4 * window_width)
