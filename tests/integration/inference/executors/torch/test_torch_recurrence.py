"""The recurrent operations, plain and in Triton, against a float64 loop over tokens."""

import random
from itertools import pairwise
from weakref import WeakSet

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from berth.inference.executor_interface import NO_STATE, DeviceOutOfMemory, ForwardBatch, StateRun
from berth.inference.executors.torch import recurrent
from berth.inference.executors.torch.state_runs import StateMetadata, find_independent_groups
from berth.models.layers import Activation, ParameterSpec
from berth.models.recurrent import CausalConvSpec, DeltaRuleSpec, SelectiveScanSpec
from berth.protocol.engine_limits import GPU_MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS
from tests.support.engines import DEVICE, as_array

NUM_SLOTS, NUM_TOKENS = 8, 200
A_LOG, DT_BIAS, D = (ParameterSpec(name, (4,)) for name in ("a_log", "dt_bias", "d"))
SPECS = {
    "conv": CausalConvSpec("conv", 20, 4, bias=True, activation=Activation.SILU),
    "bare conv": CausalConvSpec("conv", 5, 3),
    "delta rule": DeltaRuleSpec(2, 4, 12, 20, A_LOG, DT_BIAS),
    "scan": SelectiveScanSpec(4, 2, 20, 12, A_LOG, DT_BIAS, D, dt_limits=(0.05, 2)),
}
# Each batch's runs, as (tokens, source slot, target slot).
BATCHES = [
    [(5, NO_STATE, 0), (1, NO_STATE, 1), (2, NO_STATE, 7)],
    [(1, 0, 2), (1, 0, 3), (1, 0, 0), (1, 1, 1)],  # forks, of which the last is in place
    [(3, 2, 4), (1, 4, 5), (1, 5, 6), (2, 6, 6), (1, NO_STATE, 3)],  # a chain, and a reused slot
    [(1, 0, 7), (1, 1, 0), (1, 7, 1), (1, 4, 2), (1, 5, 2)],  # a swap, and a slot written twice
    [(1, slot, slot) for slot in range(NUM_SLOTS)],
]
LONG_BATCHES = [[(150, NO_STATE, 0), (64, 0, 1)], [(65, 1, 1), (1, 0, 0)]]
TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}  # one rounding of the output
NOISE = 2e-6 if DEVICE == "cpu" else 2e-5  # of the float32 state; a GPU's exp is approximate


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step_conv(spec, tensors, state, x):
    window = np.vstack([state, x])
    out = np.einsum("tc,ct->c", window, tensors["conv.weight"][:, 0])
    if spec.bias:
        out += tensors["conv.bias"]
    return out * sigmoid(out) if spec.activation == Activation.SILU else out, window[1:]


def step_delta_rule(spec, tensors, state, q, k, v, a, b):
    q, k = (x.reshape(spec.num_key_heads, -1) for x in (q, k))
    q, k = (x / np.sqrt((x**2).sum(1, keepdims=True) + 1e-6) for x in (q, k))
    decay = np.exp(-np.exp(tensors["a_log"]) * np.logaddexp(0, a + tensors["dt_bias"]))
    state, out = state * decay[:, None, None], []
    for head, value in enumerate(v.reshape(spec.num_value_heads, -1)):
        shared = head * spec.num_key_heads // spec.num_value_heads
        state[head] += np.outer(k[shared], (value - k[shared] @ state[head]) * sigmoid(b[head]))
        out.append(q[shared] @ state[head] / np.sqrt(spec.key_size))
    return np.concatenate(out), state


def step_scan(spec, tensors, state, x, b, c, dt):
    b, c = (y.reshape(spec.num_groups, -1) for y in (b, c))
    step = np.logaddexp(0, dt + tensors["dt_bias"]).clip(*spec.dt_limits)
    state, out = state * np.exp(-np.exp(tensors["a_log"]) * step)[:, None, None], []
    for head, value in enumerate(x.reshape(spec.num_heads, -1)):
        group = head * spec.num_groups // spec.num_heads
        state[head] += np.outer(b[group], value * step[head])
        out.append(c[group] @ state[head] + tensors["d"][head] * value)
    return np.concatenate(out), state


