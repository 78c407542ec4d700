"""The asyncio interface to the engine thread."""

import asyncio
import contextlib
from dataclasses import replace

import numpy as np
import pytest

from berth.inference.async_engine import AsyncEngine
from berth.inference.core.engine import EngineCore
from berth.inference.sampling.grammar_state import GrammarError
from berth.protocol.errors import ApiError
from tests.support.engines import FakeExecutor, make_request

ENDLESS = make_request([0], max_tokens=10**5, stream=True, detokenize=lambda *_: b"a")


def start_engine(compute_logits=lambda token_ids: [0, 1]):
    return AsyncEngine(EngineCore(FakeExecutor(compute_logits), 2**13))


async def assert_engine_is_empty(engine):
    """Commands run in order, so any earlier abort has run by the time this request finishes."""
    assert [_ async for _ in engine.generate([make_request([0], max_tokens=1)])]
    assert not engine.core.has_unfinished_requests
    assert engine.core.scheduler.make_stats().num_used_blocks == 0


def test_only_max_in_flight_requests_run_at_once():
    async def main():
        requests = [make_request([0], max_tokens=n) for n in (9, 5, 1)]
        return [index async for index, _ in start_engine().generate(requests, max_in_flight=1)]

    assert asyncio.run(main()) == [0, 1, 2]


def test_closing_the_generator_aborts_its_requests():
    async def main():
        engine = start_engine()
        async with contextlib.aclosing(engine.generate([ENDLESS] * 2, max_in_flight=2)) as outputs:
            await anext(outputs)
        await assert_engine_is_empty(engine)

    asyncio.run(main())


def test_a_failed_request_raises_a_server_error_and_aborts_the_others():
    async def main():
        engine = start_engine(lambda token_ids: [0, np.nan if token_ids[0] else 1])
        with pytest.raises(ApiError) as caught:
            async for _ in engine.generate([ENDLESS, make_request([1], max_tokens=1)], 2):
                pass
        assert caught.value.status == 500
        await assert_engine_is_empty(engine)

    asyncio.run(main())


def test_a_grammar_that_cannot_continue_raises_a_client_error():
    class ExhaustedGrammar:
        def compute_bitmask(self):
            raise GrammarError("too many items")

    async def main():
        engine = start_engine()
        with pytest.raises(ApiError, match="too many items") as caught:
            await anext(engine.generate([replace(ENDLESS, grammar=ExhaustedGrammar())]))
        assert caught.value.status == 400
        await assert_engine_is_empty(engine)

    asyncio.run(main())


def test_an_exception_in_a_step_fails_the_engine():
    async def main():
        engine = start_engine(lambda token_ids: 1 / 0)
        waiting = asyncio.ensure_future(anext(engine.generate([ENDLESS])))
        with pytest.raises(ZeroDivisionError):
            await engine.failure
        waiting.cancel()

    asyncio.run(main())
