"""The completion and chat routes of a text generation model."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence

from starlette.requests import Request

from berth.http.frontend import ApiRoute, ReplyContext
from berth.inference.async_engine import AsyncEngine
from berth.inference.config import EngineConfig
from berth.inference.core.request import EngineRequest
from berth.inference.entrypoints.frontend import EngineFrontend
from berth.inference.entrypoints.responses import ChatWriter, CompletionWriter, ResponseWriter
from berth.inference.llm_engine import LLMEngine
from berth.inference.text.chat import ChatPrompt
from berth.inference.text.input_processor import InputProcessor, Prompt
from berth.protocol.errors import FieldError
from berth.protocol.reply import Reply
from berth.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from berth.protocol.structured_output import get_response_schema

# A request with many prompts queues only this many sequences, so other clients do not wait for all.
_MAX_SEQS_IN_FLIGHT = 32
# These request fields have the same name and meaning in SamplingParams.
_SAMPLING_FIELDS = (
    *("n", "min_tokens", "ignore_eos", "stream", "temperature", "top_k", "top_p", "min_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("length_penalty", "early_stopping"),
)


class GenerationFrontend(EngineFrontend):
    """Serves OpenAI's completions and chat completions from an `LLMEngine`."""

    engine: AsyncEngine

    def __init__(self, config: EngineConfig) -> None:
        llm = LLMEngine(config)
        self._model_name = str(config.checkpoint.path)
        self._processor, self.engine = llm.input_processor, AsyncEngine(llm.core)

    @ApiRoute("POST", CompletionRequest.route)
    async def complete(self, request: Request) -> ReplyContext:
        return self._generate(await self.bodies.parse(CompletionRequest, request), CompletionWriter)

    @ApiRoute("POST", ChatRequest.route)
    async def chat(self, request: Request) -> ReplyContext:
        return self._generate(await self.bodies.parse(ChatRequest, request), ChatWriter)

    @contextlib.asynccontextmanager
    async def _generate(
        self, request: GenerationRequest, writer_class: type[ResponseWriter]
    ) -> AsyncIterator[Reply]:
        # Each prompt is a separate call on a worker thread. Other requests get their turns in
        # between, and a client that disconnects stops the rest.
        unprocessed, by_index = make_engine_requests(request, self._processor), {}
        while item := await asyncio.to_thread(lambda: next(unprocessed, None)):
            by_index[item[0]] = item[1]
        requests = [by_index[index] for index in sorted(by_index)]

        model = request.model or self._model_name
        writer = writer_class(request, requests, model, self._processor.tokenizer)
        max_in_flight = max(1, _MAX_SEQS_IN_FLIGHT // requests[0].params.num_seqs)
        async with contextlib.aclosing(self.engine.generate(requests, max_in_flight)) as outputs:
            pieces = writer.write(outputs)
            yield Reply(pieces if request.stream else b"".join([piece async for piece in pieces]))


def make_engine_requests(
    request: GenerationRequest, processor: InputProcessor
) -> Iterator[tuple[int, EngineRequest]]:
    """Translate an HTTP request, and yield the index and the engine request of each prompt."""
    params = processor.make_sampling_params(
        **{name: getattr(request, name) for name in _SAMPLING_FIELDS},
        max_tokens=request.token_limit,
        stop=tuple(request.stop),
        stop_token_ids=frozenset(request.stop_token_ids),
        top_logprobs=request.num_top_logprobs,
        logit_bias={int(token_id): bias for token_id, bias in request.logit_bias.items()},
        json_schema=get_response_schema(request.response_format),
        num_beams=request.requested_beam_width,
    )
    try:
        yield from processor.process(_get_prompts(request), params, request.cache_salt)
    except FieldError as error:
        # The beam width has several names, and the error should use the one that the client sent.
        if error.param == "num_beams" and request.beam_width_field:
            problem = str(error).removeprefix("num_beams: ")
            raise FieldError(request.beam_width_field, problem) from error
        raise


def _get_prompts(request: GenerationRequest) -> Sequence[Prompt]:
    if isinstance(request, CompletionRequest):
        return request.prompt
    assert isinstance(request, ChatRequest)
    chat = ChatPrompt(
        [message.model_dump() for message in request.messages],
        request.tools,
        request.callable_tools,
        request.requires_tool_call,
        request.allows_parallel_calls,
        request.chat_template_kwargs,
    )
    return [chat]
