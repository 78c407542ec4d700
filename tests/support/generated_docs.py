"""Generates the parts of the docs that come from the code.

A page asks for one with `<!-- generated: NAME ARGUMENTS -->`, where NAME is a key of GENERATORS.
"""

import ast
import inspect
import json
import pkgutil
import re
import tomllib
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import typer.main
from prometheus_client.parser import text_string_to_metric_families

from berth.cli import app
from berth.config import recipes
from berth.config.options import OPTIONS
from berth.config.schemas import deployment_schema, recipe_schema
from berth.config.settings import OptionScope
from berth.gateway.frontends import FRONTENDS
from berth.gateway.metrics import Metrics
from berth.gateway.openapi import build_openapi_document
from berth.protocol.reasoning import REASONING_FORMATS
from berth.protocol.tool_calls.formats import TOOL_CALL_FORMATS

ROOT = Path(__file__).parents[2]
RESULTS = tomllib.loads((ROOT / "benchmarks/results.toml").read_text())

SCHEMAS = {
    "recipe": recipe_schema,
    "deployment": deployment_schema,
    "openapi": build_openapi_document,
}

# The source gives the codes and their statuses. A code with no entry here fails the docs' test.
ERROR_CODES = {
    "admin_key_required": "The change needs the admin key.",
    "context_length_exceeded": "The prompt is longer than the model's context.",
    "disk_full": "The server has no disk space for an upload or a pull.",
    "draining": "The server is shutting down.",
    "duplicate_name": "Another model has the name under which a model was pulled.",
    "empty_summary": "The model wrote nothing for `/v1/responses/compact`.",
    "host_not_allowed": "The `Host` header is not allowed. See `--allow-host`.",
    "image_not_supported": "The request has an image, and the model reads only text.",
    "invalid_api_key": "The API key is missing or wrong.",
    "invalid_json": "The body is not a JSON object.",
    "invalid_model_name": "A pull names a path, a URL or anything else that is not on the hub.",
    "invalid_tool_call": "The model wrote a call that Ollama's format cannot hold.",
    "item_not_found": "An `item_reference` names no stored item.",
    "limit_exceeded": "The request exceeds [a limit](request-limits.md).",
    "model_failed": "The model could not be planned or loaded, or all of its replicas have failed.",
    "model_in_use": "The model cannot be deleted, because a server needs it.",
    "model_not_found": "No served model has that name.",
    "not_ready": "The model is still starting. The response has `Retry-After`.",
    "origin_not_allowed": "The `Origin` header is not allowed. See `--allow-origin`.",
    "overloaded": "The queue or the memory for bodies is full. The response has `Retry-After`.",
    "previous_response_not_found": "`previous_response_id` names no stored response.",
    "read_only_store": "The model cannot be deleted, because it belongs to another program.",
    "response_not_found": "No stored response has that id.",
    "unknown_model": "A pull has a name from Lemonade's list of models, and no `checkpoint`.",
    "unknown_parameter": "A field is unknown, and the route or `--strict-requests` refuses it.",
    "unsupported_parameter": "The request asks for a part of the Responses API that Berth lacks.",
    "unsupported_route": "The route is one of Ollama's that create, copy or push a model.",
    "unsupported_task": "The model does not support this route, as with audio for a text model.",
}


def format_table(headings, rows):
    def format_row(cells):
        escaped = (cell.replace("|", r"\|").replace("<", "&lt;") for cell in cells)
        return f"| {' | '.join(escaped)} |"

    return "\n".join([format_row(headings), "|---" * len(headings) + "|", *map(format_row, rows)])


def join_as_code(words):
    return ", ".join(f"`{word}`" for word in words)


def format_options(*group_words):
    def format_row(option):
        flag = f"`{option.flag} {option.syntax.metavar or ''}".strip() + "`"
        files = {
            "recipe": OptionScope.IN_RECIPE in option.scope,
            "deployment": OptionScope.NOT_IN_FILES not in option.scope,
        }
        in_files = ", ".join(name for name, is_allowed in files.items() if is_allowed)
        meaning = f"{option.help} Repeatable." if option.syntax.repeatable else option.help
        return flag, option.default_text, in_files, meaning

    rows = [format_row(o) for o in OPTIONS.values() if o.group == " ".join(group_words)]
    assert rows, f"No option is in the group {group_words}."
    return format_table(("Option", "Default", "Allowed in files", "Meaning"), rows)


