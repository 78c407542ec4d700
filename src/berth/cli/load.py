"""`berth load` and `berth unload`."""

import os
from typing import Annotated

import typer

from berth.cli.shared import ApiKey, Host, Port, Url, add_options, cli_option
from berth.config.options import LOAD_OPTIONS
from berth.config.serve_config import DOCUMENT_SUFFIXES
from berth.errors import InputError
from berth.utils.text import sanitize_line

AdminKey = Annotated[
    str | None,
    cli_option("KEY", "The server's admin key. Needed to add, reconfigure or unload a model."),
]


@add_options(LOAD_OPTIONS)
def load(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="The name of a served model, or a new model to add."),
    ],
    name: Annotated[
        str | None, cli_option("NAME", "The name that clients use for a new model.")
    ] = None,
    url: Url = None,
    host: Host = None,
    port: Port = None,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    **options: object,
) -> None:
    """Load a model on a running server, or change its options."""
    from berth.client.connection import Connection

    server = Connection.from_options(
        url, host=host, port=port, api_key=api_key, admin_key=admin_key
    )
    served_names = [each for entry in server.fetch_status()["models"] for each in entry["names"]]
    if model not in served_names and os.path.exists(model):  # noqa: PTH110 (Path.exists can raise)
        # The server has its own working directory, so it needs the absolute path. The model is
        # still served under the path as typed, unless it is a recipe, which has its own name.
        if not name and not model.lower().endswith(DOCUMENT_SUFFIXES):
            name = model
        model = os.path.abspath(model)  # noqa: PTH100 (Path.resolve would follow links)
    body = {"model": model, "name": name} | {key: value for key, value in options.items() if value}
    print(sanitize_line(server.call("/v1/load", body)["message"]))


def unload(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The name of a served model.")
    ] = None,
    unload_all: Annotated[bool, cli_option(None, "Unload every model.", "--all")] = False,
    url: Url = None,
    host: Host = None,
    port: Port = None,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Unload a model from a running server.

    Its requests in flight finish first. A model that the server was started with is loaded again
    by its next request.
    """
    from berth.client.connection import Connection

    if bool(model) == unload_all:
        raise InputError("Either name the model to unload, or give --all.", code="no_model")
    server = Connection.from_options(
        url, host=host, port=port, api_key=api_key, admin_key=admin_key
    )
    print(sanitize_line(server.call("/v1/unload", {"model": model})["message"]))
