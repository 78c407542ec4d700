import json
import pickle
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from berth.checkpoints.store import ModelStore, open_checkpoint
from berth.checkpoints.templates import ChatTemplates
from berth.models.registry import build_model_definition
from tests.support.errors import raises_code
from tests.support.shapes import LLAMA_8B, write_config

INDEX_FILE = "model.safetensors.index.json"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"
CONFIG = LLAMA_8B | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 4, "eos_token_id": 2}
MLP = np.arange(3 * 64 * 32, dtype=np.float32).reshape(3 * 64, 32)
SHARDS = {
    "first.safetensors": {"model.layers.0.mlp.weight": MLP},
    "second.safetensors": {"model.layers.0.attn.weight": np.ones((128, 32), ml_dtypes.bfloat16)},
}


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False))


@pytest.fixture
def model_dir(tmp_path):
    """A one-layer checkpoint in two shards, with as many parameters as its config implies."""
    folder = write_config(tmp_path / "a model", CONFIG)
    for file, tensors in SHARDS.items():
        save_file(tensors, folder / file)
    weight_map = {name: file for file, tensors in SHARDS.items() for name in tensors}
    write_json(folder / INDEX_FILE, {"weight_map": weight_map})
    write_json(folder / "generation_config.json", {"temperature": 0.5, "top_k": None})
    write_json(folder / "tokenizer_config.json", {"chat_template": "é", "bos_token": "<s>"})
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "é": 1}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_tensors_are_read_from_any_shard_in_their_stored_type(model_dir):
    checkpoint = open_checkpoint(model_dir)
    np.testing.assert_array_equal(
        checkpoint.tensor("model.layers.0.mlp.weight", MLP.shape).values(), MLP
    )
    assert checkpoint.tensor("model.layers.0.attn.weight").values().dtype == ml_dtypes.bfloat16
    assert [path.name for path in checkpoint.weight_files()] == ["config.json", *SHARDS]


@pytest.mark.parametrize(
    ("stored", "canonical"),
    [
        ("language_model.model.norm.weight", "model.norm.weight"),
        ("model.language_model.norm.weight", "model.norm.weight"),
        ("norm.weight", "model.norm.weight"),
        ("bert.embeddings.LayerNorm.gamma", "embeddings.LayerNorm.weight"),
        ("roberta.embeddings.LayerNorm.beta", "embeddings.LayerNorm.bias"),
    ],
)
def test_a_tensor_is_found_by_its_canonical_name(model_dir, stored, canonical):
    save_file({stored: np.float32([1, 2])}, model_dir / "model.safetensors")
    checkpoint = open_checkpoint(model_dir)
    assert checkpoint.has_tensor(canonical) and not checkpoint.has_tensor("lm_head.weight")
    assert checkpoint.tensor(canonical, (2,)).values().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "shape"), [("absent", None), ("integers", None), ("floats", (3,))]
)
def test_a_missing_quantized_or_misshapen_tensor_is_refused(model_dir, name, shape):
    tensors = {"integers": np.int8([1, 2]), "floats": np.float32([1, 2])}
    save_file(tensors, model_dir / "model.safetensors")
    with raises_code("tensor_mismatch", match=name):
        open_checkpoint(model_dir).tensor(name, shape)


def test_the_tokenizer_neither_truncates_nor_pads(model_dir):
    assert open_checkpoint(model_dir).tokenizer().encode("é x é").ids == [1, 0, 1]


def test_a_damaged_tokenizer_is_refused(model_dir):
    (model_dir / "tokenizer.json").write_text("{}")
    with raises_code("file_damaged", match=r"tokenizer\.json"):
        open_checkpoint(model_dir).tokenizer()


def test_generation_defaults_fall_back_on_the_configs_eos_token(model_dir):
    defaults = open_checkpoint(model_dir).generation_defaults
    assert (defaults.temperature, defaults.top_k, defaults.eos_token_id) == (0.5, 0, [2])
    write_json(model_dir / "generation_config.json", {"eos_token_id": [5, 6]})
    assert open_checkpoint(model_dir).generation_defaults.eos_token_id == [5, 6]


def test_the_tokenizer_config_overrides_the_older_special_tokens_file(model_dir):
    older = {"bos_token": "old", "eos_token": {"content": "</s>"}, "pad_token": None}
    write_json(model_dir / "special_tokens_map.json", older)
    assert open_checkpoint(model_dir).special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}


