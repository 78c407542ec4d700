"""`berth pull`, `berth list` and `berth rm`, which manage the models stored on this machine."""

import json
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.shared import AsJson, add_options, configure_logging, print_error
from berth.config.options import OPTIONS
from berth.errors import BerthError, InputError
from berth.utils.text import format_table, sanitize_line, shell_quote
from berth.utils.units import format_file_size, pluralize
from berth.utils.validation import Json

if TYPE_CHECKING:
    from berth.checkpoints.removal import Removal

# These decide which engine a model gets, and in which form that engine keeps its weights.
_PLAN_OPTIONS = [OPTIONS[key] for key in ("engine", "precision", "device", "engine_path")]
_AGE_UNITS = (
    ("year", 365 * 86400),
    ("month", 30 * 86400),
    ("day", 86400),
    ("hour", 3600),
    ("minute", 60),
)
_MAX_NOTE_CHARS = 480

Models = Annotated[list[str], typer.Argument(metavar="MODEL...")]


@add_options([*_PLAN_OPTIONS, *(OPTIONS[k] for k in ("draft", "draft_precision", "trust_files"))])
def pull(models: Models, **options: object) -> None:
    """Download models, and convert them for this machine.

    An interrupted download is resumed, and a stored model is brought up to date.

    Args:
        models: A Hugging Face id, as org/repo, org/repo:QUANT or org/repo@REVISION, or anything
            else that `berth serve` takes.
    """
    from berth.checkpoints.converted import find_converted_files
    from berth.checkpoints.store import ModelStore
    from berth.config.serve_config import read_serve_config
    from berth.launch import pull_model

    configure_logging("info")
    config, exit_status = read_serve_config(list(dict.fromkeys(models)), (), options), 0
    for recipe in config.recipes:
        print(f"Pulling {sanitize_line(recipe.source)}", file=sys.stderr)
        try:
            path = pull_model(config, recipe)
        except KeyboardInterrupt:
            print("\nStopped. Run the same command to resume.", file=sys.stderr)
            raise
        except BerthError as error:
            print_error(error)
            exit_status = max(exit_status, error.exit_status)
            continue
        stored = next((m for m in ModelStore().list_models() if m.path == path), None)
        size_bytes = sum(find_converted_files(path).values()) + (stored.size_bytes if stored else 0)
        name = stored.name if stored else recipe.source
        print(f"Pulled {sanitize_line(name)} ({format_file_size(size_bytes)} on disk).", flush=True)
    raise typer.Exit(exit_status)


@add_options(_PLAN_OPTIONS)
def list_models(as_json: AsJson = False, **options: object) -> None:
    """List the stored models, and whether each fits this machine.

    It reads the hub's cache and the stores of Ollama, LM Studio and Lemonade, without the network.
    """
    from berth.config.serve_config import make_discovery_config
    from berth.launch import list_stored_models

    configure_logging("warning")
    report = list_stored_models(make_discovery_config(options))
    print(json.dumps(report, indent=2) if as_json else _format_listing(report))


def rm(models: Models, yes: Annotated[bool, typer.Option("--yes", "-y")] = False) -> None:
    """Remove models and their converted copies.

    Your own folders and other programs' models are never deleted: only their converted copies are.

    Args:
        models: A name from `berth list`, or the path of a model that has converted copies.
        yes: Do not ask first.
    """
    from berth.checkpoints.store import ModelStore

    store = ModelStore()
    removals = store.plan_removals(models)
    print("This will remove:")
    for removal in removals:
        print(*map(sanitize_line, _describe_removal(removal)), sep="\n", flush=True)
    if not yes and not _confirm():
        print("Nothing was removed.")
        raise typer.Exit(1)
    for removal in removals:
        name, freed = sanitize_line(removal.name), format_file_size(store.remove(removal))
        if removal.is_name_only:
            print(f"Removed the name {name}.")
        else:
            what = name if removal.cache else f"the converted copies of {name}"
            print(f"Removed {what}, which freed {freed}.")


def _confirm() -> bool:
    try:
        print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
        answer = sys.stdin.buffer.readline() if sys.stdin else b""
    except KeyboardInterrupt:
        print("\nNothing was removed.", file=sys.stderr)
        raise
    if not answer:
        print(file=sys.stderr)
        message = "There was no answer, so nothing was removed. Add --yes to remove without asking."
        raise InputError(message, code="not_confirmed")
    return answer.strip().lower() in (b"y", b"yes")


def _describe_removal(removal: "Removal") -> Iterator[str]:
    yield f"  {removal.name}"
    if removal.cache and not removal.is_name_only:
        yield f"    {format_file_size(removal.downloaded_bytes):>9} from {removal.cache.folder}"
    if removal.converted_files:
        size, folder = format_file_size(removal.converted_bytes), removal.converted_files[0].parent
        yield f"    {size:>9} of converted copies from {folder}"
    if removal.note:
        yield f"    {removal.note}"


def _format_listing(report: Json) -> str:
    models, notes = report["models"], []
    rows = [["Name", "Size", "Task", "Last used", "Fits", "Store"]]
    for model in models:
        last_used = "in use" if model["in_use"] else _format_age(model["last_used"])
        size, fits = format_file_size(model["size_bytes"]), "yes" if model["fits"] else "no"
        rows.append([model["name"], size, model["task"] or "-", last_used, fits, model["store"]])
        if problem := model["problem"]:
            notes.append(_summarize(model["name"], problem["message"]))
    for other in report["other_converted"]:
        size, command = format_file_size(other["size_bytes"]), shell_quote(other["source"])
        notes.append(f"Converted copies of {other['source']} take {size}: berth rm {command}")
    lines = format_table(rows, right_aligned=[1])
    if not models:
        lines = ["No models are stored. Get one with `berth pull MODEL`."]
    return "\n".join([*lines, *([""] if notes else []), *map(sanitize_line, notes)])


def _summarize(name: str, problem: str) -> str:
    """Put a problem on one line, and refer to `berth plan` for whatever is left out."""
    text = " ".join(problem.split())
    text = text if name in text else f"{name}: {text}"
    if len(text) <= _MAX_NOTE_CHARS:
        return text
    start = text[:_MAX_NOTE_CHARS]
    sentences = "".join(start.rpartition(". ")[:2]) or f"{start.rpartition(' ')[0]} ... "
    return f"{sentences}See `berth plan {shell_quote(name)}`."


def _format_age(timestamp: str | None) -> str:
    if timestamp is None:
        return "never"
    seconds = time.time() - datetime.fromisoformat(timestamp).timestamp()
    for unit, unit_seconds in _AGE_UNITS:
        if seconds >= unit_seconds:
            return f"{pluralize(int(seconds // unit_seconds), unit)} ago"
    return "just now"
