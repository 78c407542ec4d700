"""`berth schema`."""

import json
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated

import typer


class Kind(StrEnum):
    RECIPE = "recipe"
    DEPLOYMENT = "deployment"
    OPENAPI = "openapi"


def schema(kind: Annotated[Kind, typer.Argument(help="recipe, deployment or openapi.")]) -> None:
    """Print the JSON Schema of a recipe or a deployment file, or the routes' OpenAPI document."""
    from berth.config.schemas import deployment_schema, recipe_schema
    from berth.gateway.openapi import build_openapi_document

    writers: dict[Kind, Callable[[], object]] = {
        Kind.RECIPE: recipe_schema,
        Kind.DEPLOYMENT: deployment_schema,
        Kind.OPENAPI: build_openapi_document,
    }
    print(json.dumps(writers[kind](), indent=2))
