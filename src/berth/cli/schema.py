"""`berth schema`."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from berth.config.schemas import deployment_schema, recipe_schema


class SchemaKind(StrEnum):
    """The documents that `berth schema` prints."""

    RECIPE = "recipe"
    DEPLOYMENT = "deployment"
    OPENAPI = "openapi"


def schema(
    kind: Annotated[
        SchemaKind,
        typer.Argument(metavar="KIND", help="The schema to print: recipe, deployment or openapi."),
    ],
) -> None:
    """Print a file format's JSON Schema, or the OpenAPI document."""
    if kind is SchemaKind.OPENAPI:
        from berth.gateway.openapi import build_openapi_document

        document = build_openapi_document()
    else:
        document = recipe_schema() if kind is SchemaKind.RECIPE else deployment_schema()
    print(json.dumps(document, indent=2))