def format_variables():
    rows = [(f"`{option.variable}`", f"`{option.flag}`") for option in OPTIONS.values()]
    return format_table(("Variable", "Option"), sorted(rows))


def format_commands():
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        sections.append(_format_command(name, command))
        subcommands = getattr(command, "commands", {})
        sections += [_format_command(f"{name} {each}", subcommands[each]) for each in subcommands]
    return "\n\n".join(sections)


def _format_command(name, command):
    def is_shared(parameter):
        option = OPTIONS.get(parameter.name)
        return option and (parameter.help or "").startswith(option.help)

    def format_name(parameter):
        if parameter.param_type_name == "argument":
            word = parameter.metavar or parameter.name.upper()
            return word if parameter.required else f"[{word.strip('[]')}]"
        value = "" if parameter.is_flag else parameter.metavar
        return f"{' / '.join([*parameter.opts, *parameter.secondary_opts])} {value}".strip()

    shared = [p for p in command.params if is_shared(p)]
    own = [p for p in command.params if not is_shared(p)]
    assert all(p.help for p in own), f"berth {name} has an option with no help."
    arguments = [format_name(p) for p in own if p.param_type_name == "argument"]
    parts = [f"## `berth {' '.join([name, *arguments])}`", command.help.strip()]
    if own:
        rows = [(f"`{format_name(p)}`", " ".join(p.help.split())) for p in own]
        parts.append(format_table(("Argument", "Meaning"), rows))
    if len(shared) == len(OPTIONS):
        parts.append("It also takes every [option](options.md).")
    elif shared:
        flags = join_as_code(p.opts[0] for p in shared)
        parts.append(f"It also takes these [options](options.md): {flags}.")
    return "\n\n".join(parts)


def format_routes():
    def format_row(route):
        summary = inspect.getdoc(route.handler).partition("\n")[0]
        path = route.path.replace(":path}", "}")
        return f"`{route.method} {path}`", "" if route.public else "yes", summary

    parts = []
    for frontend in FRONTENDS:
        rows = [format_row(route) for route in frontend.list_routes() if route.documented]
        name = frontend.__name__.removesuffix("Frontend").replace("LlamaServer", "llama-server")
        name = re.sub("(?<=Ollama).+", lambda match: f" {match[0].lower()}", name)
        parts.append(f"## {name} routes")
        parts.append(format_table(("Route", "Needs the key", "Does"), rows))
    return "\n\n".join(parts)


def format_metrics():
    # A metric shows its labels only in a sample, so this records one of each.
    replica = SimpleNamespace(state="ready", restarts=0)
    entry = SimpleNamespace(number=0, num_requests=0, served=0, replica=replica)
    model = SimpleNamespace(name="m", pool=SimpleNamespace(queue=[], replicas=[entry]))
    metrics = Metrics(SimpleNamespace(list=lambda: [model]))
    metrics.observe_request("m", 200, 0)
    metrics.observe_body("m", b'"usage": {"prompt_tokens": 1}', 0)
    metrics.observe_body("m", iter([]), 0)
    rows = []
    for family in text_string_to_metric_families(metrics.render().decode()):
        if not family.name.endswith("_created"):
            name = f"{family.name}_total" if family.type == "counter" else family.name
            labels = join_as_code(label for label in family.samples[0].labels if label != "le")
            rows.append((f"`{name}`", family.type, labels, family.documentation))
    return format_table(("Metric", "Type", "Labels", "Meaning"), sorted(rows))


