"""`berth serve`."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Coroutine
from typing import Annotated, Any

import typer

from berth.cli.shared import Models, Names, with_placement_options
from berth.errors import InputError
from berth.settings.options import runtime_from
from berth.settings.runtime import Endpoint


def _option(name: str, metavar: str, text: str) -> Any:
    variable = "BERTH_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", metavar=metavar, help=text, envvar=variable)


@with_placement_options
def serve(
    models: Models,
    names: Names = None,
    host: Annotated[str, _option("host", "HOST", "The address to listen on.")] = Endpoint.host,
    port: Annotated[
        int, typer.Option(min=0, max=65535, envvar="BERTH_PORT", help="0 picks a free one.")
    ] = Endpoint.port,
    api_key: Annotated[
        str | None, _option("api-key", "KEY", "Required of clients on every route but /health.")
    ] = None,
    **options: object,
) -> None:
    """Plan, start the engines, and serve OpenAI's routes until stopped."""
    runtime = runtime_from(options, os.environ)
    if api_key is not None and not api_key.strip():
        raise InputError("--api-key is empty. Give a key, or leave the option out.")

    # Imported here so that --help and bad options answer at once.
    import uvloop

    from berth.gateway import serve as gateway
    from berth.placement.place import Order

    order, endpoint = Order(models, names or (), runtime), Endpoint(host, port, api_key)
    uvloop.run(_until_signal(gateway.serve(order, endpoint, _report)))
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
