"""`berth transcribe`."""

import contextlib
import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from berth.cli.shared import ApiKey, cli_option, print_error, start_private_server
from berth.errors import BerthError, InputError
from berth.utils.text import sanitize_line

_DEFAULT_MODEL = "openai/whisper-base"


class TranscriptFormat(StrEnum):
    """The formats that `--format` accepts."""

    TEXT = "text"
    JSON = "json"
    VERBOSE_JSON = "verbose_json"
    SRT = "srt"
    VTT = "vtt"


def transcribe(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Audio files, in any common format.")
    ],
    model: Annotated[
        str | None,
        cli_option(
            "MODEL", f"The speech model. By default, {_DEFAULT_MODEL}, or the one at --url."
        ),
    ] = None,
    url: Annotated[
        str | None,
        cli_option("URL", "A running server to use, instead of starting one.", envvar="BERTH_URL"),
    ] = None,
    api_key: ApiKey = None,
    num_beams: Annotated[
        int | None,
        cli_option(
            "N",
            "The width of beam search. The default is 5.",
            "--num-beams",
            "--beam-size",
            "--beam-width",
        ),
    ] = None,
    language: Annotated[
        str | None,
        cli_option("CODE", "The spoken language, such as en. By default, it is detected."),
    ] = None,
    prompt: Annotated[
        str, cli_option("TEXT", "Text that precedes the audio, to guide the spelling of names.")
    ] = "",
    translate: Annotated[
        bool, cli_option(None, "Translate the speech into English.", "--translate")
    ] = False,
    words: Annotated[
        bool, cli_option(None, "Give each word a timestamp. The format is verbose_json.", "--words")
    ] = False,
    output_format: Annotated[
        TranscriptFormat | None,
        cli_option(
            "FORMAT", "One of text (the default), json, verbose_json, srt or vtt.", "--format"
        ),
    ] = None,
    output_dir: Annotated[
        Path | None,
        cli_option("DIR", "Write each transcript to a file here, instead of printing it."),
    ] = None,
) -> None:
    """Transcribe audio files with a speech model."""
    from berth.client.connection import Connection
    from berth.client.transcription import Transcriber

    response_format = str(output_format or ("verbose_json" if words else "text"))
    transcriber = Transcriber(
        translate=translate,
        word_timestamps=words,
        model=model if url else None,
        num_beams=num_beams,
        language=language,
        prompt=prompt,
        response_format=response_format,
    )
    for path in files:
        if not path.exists() or path.is_dir():
            raise InputError(f"There is no file {path}. Check the path.", code="file_missing")
    output_paths = _choose_output_paths(files, output_dir, response_format) if output_dir else {}

    exit_status = 0
    with contextlib.ExitStack() as stack:
        if url:
            connection = Connection.from_options(url, api_key=api_key)
        else:
            connection = stack.enter_context(start_private_server(model or _DEFAULT_MODEL))
        for path in files:
            try:
                content = transcriber.transcribe(connection, path, partial(_print_progress, path))
            except BerthError as error:  # The other files are still worth transcribing.
                print_error(f"{path}: {str(error).removeprefix('file: ')}")
                exit_status = max(exit_status, error.exit_status)
                continue
            if output_dir:
                _write_file(output_paths[path], content)
                continue
            if len(files) > 1 and "json" not in response_format:
                print(f"==> {sanitize_line(str(path))} <==")
            print(content.decode().removesuffix("\n"), flush=True)
    raise typer.Exit(exit_status)


def _choose_output_paths(files: list[Path], folder: Path, response_format: str) -> dict[Path, Path]:
    """Map each audio file to its transcript's path, refusing to overwrite any file."""
    suffix = {"text": "txt", "verbose_json": "json"}.get(response_format, response_format)
    outputs = [folder / f"{path.stem}.{suffix}" for path in files]
    for output in outputs:
        if outputs.count(output) > 1 or output.exists():
            message = f"{output} would be overwritten. Move it, or give another --output-dir."
            raise InputError(message, code="file_exists")
    return dict(zip(files, outputs, strict=True))


def _write_file(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise BerthError(f"Cannot write {path}: {error.strerror}.") from error


def _print_progress(path: Path, done_seconds: float, total_seconds: float) -> None:
    """Print one line of progress. On a terminal, the next one replaces it."""
    is_last = done_seconds > total_seconds - 0.05
    line = f"{sanitize_line(str(path))}: {done_seconds:.0f} of {total_seconds:.0f} s"
    print(
        line, end="\r" if sys.stderr.isatty() and not is_last else "\n", file=sys.stderr, flush=True
    )
