"""`berth serve`."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Coroutine
from typing import Annotated, Any

import typer

from berth.errors import InputError
from berth.settings.runtime import Endpoint, Runtime, parse_count, parse_precision

_MAX_THREADS = 512


def _option(name: str, metavar: str, text: str) -> Any:
    variable = "BERTH_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", metavar=metavar, help=text, envvar=variable)


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a model's folder.")],
    names: Annotated[
        list[str] | None,
        typer.Option("--name", help="What clients call it, MODEL by default. Repeatable."),
    ] = None,
    host: Annotated[str, _option("host", "HOST", "The address to listen on.")] = Endpoint.host,
    port: Annotated[
        int, typer.Option(min=0, max=65535, envvar="BERTH_PORT", help="0 picks a free one.")
    ] = Endpoint.port,
    api_key: Annotated[
        str | None, _option("api-key", "KEY", "Required of clients on every route but /health.")
    ] = None,
    precision: Annotated[
        str, _option("precision", "auto|int8|float32", "How weights are held; auto is int8.")
    ] = "auto",
    threads: Annotated[
        str, _option("threads", "N", "auto is the cores within the affinity mask and CPU quota.")
    ] = "auto",
    context: Annotated[
        str, _option("context", "N", "Tokens in a prompt and its answer; auto is the model's.")
    ] = "auto",
    kv_tokens: Annotated[
        str, _option("kv-tokens", "N", "Tokens that the cache holds, for all requests together.")
    ] = "auto",
) -> None:
    """Start a model and serve OpenAI's routes until stopped."""
    runtime = Runtime(
        precision=parse_precision(precision),
        threads=parse_count("--threads", threads, most=_MAX_THREADS),
        context=parse_count("--context", context, least=2),
        kv_tokens=parse_count("--kv-tokens", kv_tokens),
    )
    if api_key is not None and not api_key.strip():
        raise InputError("--api-key is empty. Give a key, or leave the option out.")

    # Imported here so that --help and bad options answer at once.
    import uvloop

    from berth.gateway import serve as gateway

    endpoint = Endpoint(host, port, api_key)
    uvloop.run(_until_signal(gateway.serve(model, names or [model], runtime, endpoint, _report)))
    if gateway.has_abandoned_work():
        os._exit(0)  # an orderly exit can abort while that thread is in native code


def _report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


async def _until_signal(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)

    def stop() -> None:
        if not task.cancelling():  # a second Ctrl-C must not cut the clean-up short
            task.cancel()

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await task
