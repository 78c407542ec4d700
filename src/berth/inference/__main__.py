"""The engine's process. `berth.engines.builtin` writes its command line."""

import argparse
import gc
import os
import socket
import sys
from pathlib import Path

import uvloop

from berth.api.app import build_app
from berth.api.server import listen, serving
from berth.checkpoints.config import read_config
from berth.errors import BerthError
from berth.inference.engine import STEP_ROWS, Engine
from berth.inference.executors.cpu.executor import CpuExecutor
from berth.inference.service import Service
from berth.inference.step import blocks_for
from berth.inference.text.intake import Intake
from berth.inference.worker import Worker


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m berth.inference")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", choices=["float32", "int8"], required=True)
    for number in ("--port", "--threads", "--context", "--kv-tokens"):
        parser.add_argument(number, type=int, required=True)
    return parser.parse_args()


async def _serve(arguments: argparse.Namespace, listener: socket.socket) -> None:
    folder, context, blocks = arguments.folder, arguments.context, blocks_for(arguments.kv_tokens)
    config = read_config(folder)
    intake = Intake(folder, config.vocab_size, context, blocks)
    executor = CpuExecutor(
        folder,
        config,
        precision=arguments.precision,
        threads=arguments.threads,
        context=context,
        cache_blocks=blocks,
        step_rows=STEP_ROWS,
    )
    worker = Worker(Engine(executor, blocks))
    service = Service(str(folder), intake, worker, executor.instruction_set)
    gc.freeze()  # what is loaded stays, so no collection needs to walk it
    async with serving(build_app(service, os.environ.get("BERTH_ENGINE_KEY")), listener):
        await worker.failure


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
