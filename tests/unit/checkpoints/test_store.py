import pytest

from berth.checkpoints.store import ModelStore
from tests.support.errors import raises_code
from tests.support.shapes import LLAMA_8B, write_config, write_dense_gguf


@pytest.mark.parametrize("suffix", ["", "/", "/config.json"])
def test_a_folder_is_named_by_its_path_or_its_config(tmp_path, suffix):
    checkpoint = ModelStore().resolve(f"{write_config(tmp_path, LLAMA_8B)}{suffix}")
    assert (checkpoint.format, checkpoint.path) == ("safetensors", tmp_path)
    assert checkpoint.name == str(tmp_path) and not checkpoint.is_remote


def test_a_folder_is_a_gguf_model_only_if_it_has_no_safetensors(tmp_path):
    write_dense_gguf(write_config(tmp_path, LLAMA_8B) / "m.gguf", 1)
    assert ModelStore().resolve(str(tmp_path)).format == "gguf"
    (tmp_path / "other.safetensors").touch()
    assert ModelStore().resolve(str(tmp_path)).format == "safetensors"


def test_a_gguf_file_with_no_suffix_is_recognized_by_its_content(tmp_path):
    assert ModelStore().resolve(str(write_dense_gguf(tmp_path / "sha256-1", 1))).format == "gguf"


def test_a_path_that_holds_no_model_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("Hello")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with raises_code("not_a_model"):
            ModelStore().resolve(str(path))


@pytest.mark.parametrize("model", ["", "absent.gguf", "/no/such/folder", "not an id"])
def test_a_name_that_is_neither_a_path_nor_a_hub_id_is_refused(model):
    with raises_code("model_not_found"):
        ModelStore().resolve(model)
