"""The text generation engine, for use in the caller's own process."""

from berth.inference.config import EngineConfig
from berth.inference.core.engine import EngineCore
from berth.inference.core.request import RequestOutput, SchedulerStats
from berth.inference.sampling.params import SamplingParams
from berth.inference.text.input_processor import InputProcessor
from berth.inference.text.prompts import Prompt
from berth.models.registry import build_model_definition


class LLMEngine:
    """Takes prompts and returns text. It is synchronous, and one thread at a time may use it.

    Example:
        engine = LLMEngine(config)
        engine.add_request(0, "The capital of France is", SamplingParams(max_tokens=4))
        while engine.has_unfinished_requests:
            for output in engine.step():
                print(output.request_id, [completion.text for completion in output.outputs])

    The HTTP server uses the two halves on separate threads, so that tokenizing a long prompt does
    not delay a step: it calls `input_processor` itself, and gives `core` to an `AsyncEngine`.
    """

    def __init__(self, config: EngineConfig) -> None:
        """Load the tokenizer, the chat template and the weights."""
        vocab_size = build_model_definition(config.checkpoint).config.vocab_size
        self.input_processor = InputProcessor(config, vocab_size)
        self.core = EngineCore.from_config(config)
        self.input_processor.capacity = self.core.scheduler.capacity

    @property
    def has_unfinished_requests(self) -> bool:
        return self.core.has_unfinished_requests

    @property
    def stats(self) -> SchedulerStats:
        """The queue lengths, KV cache usage and running totals after the latest step."""
        return self.core.scheduler.make_stats()

    def add_request(self, request_id: int, prompt: Prompt, params: SamplingParams) -> None:
        """Queue a request under an id that is not in use. Raises `ApiError` if it is invalid."""
        ((_, request),) = self.input_processor.process([prompt], params)
        self.core.add_request(request_id, request)

    def step(self) -> list[RequestOutput]:
        """Run one batch, and return an output for each request that has new text or finished."""
        return self.core.step() if self.has_unfinished_requests else []

    def abort(self, request_id: int) -> None:
        """Drop a request and free its blocks. A finished or unknown id is ignored."""
        self.core.abort(request_id)