class Recurrence:
    """An executor of one recurrent operation, and the states that it should hold."""

    def __init__(self, load_operations, spec, precision="float32", gate_scale=2):
        self.spec, self.tolerance = spec, TOLERANCES[precision]
        self.rng = rng = np.random.default_rng(0)
        self.tensors = {name: rng.normal(size=4) for name in ("dt_bias", "d")}
        self.tensors["a_log"] = np.array([-6.0, -2, 0, 3])  # from a long memory to almost none
        if isinstance(spec, CausalConvSpec):
            widths, self.step = [spec.num_channels], step_conv
            self.tensors["conv.weight"] = rng.normal(size=spec.weight_spec.shape)
            self.tensors["conv.bias"] = rng.normal(size=spec.num_channels)
        elif isinstance(spec, DeltaRuleSpec):
            widths, self.step = [24, 24, 80, 4, 4], step_delta_rule
        else:
            widths, self.step = [80, 24, 24, 4], step_scan
        inputs = (rng.normal(0, gate_scale if w == 4 else 1, (NUM_TOKENS, w)) for w in widths)
        dtype = getattr(torch, precision)
        self.inputs = [torch.from_numpy(x).to(dtype).double().numpy() for x in inputs]

        def forward(ops, *inputs):
            if isinstance(spec, CausalConvSpec):
                return ops.causal_conv1d(*inputs, spec)
            is_delta_rule = isinstance(spec, DeltaRuleSpec)
            return (ops.gated_delta_rule if is_delta_rule else ops.selective_scan)(spec, *inputs)

        settings = {"precision": precision, "num_state_slots": NUM_SLOTS}
        self.executor = load_operations(forward, self.inputs, self.tensors, **settings)
        (self.layer,) = self.executor._graph.recurrent_layers
        self.executor._replays.clear()  # on a GPU, the fast paths are on from the start
        self.executor._graph.recurrent_kernel = recurrent.reference_recurrence
        self.forget()

    def forget(self):
        """Fill the slots with NaN, which a first run must not read."""
        self.layer.states.fill_(np.nan)
        self.states = np.full((NUM_SLOTS, *self.spec.state_shape), np.nan)

    def use_triton(self):
        kernels = pytest.importorskip("berth.inference.executors.torch.triton_recurrent")
        self.executor._graph.recurrent_kernel = kernels.recurrence
        return kernels

    def check(self, runs):
        batch, expected = ForwardBatch({}), []
        for num_tokens, source, target in runs:
            batch.state_runs.append(StateRun(len(expected), num_tokens, source, target))
            state = np.zeros(self.spec.state_shape) if source == NO_STATE else self.states[source]
            for token in self.rng.integers(NUM_TOKENS, size=num_tokens).tolist():
                row = (x[token] for x in self.inputs)
                out, state = self.step(self.spec, self.tensors, state, *row)
                expected.append(out)
                batch.input_ids.append(token)
            self.states[target] = state
        batch.positions = batch.request_start_per_token = [0] * len(expected)
        batch.logits_indices = list(range(len(expected)))
        actual = as_array(self.executor.forward(batch))
        noise = NOISE * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, self.tolerance, noise, equal_nan=False)
        np.testing.assert_allclose(as_array(self.layer.states), self.states, 5 * NOISE, 5 * NOISE)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", SPECS)
def test_forks_chains_and_long_runs_match_the_reference(load_operations, name, precision):
    recurrence = Recurrence(load_operations, SPECS[name], precision)
    assert recurrence.executor.has_recurrent_state
    for runs in BATCHES + LONG_BATCHES:
        recurrence.check(runs)


@pytest.mark.parametrize("name", SPECS)
def test_small_pieces_and_extreme_gates_match_the_reference(load_operations, name, monkeypatch):
    monkeypatch.setattr(recurrent, "_MAX_TEMPORARY_VALUES", 30)
    recurrence = Recurrence(load_operations, SPECS[name], gate_scale=60)
    for runs in BATCHES + LONG_BATCHES:
        recurrence.check(runs)


@pytest.mark.parametrize("name", SPECS)
def test_the_triton_kernels_match_the_reference(load_operations, name, monkeypatch):
    """The interpreter takes milliseconds for each token, so only a GPU gets every case."""
    batches = BATCHES[:4] if DEVICE == "cpu" else BATCHES + LONG_BATCHES
    for precision in ["float32"] if DEVICE == "cpu" else TOLERANCES:
        recurrence = Recurrence(load_operations, SPECS[name], precision, gate_scale=10)
        kernels = recurrence.use_triton()
        # The convolutions and the delta rule now take several tiles, of which the last is partial.
        monkeypatch.setattr(kernels, "_CONV_TOKENS", 2)
        monkeypatch.setattr(kernels, "_CONV_CHANNELS", 16)
        monkeypatch.setattr(kernels, "_SCAN_VALUES", 256 if name == "delta rule" else 512)
        for runs in batches:
            recurrence.check(runs)


def test_padding_rows_leave_every_state_as_it_is(load_operations):
    recurrence = Recurrence(load_operations, SPECS["bare conv"])
    recurrence.use_triton()
    assert recurrence.executor.enable_graphs(lambda forward: forward, [8])
    recurrence.forget()
    for runs in [[(1, NO_STATE, slot) for slot in range(NUM_SLOTS)], [(1, 5, 5)], BATCHES[1]]:
        recurrence.check(runs)
        assert len(recurrence.executor._graph.batch.input_ids) == 8


