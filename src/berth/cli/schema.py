"""`berth schema`."""

import json
from typing import Literal


def schema(kind: Literal["recipe", "deployment", "openapi"]) -> None:
    """Print a file format's JSON Schema, or the OpenAPI document.

    Args:
        kind: The schema to print: recipe, deployment or openapi.
    """
    if kind == "openapi":
        from berth.gateway.openapi import build_openapi_document

        document = build_openapi_document()
    else:
        from berth.config.schemas import deployment_schema, recipe_schema

        document = recipe_schema() if kind == "recipe" else deployment_schema()
    print(json.dumps(document, indent=2))
