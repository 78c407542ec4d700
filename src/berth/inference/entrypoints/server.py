"""Starts the engine process, with the command line that `berth.engines.builtin` writes."""

import argparse
import gc
import logging
import os
import socket
import sys
from pathlib import Path

import uvloop

from berth.checkpoints.store import open_checkpoint
from berth.errors import BerthError
from berth.http.access import AccessPolicy
from berth.http.app import create_app
from berth.http.server import listen, serve_app
from berth.inference.config import EngineConfig
from berth.inference.entrypoints.embedding import EmbeddingFrontend
from berth.inference.entrypoints.generation import GenerationFrontend
from berth.inference.entrypoints.transcription import TranscriptionFrontend
from berth.models.registry import load_model

logger = logging.getLogger(__name__)

_FRONTENDS = {
    "text": GenerationFrontend,
    "speech": TranscriptionFrontend,
    "embedding": EmbeddingFrontend,
}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m berth.inference")
    add = parser.add_argument
    add("folder", type=Path, help="The folder that holds the checkpoint.")
    add("--precision", required=True, help="The weights' type, such as int8 or float32.")
    add("--executor", choices=["cpu", "torch"], default="cpu", help="What runs the model.")
    add("--device", default="cpu", help="The device's name in PyTorch, such as cuda:0.")
    add("--port", type=int, required=True, help="The port to listen on, at 127.0.0.1.")
    add("--threads", type=int, required=True, help="The number of CPU threads.")
    add("--context", type=int, required=True, help="The most tokens in one sequence.")
    add("--kv-tokens", type=int, required=True, help="The capacity of the KV cache, in tokens.")
    add("--windows", type=int, default=0, help="The audio windows decoded at once, for speech.")
    add("--split-reasoning", action="store_true", help="Return reasoning apart from content.")
    add("--no-speculation", action="store_true", help="Turn off speculative decoding.")
    return parser.parse_args()


async def _serve(arguments: argparse.Namespace, listener: socket.socket) -> None:
    config = EngineConfig(
        open_checkpoint(arguments.folder),
        precision=arguments.precision,
        max_model_len=arguments.context,
        kv_cache_tokens=arguments.kv_tokens,
        threads=arguments.threads,
        executor=arguments.executor,
        device=arguments.device,
        max_encoder_outputs=arguments.windows,
        split_reasoning=arguments.split_reasoning,
        speculation=not arguments.no_speculation,
    )
    frontend = _FRONTENDS[load_model(config.checkpoint).task](config)
    gc.freeze()  # Everything loaded so far is permanent, so the collector need not scan it.
    access = AccessPolicy([key] if (key := os.environ.get("BERTH_ENGINE_KEY")) else [])
    async with serve_app(create_app([frontend], access), listener):
        await frontend.engine.failure


def main() -> None:
    """Serve one model until the process is killed or the engine fails."""
    arguments = _parse_arguments()
    # The supervisor reads standard error, and reports its last line if the engine exits.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("berth").setLevel(os.environ.get("BERTH_LOG_LEVEL", "info").upper())
    try:
        # Bind before the slow load, so that no other process can take the port in the meantime.
        uvloop.run(_serve(arguments, listen("127.0.0.1", arguments.port)))
    except BerthError as error:
        logger.error("berth: %s", error)
        sys.exit(error.exit_status)
