from typing import Annotated

import pytest
from pydantic import BeforeValidator, ValidationError

from berth.utils.validation import JsonSection, describe_error, reject_bool


class Item(JsonSection):
    size: Annotated[int, BeforeValidator(reject_bool)]


class Document(JsonSection):
    items: list[Item] | str = ""


@pytest.mark.parametrize(
    ("items", "field", "problem"),
    [
        ([{"size": 1}, {"size": True}], "items[1].size", "should be a number"),
        ([{}], "items[0].size", "field required"),
        ([3], "items[0]", "should be an object"),
        ({"size": 1}, "items", "should be a valid list"),
    ],
)
def test_an_error_names_the_field_as_the_input_has_it(items, field, problem):
    content = {"items": items}
    with pytest.raises(ValidationError) as raised:
        Document.model_validate(content)
    assert describe_error(raised.value, content) == (field, problem)


def test_a_null_key_takes_its_default():
    assert Document.model_validate({"items": None}).items == ""
