"""The kernels that keep a state, on runs that fork, chain and update in place."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from berth.inference.executor_interface import NO_STATE
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.memory import allocate_lazily
from tests.support import numpy_kernels
from tests.support.kernels import ACTIVATIONS, int32, random_normal, run_kernel

pytestmark = pytest.mark.parametrize("isa", _kernels.instruction_sets())
fewer_examples = settings(max_examples=settings().max_examples // 8)
NUM_TOKENS = 80
cut_points = st.sets(st.integers(1, NUM_TOKENS - 1), max_size=6)


class Layer:
    """A layer with random inputs for one sequence. Its slots begin as NaN."""

    def __init__(self, isa, slot_size, output_width):
        self.isa, self.output_width = isa, output_width
        self.slots = allocate_lazily((4, max(slot_size, 1)), np.float32)
        self.slots[:] = np.nan

    def run(self, *requests):
        """Run one batch. A request is a list of (the sequence's tokens, source, target)."""
        tokens, runs, starts = [], [], []
        for request in requests:
            start = len(tokens)
            for own, source, target in request:
                runs += len(tokens), len(own), source, target
                tokens += own
                starts += [start] * len(own)
        out = np.empty((len(tokens), self.output_width), np.float32)
        name, *arguments = self.describe(tokens, (self.slots, int32(runs), int32(starts)))
        run_kernel(self.isa, name, len(runs) // 4, out, *arguments)
        return out


class Convolution(Layer):
    def __init__(self, isa, channels, kernel_size):
        super().__init__(isa, channels * (kernel_size - 1), channels)
        self.x, self.bias = random_normal(NUM_TOKENS, channels), random_normal(channels)
        self.weight = random_normal(kernel_size, channels)

    def describe(self, tokens, states):
        return "causal_conv1d", self.x[tokens], states, self.weight, self.bias, ACTIVATIONS["SILU"]

    def compute_reference(self):
        padded = np.pad(self.x.astype(float), ((len(self.weight) - 1, 0), (0, 0)))
        taps = (padded[tap:][:NUM_TOKENS] * weight for tap, weight in enumerate(self.weight))
        return numpy_kernels.silu(sum(taps) + self.bias)


class Recurrence(Layer):
    def __init__(self, isa, is_delta_rule, key_heads, sharing, key_size, value_size):
        heads = key_heads * sharing
        super().__init__(isa, heads * key_size * -(-value_size // 16) * 16, heads * value_size)
        self.is_delta_rule, self.sharing, self.key_size = is_delta_rule, sharing, key_size
        self.q, self.k = random_normal(2, NUM_TOKENS, key_heads, key_size)
        self.v = random_normal(NUM_TOKENS, heads, value_size, seed=1)
        self.steps, self.betas = random_normal(2, NUM_TOKENS, heads, seed=2) * 2
        self.steps[5] = 100  # A naive softplus overflows here.
        a_log, self.bias, self.skip = random_normal(3, heads, seed=3)
        self.rates = -np.exp(a_log - 2)
        self.limits = (0, np.inf) if is_delta_rule else (0.1, 1.5)

    def describe(self, tokens, states):
        arrays = (self.q, self.k, self.v, self.steps, self.betas)
        *inputs, betas = (array[tokens].reshape(len(tokens), -1) for array in arrays)
        parameters = (self.key_size, self.rates, self.bias, self.skip, self.limits)
        return "recurrence", *inputs, betas if self.is_delta_rule else None, states, *parameters

    def compute_reference(self):
        q, k = (np.repeat(x.astype(float), self.sharing, axis=1) for x in (self.q, self.k))
        if self.is_delta_rule:
            q, k = (x / np.sqrt((x**2).sum(2, keepdims=True) + 1e-6) for x in (q, k))
            q /= self.key_size**0.5
        steps = np.clip(np.logaddexp(0, self.steps.astype(float) + self.bias), *self.limits)
        state, outputs = np.zeros((*k.shape[1:], self.v.shape[2])), []
        for t, value in enumerate(self.v):
            state *= np.exp(steps[t] * self.rates)[:, None, None]
            update, skipped = value * steps[t, :, None], value * self.skip[:, None]
            if self.is_delta_rule:
                error = value - np.einsum("hk,hkv->hv", k[t], state)
                update, skipped = error * numpy_kernels.sigmoid(self.betas[t, :, None]), 0
            state += k[t, :, :, None] * update[:, None]
            outputs.append(np.einsum("hk,hkv->hv", q[t], state) + skipped)
        return np.reshape(outputs, (NUM_TOKENS, -1))


def check_layer(layer, cuts):
    whole = layer.run([(range(NUM_TOKENS), NO_STATE, 0)])
    expected = layer.compute_reference()
    np.testing.assert_allclose(whole, expected, atol=1e-5 * np.abs(expected).max())

    pieces = [range(*ends) for ends in pairwise([0, *sorted(cuts), NUM_TOKENS])]
    in_place = [layer.run([(own, 1 if own.start else NO_STATE, 1)]) for own in pieces]
    np.testing.assert_array_equal(np.concatenate(in_place), whole)
    chained = [(own, i % 2 if i else NO_STATE, (i + 1) % 2) for i, own in enumerate(pieces)]
    np.testing.assert_array_equal(layer.run(chained), whole)

    # Three beams continue from one state, the last of them in place, beside another request.
    layer.run([(range(9), NO_STATE, 0)])
    mixed = layer.run([([9], 0, 1), ([30], 0, 2), ([31], 0, 0)], [(range(4), NO_STATE, 3)])
    np.testing.assert_array_equal(mixed[[0, 3, 4, 5, 6]], whole[[9, 0, 1, 2, 3]])
    np.testing.assert_array_equal(layer.run([([10], 1, 1)], [([4], 3, 3)]), whole[[10, 4]])


@fewer_examples
@given(st.integers(1, 4), st.integers(1, 1100), st.integers(1, 5), cut_points)
@example(2, 1030, 4, {1, 2, 3, 70})
def test_the_convolution_matches_the_reference_however_it_is_cut(
    isa, threads, channels, kernel_size, cuts
):
    _kernels.set_threads(threads)
    check_layer(Convolution(isa, channels, kernel_size), cuts)


@pytest.mark.parametrize("is_delta_rule", [True, False])
@fewer_examples
@given(
    threads=st.integers(1, 4),
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 40), st.integers(1, 90)),
    cuts=cut_points,
)
@example(threads=2, sizes=(2, 2, 128, 128), cuts={1, 66})
def test_a_recurrence_matches_the_reference_however_it_is_cut(
    isa, is_delta_rule, threads, sizes, cuts
):
    _kernels.set_threads(threads)
    check_layer(Recurrence(isa, is_delta_rule, *sizes), cuts)
