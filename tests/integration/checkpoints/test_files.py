import json

import pytest

from berth.checkpoints.config import read_config
from berth.checkpoints.generation import read_generation_defaults
from berth.checkpoints.safetensors_files import list_tensors
from berth.errors import InputError
from berth.inference.text.tokenizer import Tokenizer
from tests.support.checkpoints import SHAPE, edit_json


def read_all(folder):
    tokens = Tokenizer(folder).encode("é", add_special_tokens=True)
    return read_config(folder), read_generation_defaults(folder), list_tensors(folder), tokens


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(folder, encoding):
    clean = read_all(folder)
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_all(folder) == clean


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"model_type": "llama", "sliding_window": 8}, [None] * 3),
        ({"model_type": "mistral", "sliding_window": 0}, [None] * 3),
        (
            {"model_type": "mistral", "use_sliding_window": False, "max_window_layers": 2},
            [4096] * 3,
        ),
        ({"model_type": "mistral"}, [4096] * 3),
        ({"model_type": "mistral", "sliding_window": None}, [None] * 3),
        ({"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 0}, [None] * 3),
        (
            {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 2},
            [None, None, 4096],
        ),
    ],
)
def test_sliding_windows(tmp_path, settings, windows):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | settings))
    assert [read_config(tmp_path).window(layer) for layer in range(3)] == windows


def test_yarn_added_by_hand_lengthens_the_context(folder):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edit_json(folder / "config.json", rope_scaling=yarn, rope_parameters={"rope_theta": 1e6})
    config = read_config(folder)
    assert (config.context, config.rope_parameters.rope_theta) == (2048, 1e6)


def test_weights_that_are_not_there(folder):
    (path,) = folder.glob("*01-of*")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        list_tensors(folder)
    path.unlink()
    with pytest.raises(InputError, match=f"{path.name} is missing"):
        list_tensors(folder)


def test_an_index_cannot_point_outside_its_folder(folder):
    edit_json(folder / "model.safetensors.index.json", weight_map={"w": "../other.safetensors"})
    with pytest.raises(InputError, match="not the name of a file beside it"):
        list_tensors(folder)


def test_a_link_that_leads_nowhere_is_not_an_absent_file(folder):
    path = folder / "generation_config.json"
    path.unlink()
    path.symlink_to("gone")
    with pytest.raises(InputError, match=r"Cannot read .*generation_config"):
        read_generation_defaults(folder)
