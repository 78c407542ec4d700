import pytest

from berth.checkpoints.gguf_files import choose_model, choose_projector
from tests.support.errors import raises_code

FILES = ["M-Q4_K_M.gguf", "M-Q4_K.gguf", "M-UD-Q4_K_XL.gguf", "M-BF16.gguf", "mmproj-F16.gguf"]
FILES += ["Q8_0/M-Q8_0-00002-of-00002.gguf", "Q8_0/M-Q8_0-00001-of-00002.gguf"]


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        (None, "M-Q4_K_M.gguf"),
        ("q4_k", "M-Q4_K.gguf"),
        ("Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("M-BF16.gguf", "M-BF16.gguf"),
        ("Q8_0", "Q8_0/M-Q8_0-00001-of-00002.gguf"),
        ("m-q8_0-00002-of-00002.gguf", "Q8_0/M-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_model_is_chosen_by_quantization_or_file_name(variant, expected):
    assert choose_model(FILES, variant, "org/repo") == expected


def test_a_missing_quantization_is_refused_with_the_choices():
    with raises_code("model_not_found", match=r"'F16'.*M-BF16"):
        choose_model(FILES, "F16", "org/repo")


def test_the_f16_projector_is_preferred():
    assert choose_projector(["mmproj-BF16.gguf", "mmproj-F32.gguf", *FILES]) == "mmproj-F16.gguf"
