"""The step time model, fitted to simulated machines with noisy timings."""

import random

import pytest

from berth.inference.core.step_time import StepTimeModel
from tests.support.step_times import MACHINES, Machine

DECODE = [(100, 1)], 1
STEPS = [
    DECODE,
    ([(100, 4)], 4),
    ([(4000, 1)], 1),
    ([(200, 1)] * 16, 16),
    ([(0, 256)], 0),
    ([(7000, 48)], 0),
    ([(100, 1), (3000, 16)], 1),
]


def fit(model, machine, steps, slowdown=1):
    """Measure the steps with 5% of noise. One in 30 is also interrupted, and takes much longer."""
    rng = random.Random(0)
    for step in steps:
        noise = rng.lognormvariate(0, 0.05) * (5 if rng.random() < 1 / 30 else 1)
        model.observe(*step, machine.time_step(*step) * noise * slowdown)


def assert_predicts(model, machine, slowdown=1):
    ratios = [model.predict(*step) / machine.time_step(*step) / slowdown for step in STEPS]
    assert ratios == pytest.approx([1] * len(STEPS), rel=0.2)


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_it_learns_a_machine_from_noisy_steps_after_a_cold_start(machine):
    model = StepTimeModel(256)
    fit(model, machine, STEPS[:2], slowdown=50)
    fit(model, machine, STEPS * 15)
    assert_predicts(model, machine)


def test_a_change_of_speed_that_only_decodes_have_seen_applies_to_all_steps():
    model, machine = StepTimeModel(256), Machine()
    fit(model, machine, STEPS * 15)
    fit(model, machine, [DECODE] * 20, slowdown=3)
    assert_predicts(model, machine, slowdown=3)


def test_a_long_run_of_equal_steps_does_not_spoil_the_other_predictions():
    model, machine = StepTimeModel(256), Machine()
    fit(model, machine, STEPS * 15 + [DECODE] * 5000)
    assert_predicts(model, machine)


def test_one_stalled_step_changes_little():
    model = StepTimeModel(256)
    fit(model, Machine(), STEPS * 15)
    before = model.predict(*DECODE)
    model.observe(*DECODE, 60)
    assert before < model.predict(*DECODE) < 1.15 * before


def test_more_work_takes_longer_whatever_was_measured():
    model, rng = StepTimeModel(256, sliding_window=128), random.Random(0)
    for _ in range(200):
        times = [model.predict([(start, n)], 1) for start, n in [(0, 1), (0, 9), (9, 9), (9, 256)]]
        assert 0 < times[0] < times[1] < times[2] < times[3] < float("inf")
        model.observe(*rng.choice(STEPS), rng.choice([0, 1e-6, 1e-3, 1, 1e3]))
