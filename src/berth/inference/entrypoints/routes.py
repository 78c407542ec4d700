"""The engine's HTTP routes: one front end each for text generation, speech and embeddings."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import fields, replace

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from berth.audio.framing import decode_recording
from berth.audio.recording import Recording
from berth.checkpoints.checkpoint import Checkpoint
from berth.http.bodies import BodyReader
from berth.http.frontend import ApiRoute, Frontend, ReplyContext
from berth.inference.async_engine import AsyncEngine
from berth.inference.config import EngineConfig
from berth.inference.core.engine import EngineCore
from berth.inference.core.request import EngineRequest
from berth.inference.embedding import EmbeddingBatcher, EmbeddingProcessor
from berth.inference.entrypoints import gguf_conventions, responses
from berth.inference.entrypoints.tokenization import write_text, write_tokens
from berth.inference.executors.factory import load_embedder
from berth.inference.llm_engine import LLMEngine
from berth.inference.speech.decoding import TranscriptionParams
from berth.inference.speech.transcriber import Transcriber
from berth.inference.speech.vocabulary import WhisperVocabulary
from berth.inference.text.input_processor import InputProcessor
from berth.inference.text.prompts import ChatPrompt, FimPrompt, Prompt
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.embedding_request import EmbeddingRequest
from berth.protocol.engine_limits import count_blocks
from berth.protocol.errors import FieldError, report_full_disk
from berth.protocol.limits import NO_LIMITS
from berth.protocol.reply import Reply
from berth.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from berth.protocol.speech import SpeechRequest
from berth.protocol.structured_output import get_response_schema
from berth.protocol.tokenization import DetokenizeRequest, TokenizeRequest

# A request with many prompts queues only this many sequences, so other clients do not wait for all.
_MAX_SEQS_IN_FLIGHT = 32
# These request fields have the same name and meaning in SamplingParams.
_SAMPLING_FIELDS = (
    *("n", "min_tokens", "ignore_eos", "stream", "temperature", "top_k", "top_p", "min_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("length_penalty", "early_stopping", "skip_special_tokens", "include_stop_str_in_output"),
)


class EngineFrontend(Frontend):
    """The routes of one kind of model. An engine process has exactly one front end."""

    engine: AsyncEngine | EmbeddingBatcher
    bodies = BodyReader(NO_LIMITS)  # The gateway has already applied the operator's limits.

    @ApiRoute("GET", "/health", public=True)
    async def health(self, request: Request) -> Response:
        """Report the executor in use, and the step count that the watchdog follows.

        `held_blocks` is the number of KV cache blocks in use, which reveals a leak. The counts
        of draft tokens are totals since the start.
        """
        engine = self.engine
        health = {"status": "ok", "executor": engine.description, "steps": engine.num_steps}
        if isinstance(engine, AsyncEngine):
            stats = engine.core.scheduler.make_stats()
            health["held_blocks"] = stats.num_used_blocks
            health["draft_tokens"] = stats.num_draft_tokens
            health["accepted_draft_tokens"] = stats.num_accepted_tokens
        return JSONResponse(health)


class TokenizingFrontend(EngineFrontend):
    """Serves the tokenizer of a model that reads text."""

    _tokenizer: Tokenizer
    _vocab_size: int

    @ApiRoute("POST", TokenizeRequest.route)
    async def tokenize(self, request: Request) -> ReplyContext:
        return self._tokenize(await self.bodies.parse(TokenizeRequest, request))

    @ApiRoute("POST", DetokenizeRequest.route)
    async def detokenize(self, request: Request) -> Response:
        token_ids = (await self.bodies.parse(DetokenizeRequest, request)).tokens
        body = await asyncio.to_thread(write_text, token_ids, self._tokenizer, self._vocab_size)
        return Response(body, media_type="application/json")

    @contextlib.asynccontextmanager
    async def _tokenize(self, request: TokenizeRequest) -> AsyncIterator[Reply]:
        if request.chat:
            prompt = await asyncio.to_thread(self._render_chat, request.chat)
            as_generated = {"prompt": prompt, "add_special_tokens": False, "parse_special": True}
            request = request.model_copy(update=as_generated)
        yield Reply(await write_tokens(request, self._tokenizer))

    def _render_chat(self, request: ChatRequest) -> str:
        raise FieldError("messages", "this model has no chat template. Send a prompt instead.")


class GenerationFrontend(TokenizingFrontend):
    """Serves OpenAI's completions and chat completions from an `LLMEngine`."""

    engine: AsyncEngine

    def __init__(self, config: EngineConfig) -> None:
        self._gguf = config.checkpoint if config.checkpoint.format == "gguf" else None
        if self._gguf:
            config = replace(config, checkpoint=gguf_conventions.with_default_template(self._gguf))
        llm = LLMEngine(config)
        self._model_name = str(config.checkpoint.path)
        self._processor, self.engine = llm.input_processor, AsyncEngine(llm.core)
        self._tokenizer, self._vocab_size = self._processor.tokenizer, self._processor.vocab_size

    @ApiRoute("POST", CompletionRequest.route)
    async def complete(self, request: Request) -> ReplyContext:
        return self._generate(await self.bodies.parse(CompletionRequest, request))

    @ApiRoute("POST", ChatRequest.route)
    async def chat(self, request: Request) -> ReplyContext:
        return self._generate(await self.bodies.parse(ChatRequest, request))

    @contextlib.asynccontextmanager
    async def _generate(self, request: GenerationRequest) -> AsyncIterator[Reply]:
        """Process the prompts, run them, and yield the reply.

        Each prompt is processed in a separate call on a worker thread. Other requests can use the
        thread in between, and a client that disconnects stops the remaining calls.
        """
        tokenizing = make_engine_requests(request, self._processor, self._gguf)
        by_index = {}  # The prompts are yielded out of order.
        while item := await asyncio.to_thread(lambda: next(tokenizing, None)):
            index, engine_request = item
            by_index[index] = engine_request
        engine_requests = [by_index[index] for index in sorted(by_index)]

        model = request.model or self._model_name
        is_chat = isinstance(request, ChatRequest)
        writer_class = responses.ChatWriter if is_chat else responses.CompletionWriter
        writer = writer_class(
            request,
            engine_requests,
            model,
            self._processor.tokenizer,
            like_llama_server=bool(self._gguf),
        )
        max_in_flight = max(1, _MAX_SEQS_IN_FLIGHT // engine_requests[0].params.num_seqs)
        # The requests reach the core when the writer first reads this, after a chat's role chunk.
        outputs = self.engine.generate(engine_requests, max_in_flight)
        async with contextlib.aclosing(outputs):
            pieces = writer.write(outputs)
            yield Reply(pieces if request.stream else b"".join([piece async for piece in pieces]))

    def _render_chat(self, request: ChatRequest) -> str:
        return self._processor.render_chat(_make_chat_prompt(request))


def make_engine_requests(
    request: GenerationRequest, processor: InputProcessor, gguf: Checkpoint | None = None
) -> Iterator[tuple[int, EngineRequest]]:
    """Translate an HTTP request, and yield the index and the engine request of each prompt.

    `gguf` is the model's checkpoint, if that is a GGUF file.
    """
    params = processor.make_sampling_params(
        **{name: getattr(request, name) for name in _SAMPLING_FIELDS},
        max_tokens=request.token_limit,
        stop=tuple(request.stop),
        stop_token_ids=frozenset(request.stop_token_ids),
        top_logprobs=request.num_top_logprobs,
        prompt_logprobs=request.num_prompt_logprobs,
        text_constraint=request.structured_outputs,
        logit_bias={int(token_id): bias for token_id, bias in request.logit_bias.items()},
        json_schema=get_response_schema(request.response_format),
        num_beams=request.requested_beam_width,
    )
    if gguf:
        params = gguf_conventions.adapt_sampling(params, request, gguf)
    try:
        yield from processor.process(_get_prompts(request), params, request.cache_salt)
    except FieldError as error:
        # The beam width has several names, and the error should use the one that the client sent.
        if error.param == "num_beams" and request.beam_width_field:
            problem = str(error).removeprefix("num_beams: ")
            raise FieldError(request.beam_width_field, problem) from error
        if gguf:
            gguf_conventions.suggest_llamacpp(error, request)
        raise


def _get_prompts(request: GenerationRequest) -> Sequence[Prompt]:
    if isinstance(request, CompletionRequest):
        if not request.fills_in_middle:
            return request.prompt
        files = [(file.filename, file.text) for file in request.input_extra]
        return [FimPrompt(str(prefix), request.suffix, files) for prefix in request.prompt]
    assert isinstance(request, ChatRequest)
    return [_make_chat_prompt(request)]


def _make_chat_prompt(request: ChatRequest) -> ChatPrompt:
    return ChatPrompt(
        [message.model_dump() for message in request.messages],
        request.tools,
        request.callable_tools,
        request.requires_tool_call,
        request.allows_parallel_calls,
        request.chat_template_kwargs,
        add_generation_prompt=request.add_generation_prompt is not False,
        continue_final_message=bool(request.continue_final_message),
        split_reasoning=bool(request.split_reasoning),
        escape_special_tokens=bool(request.escape_special_tokens),
    )


class TranscriptionFrontend(EngineFrontend):
    """Serves a speech model. The gateway has already decoded the audio and parsed the form."""

    def __init__(self, config: EngineConfig) -> None:
        vocab = WhisperVocabulary(config.checkpoint)
        self.engine = AsyncEngine(EngineCore.from_config(config))
        max_beams = config.num_blocks // count_blocks(config.max_model_len)
        self._transcriber = Transcriber(vocab, self.engine, max_beams)

    @ApiRoute("POST", SpeechRequest.route)
    async def transcribe(self, request: Request) -> ReplyContext:
        with report_full_disk():
            header, recording = await decode_recording(request.stream())
        return self._transcribe(SpeechRequest.model_validate_json(header), recording)

    @contextlib.asynccontextmanager
    async def _transcribe(
        self, request: SpeechRequest, recording: Recording
    ) -> AsyncIterator[Reply]:
        # Most parameters are the request's field of the same name.
        values = request.model_dump(include={field.name for field in fields(TranscriptionParams)})
        values |= {"num_beams": request.beam_width, "temperature": request.initial_temperature}
        params = TranscriptionParams(**values, word_timestamps=request.wants_word_timestamps)
        self._transcriber.check_params(params)
        updates = self._transcriber.transcribe(params, recording)
        if request.stream:
            yield Reply(responses.write_transcript_events(request, updates))
        else:
            transcripts = [transcript async for transcript, _ in updates]
            yield Reply(transcripts[-1].model_dump_json().encode())


class EmbeddingFrontend(TokenizingFrontend):
    """Serves OpenAI's embeddings."""

    engine: EmbeddingBatcher

    def __init__(self, config: EngineConfig) -> None:
        self._model_name, self._processor = str(config.checkpoint.path), EmbeddingProcessor(config)
        embedder, mode = load_embedder(config), self._processor.model_config.sentence.pooling_mode
        self.engine = EmbeddingBatcher(embedder, mode, config.max_num_batched_tokens)
        self._tokenizer = self._processor.tokenizer
        self._vocab_size = self._processor.model_config.vocab_size

    @ApiRoute("POST", EmbeddingRequest.route)
    async def embed(self, request: Request) -> ReplyContext:
        return self._embed(await self.bodies.parse(EmbeddingRequest, request))

    @contextlib.asynccontextmanager
    async def _embed(self, request: EmbeddingRequest) -> AsyncIterator[Reply]:
        processor, model = self._processor, request.model or self._model_name
        if (request.dimensions or 0) > (size := processor.model_config.hidden_size):
            raise FieldError("dimensions", f"this model's embeddings have only {size} dimensions.")
        items, truncate_to = enumerate(request.input), request.truncate_prompt_tokens
        texts = await asyncio.to_thread(
            lambda: [processor.tokenize(item, index, truncate_to) for index, item in items]
        )
        vectors = await self.engine.embed(texts)

        def write_body() -> bytes:
            matrix = processor.stack_vectors(vectors, request.dimensions)
            return responses.write_embeddings(request, matrix, sum(map(len, texts)), model)

        yield Reply(await asyncio.to_thread(write_body))
