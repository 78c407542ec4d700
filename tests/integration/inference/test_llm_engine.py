"""Text in and text out, in the caller's process."""

import json
import subprocess
import sys

import pytest

from berth.inference.llm_engine import LLMEngine
from berth.inference.sampling.params import SamplingParams
from berth.inference.text.prompts import ChatPrompt
from berth.protocol.errors import ApiError
from tests.support.engines import make_config

PROGRAM = """
import sys
from pathlib import Path

from berth.checkpoints.store import open_checkpoint
from berth.inference.config import EngineConfig
from berth.inference.llm_engine import LLMEngine
from berth.inference.sampling.params import SamplingParams

engine = LLMEngine(EngineConfig(open_checkpoint(Path(sys.argv[1])), "int8", 64, 64, 2))
engine.add_request(0, "The capital of France is", SamplingParams(max_tokens=1))
print(engine.step()[0].outputs[0].text)
print(*sys.modules)
"""


@pytest.fixture(scope="module")
def engine(smollm):
    return LLMEngine(make_config(smollm, precision="int8"))


def finish_all(engine):
    """Step until no request is left, and return each request's completions."""
    completions = {}
    while engine.has_unfinished_requests:
        for output in engine.step():
            completions.setdefault(output.request_id, []).extend(output.outputs)
    return completions


def test_generating_text_imports_no_http_code(smollm):
    stdout = subprocess.check_output([sys.executable, "-c", PROGRAM, smollm], text=True)
    text, modules = stdout.splitlines()
    assert text == " Paris"
    http_packages = {"berth.inference.entrypoints", "berth.http", "starlette", "uvicorn"}
    assert http_packages.isdisjoint(modules.split())


def test_text_chat_beams_and_a_schema_run_together(engine):
    chat = ChatPrompt([{"role": "user", "content": "What is the capital of Italy?"}])
    schema = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
    schema["additionalProperties"] = False
    engine.add_request(0, "The capital of France is", SamplingParams(4, num_beams=3, n=2))
    engine.add_request(1, chat, engine.input_processor.make_sampling_params(temperature=0))
    engine.add_request(2, chat, SamplingParams(json_schema=schema))
    completions = finish_all(engine)
    best, second = completions[0]
    assert best.text.startswith(" Paris") and best.score > second.score
    assert "Rome" in completions[1][0].text and completions[1][0].finish_reason == "stop"
    assert json.loads(completions[2][0].text) == {"city": "Rome"}


def test_abort_frees_a_streaming_requests_blocks(engine):
    engine.add_request(0, "Once upon a time", SamplingParams(max_tokens=99, stream=True))
    (output,) = engine.step()
    assert output.outputs[0].text and not output.finished
    assert (engine.stats.num_running_requests, engine.stats.num_used_blocks) == (1, 1)
    engine.abort(0)
    assert (engine.step(), engine.stats.num_used_blocks) == ([], 0)


def test_an_invalid_request_is_refused_and_not_queued(engine):
    with pytest.raises(ApiError) as caught:
        engine.add_request(0, "word " * 600, SamplingParams())
    assert caught.value.code == "context_length_exceeded"
    assert not engine.has_unfinished_requests
