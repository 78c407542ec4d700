"""The engine's process. `berth.engines.builtin` writes its command line."""

import argparse
import gc
import os
import socket
import sys
from collections.abc import Awaitable
from pathlib import Path

import uvloop
from starlette.routing import Route

from berth.checkpoints import bert
from berth.checkpoints.config import CONFIG_FILE, ModelConfig, read_config
from berth.checkpoints.whisper import WhisperConfig, read_whisper_config
from berth.errors import BerthError
from berth.http.access import AccessPolicy
from berth.http.app import build_app, embedding_routes
from berth.http.bodies import BodyReader
from berth.http.endpoint import CancellableEndpoint
from berth.http.server import listen, serve_app
from berth.inference.async_engine import AsyncEngine
from berth.inference.core.engine import (
    ACCELERATOR_STEP_ROWS,
    MAX_SPECULATIVE_BATCH_TOKENS,
    STEP_ROWS,
    EngineCore,
)
from berth.inference.entrypoints.embedding import EmbeddingService
from berth.inference.entrypoints.generation import Service
from berth.inference.entrypoints.transcription import SpeechService
from berth.inference.executor_interface import Embedder, ModelRunner, count_blocks
from berth.inference.speech.transcriber import Transcriber
from berth.inference.speech.vocabulary import Vocabulary
from berth.inference.text.input_processor import InputProcessor
from berth.protocol.limits import NO_LIMITS
from berth.protocol.reply import Backend, Health
from berth.protocol.speech import SpeechRequest
from berth.utils.files import read_json

_Running = tuple[Awaitable[None], Backend, list[Route]]  # the first ends only if it fails


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m berth.inference")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", required=True)
    parser.add_argument("--executor", choices=["cpu", "torch"], default="cpu")
    parser.add_argument("--device", default="cpu", help="as PyTorch calls it")
    for number in ("--port", "--threads", "--context", "--kv-tokens"):
        parser.add_argument(number, type=int, required=True)
    parser.add_argument("--windows", type=int, help="of audio at once; for a speech model")
    parser.add_argument("--split-reasoning", action="store_true")
    parser.add_argument("--no-speculation", action="store_true")
    return parser.parse_args()


def _load(
    arguments: argparse.Namespace, config: ModelConfig | WhisperConfig
) -> tuple[AsyncEngine, Health]:
    blocks = count_blocks(arguments.kv_tokens)
    rows = STEP_ROWS if arguments.device == "cpu" else ACCELERATOR_STEP_ROWS
    settings = {name: getattr(arguments, name) for name in ("precision", "threads", "context")}
    settings |= {"cache_blocks": blocks, "step_rows": rows, "windows": arguments.windows or 0}
    executor: ModelRunner
    if arguments.executor == "torch":  # each is imported only where it is used
        from berth.inference.executors.torch.executor import TorchExecutor

        executor = TorchExecutor(arguments.folder, config, device=arguments.device, **settings)
    else:
        from berth.inference.executors.cpu.executor import CpuExecutor

        executor = CpuExecutor(arguments.folder, config, **settings)
    # Only there are a row's logits the same in any batch, and so the answer unchanged.
    speculates = arguments.executor == "cpu" and not arguments.no_speculation
    engine = EngineCore(
        executor, blocks, rows, executor.encoder_spec, MAX_SPECULATIVE_BATCH_TOKENS * speculates
    )
    worker = AsyncEngine(engine)
    return worker, lambda: {
        "executor": executor.description,
        "steps": worker.steps,
        "held_blocks": engine.held_blocks,
    }


def _for_text(arguments: argparse.Namespace) -> _Running:
    folder, config = arguments.folder, read_config(arguments.folder)
    sizes = (config.vocab_size, arguments.context, count_blocks(arguments.kv_tokens))
    intake = InputProcessor(folder, *sizes, arguments.split_reasoning)
    worker, health = _load(arguments, config)
    return worker.failure, Service(str(folder), intake, worker, health), []


def _for_embeddings(arguments: argparse.Namespace) -> _Running:
    folder, config, rows = (
        arguments.folder,
        bert.read_bert_config(arguments.folder),
        arguments.kv_tokens,
    )
    settings = {"precision": arguments.precision, "threads": arguments.threads}
    embedder: Embedder
    if arguments.executor == "torch":
        from berth.inference.executors.torch.embedder import TorchEmbedder

        embedder = TorchEmbedder(folder, config, device=arguments.device, **settings)
    else:
        from berth.inference.executors.cpu.embedder import CpuEmbedder

        embedder = CpuEmbedder(folder, config, rows=rows, **settings)
    service = EmbeddingService(folder, config, embedder, arguments.context, rows)
    return service.batcher.failure, service, embedding_routes(service.embed, BodyReader(NO_LIMITS))


def _for_speech(arguments: argparse.Namespace) -> _Running:
    folder, config = arguments.folder, read_whisper_config(arguments.folder)
    words = Vocabulary(folder, config)
    worker, health = _load(arguments, config)
    most_beams = count_blocks(arguments.kv_tokens) // count_blocks(arguments.context)
    transcriber = Transcriber(words, worker, config.num_mel_bins, most_beams)
    service = SpeechService(str(folder), transcriber, health)
    return (
        worker.failure,
        service,
        [Route(SpeechRequest.route, CancellableEndpoint(service.accept), methods=["POST"])],
    )


async def _serve(arguments: argparse.Namespace, listener: socket.socket) -> None:
    family = read_json(arguments.folder / CONFIG_FILE).get("model_type")
    start = _for_embeddings if family in bert.FAMILIES else _for_text
    failure, service, routes = (_for_speech if arguments.windows else start)(arguments)
    gc.freeze()  # what is loaded stays, so no collection needs to walk it
    access = AccessPolicy([key] if (key := os.environ.get("BERTH_ENGINE_KEY")) else [])
    async with serve_app(build_app(service, access, BodyReader(NO_LIMITS), routes), listener):
        await failure


def main() -> None:
    arguments = _parse_arguments()
    try:
        # The port is taken before loading, which leaves no one else the time to.
        uvloop.run(_serve(arguments, listen("127.0.0.1", arguments.port)))
    except BerthError as error:
        print(f"berth: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
