"""Sends a file to a server, and follows its progress."""

import asyncio
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

import aiohttp

from berth.client.connection import Connection, parse_error_message
from berth.errors import BerthError, InputError
from berth.protocol.transcripts import Transcript

Progress = Callable[[float, float], None]  # seconds done, of how many


def transcribe(
    connection: Connection,
    path: Path,
    fields: Mapping[str, object],
    translate: bool,
    progress: Progress,
) -> Transcript:
    route = f"{connection.url}/v1/audio/{'translations' if translate else 'transcriptions'}"
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    with file:
        try:
            return asyncio.run(_post(connection, route, path, file, fields, progress))
        except aiohttp.ClientError as error:
            raise BerthError(f"{connection.url} did not answer ({error}).") from error


async def _post(
    connection: Connection,
    route: str,
    path: Path,
    file: IO[bytes],
    fields: Mapping[str, object],
    progress: Progress,
) -> Transcript:
    form = aiohttp.FormData({key: str(value) for key, value in fields.items() if value is not None})
    form.add_field("response_format", "verbose_json")
    form.add_field("stream", "true")
    form.add_field("file", file, filename="audio")
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None, connect=30)) as session,
        session.post(route, data=form, headers=connection.headers) as response,
    ):
        if not response.ok:
            raise _refusal(path, response.status, await response.text(errors="replace"))
        held = b""
        async for data in response.content.iter_any():
            *events, held = (held + data).split(b"\n\n")
            for content in (
                each.removeprefix(b"data: ") for each in events if each.startswith(b"data: {")
            ):
                event = json.loads(content)
                if "error" in event:
                    raise _refusal(path, 500, content.decode())
                if event["type"] == "transcript.text.done":
                    return Transcript.model_validate(event)
                progress(event["seconds"], event["duration"])
    raise BerthError(f"{path}: the server stopped before the end.")


def _refusal(path: Path, status: int, content: str) -> BerthError:
    message = parse_error_message(content) or f"the server answered {status}."
    return (InputError if status < 500 else BerthError)(f"{path}: {message.removeprefix('file: ')}")