def test_template_files_override_the_tokenizer_config(model_dir):
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    write_json(model_dir / "tokenizer_config.json", {"chat_template": named})
    expected = ChatTemplates("a", "b", "tokenizer_config.json")
    assert open_checkpoint(model_dir).chat_templates == expected
    (model_dir / "chat_template.jinja").write_text("c")
    expected = ChatTemplates("c", "c", "chat_template.jinja")
    assert open_checkpoint(model_dir).chat_templates == expected
    (model_dir / "additional_chat_templates").mkdir()
    (model_dir / "additional_chat_templates/tool_use.jinja").write_text("d")
    assert open_checkpoint(model_dir).chat_templates.tool_use == "d"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(model_dir, encoding):
    def read_all():
        checkpoint = open_checkpoint(model_dir)
        metadata = (checkpoint.config, checkpoint.shape, checkpoint.chat_templates)
        return metadata, checkpoint.generation_defaults, checkpoint.tokenizer().encode("é").ids

    expected = read_all()
    for path in model_dir.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_all() == expected


def test_a_pickled_checkpoint_can_be_planned_without_its_files(model_dir):
    checkpoint = open_checkpoint(model_dir)
    data = pickle.dumps(checkpoint)
    shutil.rmtree(model_dir)
    copy = pickle.loads(data)
    assert (copy.config, copy.shape, copy.chat_templates.default) == (CONFIG, checkpoint.shape, "é")


def test_headers_correct_the_size_that_the_config_implies(model_dir):
    assert open_checkpoint(model_dir).shape.layer_scale == pytest.approx(1, abs=0.02)
    write_config(model_dir, CONFIG | {"intermediate_size": 400})
    checkpoint = open_checkpoint(model_dir)
    assert checkpoint.shape.layer_scale < 0.5 and "headers" in checkpoint.shape_source


@pytest.mark.parametrize("engine_downloads", [False, True])
def test_a_clone_without_lfs_can_be_planned_but_not_pulled(model_dir, engine_downloads):
    (model_dir / "first.safetensors").write_text(LFS_POINTER)
    checkpoint = open_checkpoint(model_dir)
    assert checkpoint.shape_source == "config.json alone"
    with raises_code("weights_missing", match="git lfs pull"):
        ModelStore().pull(checkpoint, engine_downloads=engine_downloads)


@pytest.mark.parametrize("engine_downloads", [False, True])
def test_pull_names_a_missing_shard(model_dir, engine_downloads):
    (model_dir / "second.safetensors").unlink()
    with raises_code("weights_missing", match=r"second\.safetensors"):
        ModelStore().pull(open_checkpoint(model_dir), engine_downloads=engine_downloads)


@pytest.mark.parametrize("engine_downloads", [False, True])
def test_pull_refuses_weights_that_are_only_pickles(tmp_path, engine_downloads):
    (write_config(tmp_path, CONFIG) / "pytorch_model.bin").touch()
    with raises_code("weights_missing", match="pickles"):
        ModelStore().pull(open_checkpoint(tmp_path), engine_downloads=engine_downloads)


def test_tokenizer_json_is_required_unless_the_engine_finds_its_own_files(model_dir):
    (model_dir / "tokenizer.json").unlink()
    ModelStore().pull(open_checkpoint(model_dir), engine_downloads=True)
    with raises_code("file_missing", match=r"tokenizer\.json"):
        ModelStore().pull(open_checkpoint(model_dir))


def test_an_index_cannot_point_outside_its_folder(model_dir):
    write_json(model_dir / INDEX_FILE, {"weight_map": {"w": "../other.safetensors"}})
    with raises_code("file_damaged", match=INDEX_FILE):
        open_checkpoint(model_dir)


def test_a_broken_link_to_an_optional_file_is_an_error(model_dir):
    path = model_dir / "generation_config.json"
    path.unlink()
    path.symlink_to("gone")
    with raises_code("file_unreadable", match="generation_config"):
        _ = open_checkpoint(model_dir).generation_defaults


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used_if_the_tokenizer_has_none(model_dir, file):
    write_json(model_dir / file, {"chat_template": "a"})
    assert open_checkpoint(model_dir).chat_templates.default == "é"
    write_json(model_dir / "tokenizer_config.json", {"chat_template": None})
    assert open_checkpoint(model_dir).chat_templates == ChatTemplates("a", "a", file)


@pytest.mark.parametrize(("head", "is_tied"), [("lm_head", False), ("model.norm", True)])
def test_an_outer_config_ties_an_lm_head_that_was_not_saved(tmp_path, head, is_tied):
    text_config = CONFIG | {"model_type": "mistral", "tie_word_embeddings": False}
    config = {"model_type": "mistral3", "tie_word_embeddings": True, "text_config": text_config}
    tensors = {f"language_model.{head}.weight": MLP}
    save_file(tensors, write_config(tmp_path, config) / "model.safetensors")
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.shape.tied_embeddings == is_tied
    assert build_model_definition(checkpoint).config.tie_word_embeddings == is_tied