def format_python_api(*names):
    parts = []
    for name in names:
        member = pkgutil.resolve_name(name)
        source = ast.parse(inspect.getsource(member)).body[0]
        if isinstance(source, ast.FunctionDef):
            signature = f"{name}({ast.unparse(source.args)}) -> {ast.unparse(source.returns)}"
            signature = re.sub(r"'([\w\[\]]+)'$", r"\1", signature)
        else:
            signature = f"class {name}({ast.unparse(source.bases[0])})"
        parts += [f"### `{name}`", f"```py\n{signature}\n```", inspect.getdoc(member)]
    return "\n\n".join(parts)


def format_file_keys(kind):
    keys = {
        "recipe": recipes.RECIPE_KEYS,
        "sampling": recipes.SAMPLING_KEYS,
        "deployment": recipes.DEPLOYMENT_KEYS,
        "entry": recipes.ENTRY_KEYS,
    }
    return join_as_code(keys[kind]) + "."


def format_error_codes():
    statuses = defaultdict(set)
    for path in (ROOT / "src").rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and ast.unparse(call.func) in ("ApiError", "FieldError"):
                given = {k.arg: getattr(k.value, "value", None) for k in call.keywords}
                if isinstance(given.get("code"), str):
                    statuses[given["code"]].add(str(given.get("status", 400)))
    rows = [
        (f"`{code}`", ", ".join(sorted(statuses[code] or {"400"})), ERROR_CODES[code])
        for code in sorted({*statuses, *ERROR_CODES})
    ]
    return format_table(("Code", "Status", "Meaning"), rows)


def format_results(name):
    if not (table := RESULTS["tables"].get(name)):
        return "This has not been measured."
    cpu = f" on {table['cpu']}" if "cpu" in table else ""
    caption = f"Measured{cpu} with {' and '.join(f'`{c}`' for c in table['commands'])}"
    caption += f", on {table['threads']} threads" if "threads" in table else ""
    caption += f", in {table['pairs']} pairs" if table.get("pairs") else ""
    caption += f", against {' and '.join(table['peers'])}" if table.get("peers") else ""
    return f"{format_table(table['columns'], table['rows'])}\n\n{caption}."


def format_headline():
    rows = []
    for label, peer, name, first_cell in RESULTS["headline"]:
        table = RESULTS["tables"].get(name, {"rows": []})
        for row in (row for row in table["rows"] if row[0] == first_cell):
            cells = dict(zip(table["columns"], row, strict=True))
            fastest = peer or cells["Fastest peer"].partition(" `")[0]
            cpu = table["cpu"].partition(" (")[0]
            rows.append((label, cells["Berth"], fastest, cells["Speed-up (range)"], cpu))
    return format_table(("Workload", "Berth", "Peer at its best", "Speed-up (range)", "CPU"), rows)


def format_call_formats():
    rows = (
        (each.name, each.write_calls([("f", {"k": "v"})]).replace("\n", "").strip())
        for each in TOOL_CALL_FORMATS
    )
    return _format_listing(rows)


def format_reasoning_formats():
    return _format_listing((f.name, f"{f.start.strip()}...{f.end}") for f in REASONING_FORMATS)


def _format_listing(rows):
    """Markup has too many backticks and bars for a table."""
    return "\n".join(["````text", *(f"{name:16}{text}" for name, text in rows), "````"])


def include_source(path):
    return f"```py\n{(ROOT / path).read_text()}```"


def format_schema(name):
    return json.dumps(SCHEMAS[name](), indent=2) + "\n"


GENERATORS = {
    "call-formats": format_call_formats,
    "commands": format_commands,
    "error-codes": format_error_codes,
    "file-keys": format_file_keys,
    "headline": format_headline,
    "metrics": format_metrics,
    "options": format_options,
    "python-api": format_python_api,
    "reasoning-formats": format_reasoning_formats,
    "results": format_results,
    "routes": format_routes,
    "source": include_source,
    "variables": format_variables,
}


def fill_generated_blocks(text):
    def fill(match):
        name, *arguments = match[1].split()
        return f"<!-- generated: {match[1]} -->\n\n{GENERATORS[name](*arguments)}\n\n<!-- end -->"

    return re.sub(r"(?s)<!-- generated: ([^\n]*) -->.*?<!-- end -->", fill, text)
