"""`berth bench`."""

import json
import sys
from itertools import islice
from typing import Annotated

from typer import Exit, Option

from berth.cli.shared import ApiKey, AsJson, connect
from berth.config.syntax import count
from berth.errors import BerthError, InputError
from berth.utils.text import format_table, sanitize_line
from berth.utils.validation import Json

_MAX_LISTED_ERRORS = 10
_TOTALS = {
    "Requests": "{requests} in {seconds:.1f} s, {requests_per_second:.2f}/s; {failed} failed",
    "Output": "{output_tokens} tokens, {output_tokens_per_second:.1f}/s",
    "Prompts": "{prompt_tokens} tokens, {cached_tokens} of them cached",
}
_LATENCIES = {
    "Time to first token": "first_token_ms",
    "Inter-token latency": "between_tokens_ms",
    "Whole request": "request_ms",
}
_STATISTICS = ("mean", "p50", "p90", "p99", "max")


def bench(
    url: str,
    model: str | None = None,
    clients: Annotated[
        int, Option("--clients", "--concurrency", metavar="N", min=1, max=10**4)
    ] = 1,
    requests: Annotated[int | None, Option(metavar="N", min=1, max=10**6)] = None,
    prompt_tokens: Annotated[int, Option(metavar="N", min=1, max=2**20)] = 128,
    max_tokens: Annotated[int, Option(metavar="N", min=1)] = 64,
    num_beams: Annotated[str, Option(metavar="LIST")] = "1",
    chat: Annotated[bool, Option("--chat/--completions")] = True,
    ignore_eos: bool = True,
    seed: int | None = None,
    timeout: Annotated[float, Option(metavar="SECONDS", min=0.001)] = 600,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Measure a server's throughput and latency under load.

    Args:
        url: The address of any OpenAI-compatible server.
        model: The model to use. By default, the first that the server lists.
        clients: Number of concurrent clients.
        requests: Total number of requests. By default, 4 for each client and at least 8.
        prompt_tokens: Approximate number of tokens in each prompt.
        max_tokens: Maximum number of output tokens for each request.
        num_beams: Beam widths, such as 1,4. The requests cycle through them.
        chat: Send chat requests, which is the default, or plain completion requests.
        ignore_eos: Make every request generate all of --max-tokens. This is on by default.
        seed: A random seed, which makes the prompts the same in each run.
        timeout: How long a response may be silent before the request counts as failed.
    """
    from berth.client import load_test

    beam_widths = [count().parse("--num-beams", width) or 1 for width in num_beams.split(",")]
    connection = connect(url, api_key=api_key)
    if not (model := model or next(iter(connection.list_models()), None)):
        message = f"{connection.url} lists no model. Name one with --model."
        raise InputError(message, code="no_model")
    prompts = load_test.generate_prompts(prompt_tokens, seed)
    bodies = load_test.build_request_bodies(
        model, prompts, max_tokens, beam_widths, chat=chat, ignore_eos=ignore_eos
    )

    (warm_up,), _ = load_test.run_load(connection, [next(bodies) | {"max_tokens": 2}], 1, timeout)
    if warm_up.error:
        error_type = InputError if warm_up.is_bad_request else BerthError
        raise error_type(f"The warm-up request failed: {warm_up.error}")
    requests = requests or max(8, 4 * clients)
    notice = f"Sending {requests} requests to {sanitize_line(model)}, {clients} at once"
    print(notice, file=sys.stderr)
    results, seconds = load_test.run_load(connection, [*islice(bodies, requests)], clients, timeout)
    report = {"model": model, "clients": clients, **load_test.summarize(results, seconds)}
    print(json.dumps(report, indent=2) if as_json else _format_report(report))
    raise Exit(1 if report["failed"] else 0)


def _format_report(report: Json) -> str:
    totals = [[title, template.format_map(report)] for title, template in _TOTALS.items()]
    latencies = [["Milliseconds", *_STATISTICS]]
    for title, key in _LATENCIES.items():
        if report[key]:
            latencies.append([title, *(f"{report[key][name]:.1f}" for name in _STATISTICS)])
    errors = [f"{times} x {sanitize_line(error)}" for error, times in report["errors"].items()]
    tables = [*format_table(totals), "", *format_table(latencies, right_aligned=range(1, 6))]
    return "\n".join([*tables, *errors[:_MAX_LISTED_ERRORS]])
