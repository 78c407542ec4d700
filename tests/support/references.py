"""Writes the parts of the docs that come from the code."""

import json
from dataclasses import asdict

import typer.main

from berth.cli import app
from berth.config import recipes
from berth.config.options import LIMIT_OPTIONS, MODEL_OPTIONS, SERVER_OPTIONS
from berth.config.schemas import deployment_schema, recipe_schema
from berth.config.settings import ServerConfig
from berth.gateway.openapi import build_openapi_document
from berth.utils.units import format_exact_size

SETTINGS = {option.key: option for option in (*MODEL_OPTIONS, *SERVER_OPTIONS)}


def _table(headings, rows):
    def line(cells):
        return (
            "| "
            + " | ".join(cell.replace("|", r"\|").replace("<", "&lt;") for cell in cells)
            + " |"
        )

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)]) + "\n"


def _spelt(option):
    return f"`--{option.name} {option.metavar}".strip() + "`" + ", repeatable" * option.repeatable


def _default(option):
    value = asdict(ServerConfig()).get(option.key)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return ""
    return format_exact_size(value) if option.metavar == "SIZE" else f"{value:,.0f}"


def limits():
    rows = [(_spelt(option), _default(option), option.help) for option in LIMIT_OPTIONS]
    return _table(("Option", "Default", "What it bounds"), rows)


def settings():
    def row(option):
        kinds = {
            "recipe": recipes.RECIPE_KEYS,
            "deployment": {*recipes.DEPLOYMENT_KEYS, *recipes.ENTRY_KEYS},
        }
        files = ", ".join(kind for kind, keys in kinds.items() if option.key in keys)
        default = f" {_default(option)} by default." * bool(_default(option))
        return _spelt(option), files, option.help + default

    subjects = {option.subject: [] for option in SETTINGS.values() if option not in LIMIT_OPTIONS}
    for option in SETTINGS.values():
        subjects.get(option.subject, []).append(row(option))
    return "\n".join(
        f"## {subject}\n\n{_table(('Option', 'In files', 'Meaning'), rows)}"
        for subject, rows in subjects.items()
    )


def commands():
    return "\n".join(map(_command, typer.main.get_command(app).commands.values()))


def _command(command):
    shared = [p for p in command.params if p.name in SETTINGS and p.help == SETTINGS[p.name].help]
    own = [p for p in command.params if p not in shared]
    arguments = [p for p in own if p.param_type_name == "argument"]

    def name(parameter):
        if parameter in arguments:
            many = "..." * (parameter.nargs == -1 and not parameter.metavar)
            word = (parameter.metavar or parameter.name.upper()) + many
            return word if parameter.required else f"[{word.strip('[]')}]"
        value = "" if parameter.is_flag else parameter.metavar or parameter.name.upper()
        return f"{' / '.join([*parameter.opts, *parameter.secondary_opts])} {value}".strip()

    def meaning(parameter):
        is_plain = parameter.default is None or isinstance(parameter.default, bool)
        default = "" if is_plain else f"`{parameter.default}` by default."
        return " ".join(filter(None, [parameter.help, default]))

    text = f"## `berth {' '.join([command.name, *map(name, arguments)])}`\n\n{command.help}\n"
    assert all(parameter.help for parameter in own), f"{command.name} has an option with no help"
    if rows := [(f"`{name(p)}`", meaning(p)) for p in own]:
        text += "\n" + _table(("Argument", "Meaning"), rows)
    if len(shared) == len(SETTINGS):
        text += "\nIt also takes every [setting](settings.md).\n"
    elif shared:
        names = ", ".join(f"`{parameter.opts[0]}`" for parameter in shared)
        text += f"\nIt also takes these [settings](settings.md): {names}.\n"
    return text


SECTIONS = {"cli.md": commands, "settings.md": settings, "limits.md": limits}
SCHEMAS = {
    f"schemas/{name}.json": lambda write=write: json.dumps(write(), indent=2) + "\n"
    for name, write in [
        ("recipe", recipe_schema),
        ("deployment", deployment_schema),
        ("openapi", build_openapi_document),
    ]
}
