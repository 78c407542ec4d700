"""`berth bench`."""

import json
import sys
from itertools import islice
from typing import Annotated, Any

import typer

from berth.cli.shared import ApiKey, AsJson
from berth.config.options import parse_count
from berth.errors import BerthError, InputError
from berth.utils.text import format_table, sanitize_line

_TIMES = {
    "first_token_ms": "First token",
    "between_tokens_ms": "Between tokens",
    "request_ms": "Whole request",
}


def bench(
    url: Annotated[str, typer.Argument(metavar="URL", help="Any server with OpenAI's routes.")],
    model: Annotated[str | None, typer.Option(help="The first that it lists, by default.")] = None,
    clients: Annotated[
        int, typer.Option("--clients", "--concurrency", min=1, max=10000, help="At once.")
    ] = 1,
    requests: Annotated[
        int | None, typer.Option(min=1, max=10**6, help="4 for each client, and at least 8.")
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, max=2**20, help="About so many.")] = 128,
    max_tokens: Annotated[int, typer.Option(min=1, help="In each answer.")] = 64,
    num_beams: Annotated[str, typer.Option(metavar="LIST", help="Widths, used in turn.")] = "1",
    chat: Annotated[bool, typer.Option("--chat/--completions", help="Which route.")] = True,
    ignore_eos: Annotated[bool, typer.Option(help="Ask for every token.")] = True,
    seed: Annotated[int | None, typer.Option(help="Repeats the prompts of another run.")] = None,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds of silence.")] = 600,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Load a server, and report its throughput and latencies."""
    from berth.client import load_test
    from berth.client.connection import Connection

    widths = [parse_count("--num-beams", word) or 1 for word in num_beams.split(",")]
    connection = Connection.from_options(url, api_key=api_key)
    if not model:
        listed = connection.call("/v1/models").get("data")
        if not (listed and isinstance(listed, list) and isinstance(listed[0], dict)):
            raise InputError(f"{connection.url} lists no model. Name one with --model.")
        model = str(listed[0].get("id"))
    texts = load_test.generate_prompts(prompt_tokens, seed)
    bodies = load_test.build_request_bodies(
        model, texts, max_tokens, widths, chat=chat, exact=ignore_eos
    )

    (warm_up,), _ = load_test.run_load(connection, [next(bodies) | {"max_tokens": 2}], 1, timeout)
    if problem := warm_up.error:
        raise (InputError if problem.startswith("4") else BerthError)(
            f"A first request failed: {problem}"
        )
    count = requests or max(8, 4 * clients)
    print(f"Sending {count} requests to {sanitize_line(model)}, {clients} at once", file=sys.stderr)
    outcomes, seconds = load_test.run_load(
        connection, list(islice(bodies, count)), clients, timeout
    )
    report = {"model": model, "clients": clients, **load_test.summarize(outcomes, seconds)}
    print(json.dumps(report, indent=2) if as_json else _listing(report))
    raise typer.Exit(1 if report["failed"] else 0)


def _listing(report: dict[str, Any]) -> str:
    sentences = {
        "Requests": "{requests} in {seconds:.1f} s, {requests_per_second:.2f}/s; {failed} failed",
        "Output": "{output_tokens} tokens, {output_tokens_per_second:.1f}/s",
        "Prompts": "{prompt_tokens} tokens, {cached_tokens} of them cached",
    }
    totals = [[title, sentence.format_map(report)] for title, sentence in sentences.items()]
    rows = [["Milliseconds", "mean", "p50", "p90", "p99", "max"]]
    for key, title in _TIMES.items():
        if spread := report[key]:
            rows.append([title, *(f"{spread[column]:.1f}" for column in rows[0][1:])])
    errors = [f"{count} x {sanitize_line(error)}" for error, count in report["errors"].items()]
    return "\n".join(
        [*format_table(totals), "", *format_table(rows, right_aligned=range(1, 6)), *errors[:10]]
    )