@pytest.mark.parametrize("fault", ["output", "state", "padding"])
def test_a_kernel_that_disagrees_is_not_used(load_operations, monkeypatch, caplog, fault):
    def wrong_kernel(layer, metadata, inputs):
        out = recurrent.reference_recurrence(layer, metadata, inputs)
        {"output": out, "state": layer.states[0], "padding": layer.states[-1]}[fault].mul_(1.01)
        return out

    kernels = pytest.importorskip("berth.inference.executors.torch.triton_recurrent")
    monkeypatch.setattr(kernels, "recurrence", wrong_kernel)
    recurrence = Recurrence(load_operations, SPECS["delta rule"])
    assert not recurrence.executor.enable_triton_recurrence()
    assert "recurrence" not in recurrence.executor.description
    assert "without the Triton kernels for recurrent layers" in caplog.text
    recurrence.check(BATCHES[0])


def test_running_out_of_memory_changes_only_the_target_slots(load_operations, monkeypatch):
    recurrence, advance = Recurrence(load_operations, SPECS["scan"]), recurrent._advance
    recurrence.check(BATCHES[0])
    before = as_array(recurrence.layer.states)
    runs = [StateRun(0, 1, 0, 2), StateRun(1, 1, 0, 3), StateRun(2, 2, 1, 4)]
    batch = ForwardBatch({}, input_ids=[1, 2, 3, 4], positions=[0] * 4, state_runs=runs)

    def fail_in_the_last_run(layer, state, inputs):
        result = advance(layer, state, inputs)
        return result if len(state) == 2 else torch.empty(2**50, device=DEVICE)

    with monkeypatch.context() as patch, pytest.raises(DeviceOutOfMemory):
        patch.setattr(recurrent, "_advance", fail_in_the_last_run)
        recurrence.executor.execute_model(batch, [])
    others = [0, 1, 5, 6, 7]
    np.testing.assert_array_equal(as_array(recurrence.layer.states)[others], before[others])
    recurrence.check([run[1:] for run in runs])


class Allocations(TorchDispatchMode):
    """Counts PyTorch's operations, and the most bytes that their new tensors hold at once."""

    def __init__(self):
        super().__init__()
        self.num_operations, self.peak_bytes, self._storages = 0, 0, WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.num_operations += 1
            if not function._schema.is_mutable:
                self._storages.add(result.untyped_storage())
                self.peak_bytes = max(self.peak_bytes, sum(x.nbytes() for x in self._storages))
        return result


@pytest.mark.parametrize(
    "spec",
    [
        CausalConvSpec("conv", 10240, 4, activation=Activation.SILU),
        DeltaRuleSpec(16, 48, 128, 128, A_LOG, DT_BIAS),
        SelectiveScanSpec(128, 8, 64, 128, A_LOG, DT_BIAS, D),
    ],
)
@pytest.mark.parametrize(
    ("num_runs", "num_tokens"), [(MAX_NUM_SEQS, 1), (1, GPU_MAX_NUM_BATCHED_TOKENS)]
)
def test_a_full_step_needs_few_operations_and_bounded_memory(spec, num_runs, num_tokens):
    """PyTorch's meta device has shapes but no values, so a read by the host would fail too."""
    runs = [StateRun(i * num_tokens, num_tokens, i, i) for i in range(num_runs)]
    with torch.device("meta"):
        parameters = [torch.empty(spec.state_shape[0])] * (2 + hasattr(spec, "d"))
        if isinstance(spec, CausalConvSpec):
            parameters = [torch.empty(4, spec.num_channels), torch.empty(spec.num_channels)]
        layer = recurrent.RecurrentLayer(spec, parameters)
        layer.allocate(num_runs)
        inputs = [torch.empty(num_runs * num_tokens, w).bfloat16() for w in layer.input_widths]
        metadata = StateMetadata(runs, torch.tensor(runs), None)
    with Allocations() as allocations:
        recurrent.reference_recurrence(layer, metadata, inputs)
    assert allocations.peak_bytes < 384 * 2**20
    assert allocations.num_operations < 1000


def test_no_step_writes_a_slot_twice():
    """A CPU would make the two writes in order, but a GPU need not."""
    runs = [StateRun(0, 1, 4, 2), StateRun(1, 1, 4, 3), StateRun(2, 1, 5, 2), StateRun(3, 1, 6, 6)]
    assert StateMetadata(runs, None, None).steps == [range(2), range(2, 4)]


def test_groups_of_runs_are_independent_and_as_small_as_they_can_be():
    rng = random.Random(0)
    for _ in range(300):
        runs = [StateRun(i, 1, rng.randrange(-1, 14), rng.randrange(14)) for i in range(7)]
        cuts = [
            cut
            for cut in range(len(runs) + 1)
            if not any(
                early.target_slot in late[2:] or late.target_slot == early.source_slot
                for early in runs[:cut]
                for late in runs[cut:]
            )
        ]
        assert find_independent_groups(runs) == list(pairwise(cuts))
