"""`berth schema`."""

import json
from enum import StrEnum


class Kind(StrEnum):
    RECIPE = "recipe"
    DEPLOYMENT = "deployment"


def schema(kind: Kind) -> None:
    """Print the JSON Schema of a recipe or a deployment file."""
    from berth.settings.schemas import deployment_schema, recipe_schema

    print(json.dumps(recipe_schema() if kind == Kind.RECIPE else deployment_schema(), indent=2))
