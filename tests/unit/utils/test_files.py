import os

import pytest

from berth.utils.files import file_starts_with, read_json, read_text
from tests.support.errors import raises_code

ENCODINGS = ["utf-8", "utf-8-sig"]
ENCODINGS += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_is_read_exactly_in_any_unicode_encoding(tmp_path, encoding):
    # Short and symbol-heavy texts are those that a statistical detector gets wrong.
    for text in ["", "{}", "x: \u201cy\u201d \u2014\n ", "K=$%^&*()!\r\n", "name: 模型 😀"]:
        (tmp_path / "file").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "file") == text


def test_control_characters_are_kept(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes('{"\x7f\x80": 1}'.encode())
    assert read_json(tmp_path / "tokenizer.json") == {"\x7f\x80": 1}


@pytest.mark.parametrize("data", [b'{"a": "\xe9"}', b'{"a": ', b"[]", b"[" * 100_000], ids=len)
def test_a_file_that_is_not_a_json_object_is_damaged(tmp_path, data):
    (tmp_path / "a.json").write_bytes(data)
    with raises_code("file_damaged", match=r"a\.json"):
        read_json(tmp_path / "a.json")


def test_a_damaged_link_is_fixed_by_deleting_its_target(tmp_path):
    (tmp_path / "blob").write_text("{")
    (tmp_path / "a.json").symlink_to("blob")
    with raises_code("file_damaged", match="Delete .*blob"):
        read_json(tmp_path / "a.json")


def test_a_missing_file_is_an_error_unless_it_is_optional(tmp_path):
    assert read_json(tmp_path / "a.json", optional=True) == {}
    with raises_code("file_unreadable"):
        read_json(tmp_path / "a.json")


def test_a_pipe_is_refused_without_being_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with raises_code("file_unreadable"):
        file_starts_with(tmp_path / "pipe", b"GGUF")
