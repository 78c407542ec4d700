"""A small sample of random plans. The slow tier checks many more."""

from hypothesis import given, settings

from tests.support.plan_properties import check_plan, planner_inputs


@settings(max_examples=15)
@given(planner_inputs())
def test_random_plans_are_deterministic_fit_in_memory_and_keep_the_settings(inputs):
    check_plan(inputs)
