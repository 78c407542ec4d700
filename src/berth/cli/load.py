"""`berth load` and `berth unload`."""

import os
from typing import Annotated

import typer

from berth.cli.shared import ApiKey, Host, Port, Url, add_options
from berth.config.options import LOAD_OPTIONS
from berth.errors import InputError
from berth.utils.text import sanitize_line

AdminKey = Annotated[
    str | None, typer.Option(metavar="KEY", help="For all but loading a served model.")
]


@add_options(LOAD_OPTIONS)
def load(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A served name, or as for serve.")],
    name: Annotated[str | None, typer.Option(help="What clients call a new model.")] = None,
    url: Url = None,
    host: Host = None,
    port: Port = None,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    **options: object,
) -> None:
    """Load a model on a running server, or load it again with other options."""
    from berth.client.connection import Connection

    server = Connection.from_options(
        url, host=host, port=port, api_key=api_key, admin_key=admin_key
    )
    served = [each for entry in server.status()["models"] for each in entry["names"]]
    if model not in served and os.path.exists(model):  # noqa: PTH110 (the method can raise)
        # The server has its own working directory. A recipe gives its own name.
        is_recipe = model.lower().endswith((".yaml", ".yml", ".json"))
        model, name = os.path.abspath(model), name or (None if is_recipe else model)  # noqa: PTH100
    given = {key: value for key, value in options.items() if value}
    print(
        sanitize_line(server.call("/v1/load", {"model": model, "name": name, **given})["message"])
    )


def unload(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="A served name.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every model.")] = False,
    url: Url = None,
    host: Host = None,
    port: Port = None,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Unload a model when its requests have ended. A configured one loads again if it is used."""
    from berth.client.connection import Connection

    if bool(model) == every:
        raise InputError("Name a model, or give --all.")
    server = Connection.from_options(
        url, host=host, port=port, api_key=api_key, admin_key=admin_key
    )
    print(sanitize_line(server.call("/v1/unload", {"model": model})["message"]))
