"""The scheduler's random simulation, with more runs than the unit tests have time for."""

from hypothesis import given, settings

from tests.support.scheduler_simulation import SIMULATIONS


@settings(max_examples=150)
@given(SIMULATIONS)
def test_no_block_is_lost_or_misread_and_no_request_starves(simulation):
    simulation.run(120)
