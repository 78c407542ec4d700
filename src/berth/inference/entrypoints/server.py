"""Starts the engine process, with the command line that `berth.engines.builtin` writes."""

import argparse
import contextlib
import ctypes
import gc
import logging
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from berth.checkpoints.store import open_checkpoint
from berth.errors import BerthError
from berth.http.access import AccessPolicy
from berth.http.app import create_app
from berth.http.server import listen, serve_app
from berth.inference.config import EngineConfig
from berth.inference.entrypoints import routes
from berth.inference.executors.factory import load_embedder, load_executor
from berth.models.registry import build_model_definition

logger = logging.getLogger(__name__)

_FRONTENDS = {
    "text": routes.GenerationFrontend,
    "speech": routes.TranscriptionFrontend,
    "embedding": routes.EmbeddingFrontend,
}


def _parse_arguments() -> dict[str, Any]:
    """Return the folder, the port, and the other arguments by their names in `EngineConfig`."""
    parser = argparse.ArgumentParser(prog="python -m berth.inference")
    add, add_size = parser.add_argument, partial(parser.add_argument, type=int, required=True)
    add("folder", type=Path, help="The checkpoint's folder, or its first GGUF file.")
    add("--precision", required=True, help="The weights' type, such as stored, int8 or float32.")
    add("--kv-precision", choices=["float16", "int8"], help="The CPU kernels' KV cache type.")
    add("--executor", choices=["cpu", "torch"], default="cpu", help="What runs the model.")
    add("--device", default="cpu", help="The device's type in PyTorch, such as cuda.")
    add_job = parser.add_mutually_exclusive_group(required=True).add_argument
    add_job("--port", type=int, help="The port to listen on, at 127.0.0.1.")
    add_job("--convert-only", action="store_true", help="Save the converted weights, and exit.")
    add_size("--threads", help="The number of CPU threads.")
    add_size("--context", dest="max_model_len", help="The most tokens in one sequence.")
    add_size("--kv-tokens", dest="kv_cache_tokens", help="The KV cache's capacity, in tokens.")
    add_pool = partial(add, type=int, default=argparse.SUPPRESS)
    add_pool("--window-tokens", dest="window_cache_tokens", help="Tokens in each window's pool.")
    add_pool("--state-slots", dest="num_state_slots", help="Recurrent states, running or saved.")
    add_pool("--max-num-seqs", help="The most sequences that run at once.")
    add("--windows", dest="max_encoder_outputs", type=int, default=0, help="Audio windows at once.")
    add("--split-reasoning", action="store_true", help="Return reasoning apart from content.")
    add("--no-speculation", dest="speculation", action="store_false", help="Turn off speculation.")
    add("--draft", type=Path, help="The draft model's folder, or its first GGUF file.")
    add("--draft-precision", default="int8", help="The type of the draft model's weights.")
    add("--draft-head", action="store_true", help="Load the multi-token prediction head.")
    return vars(parser.parse_args())


def _open_config(folder: Path, draft: Path | None, **settings: Any) -> EngineConfig:
    draft_checkpoint = open_checkpoint(draft) if draft else None
    return EngineConfig(open_checkpoint(folder), draft=draft_checkpoint, **settings)


async def _serve(folder: Path, port: int, **settings: Any) -> None:
    # Bind before the slow load, so that no other process can take the port in the meantime.
    listener = listen("127.0.0.1", port)
    config = _open_config(folder, **settings)
    frontend = _FRONTENDS[build_model_definition(config.checkpoint).task](config)
    gc.freeze()  # Everything loaded so far is permanent, so the collector need not scan it.
    _release_freed_memory()
    access = AccessPolicy([key] if (key := os.environ.get("BERTH_ENGINE_KEY")) else [])
    async with serve_app(create_app([frontend], access), listener):
        await frontend.engine.failure


def _release_freed_memory() -> None:
    """Give back what loading freed and glibc would keep: 300 MiB, for Gemma's tokenizer."""
    with contextlib.suppress(AttributeError):  # Other C libraries have no such function.
        ctypes.CDLL(None).malloc_trim(0)


def _convert(folder: Path, **settings: Any) -> None:
    """Load the weights just as a server would, which leaves them in the weight cache."""
    config = _open_config(folder, **settings)
    (load_embedder if config.checkpoint.shape.is_embedding else load_executor)(config)
    if config.draft:
        load_executor(config.make_draft_config())


def main() -> None:
    """Serve one model until the process is killed or the engine fails."""
    # The controller collects this process's output, and reports its last line if it exits.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("berth").setLevel((os.environ.get("BERTH_LOG_LEVEL") or "info").upper())
    arguments = _parse_arguments()
    port = arguments.pop("port")
    try:
        if arguments.pop("convert_only"):
            _convert(**arguments)
        else:
            uvloop.run(_serve(port=port, **arguments))
    except BerthError as error:
        logger.error("berth: %s", error)
        sys.exit(error.exit_status)
