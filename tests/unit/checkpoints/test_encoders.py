import json

import pytest

from berth.checkpoints.encoders import BertDimensions, WhisperDimensions, read_embedding_prompts
from berth.checkpoints.store import ModelStore, open_checkpoint
from berth.models.registry import unsupported_reason
from tests.support.errors import raises_code
from tests.support.shapes import write_config

BERT = {"model_type": "bert", "vocab_size": 100, "hidden_size": 32, "intermediate_size": 64}
BERT |= {"num_hidden_layers": 2, "num_attention_heads": 4}
WHISPER = {"model_type": "whisper", "vocab_size": 51865, "num_mel_bins": 80, "d_model": 32}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 64}
MODULES = json.dumps([{"type": f"a.{name}"} for name in ("Transformer", "Pooling", "Normalize")])


def test_a_plain_bert_gets_mean_pooling_and_a_warning(tmp_path):
    checkpoint = open_checkpoint(write_config(tmp_path, BERT))
    sentence = checkpoint.parse_config(BertDimensions).sentence
    assert (sentence.pooling_mode, sentence.normalize) == ("mean", False)
    assert checkpoint.shape.task == "embedding" and len(checkpoint.warnings) == 1


@pytest.mark.parametrize(
    ("pooling", "mode"),
    [
        ({"pooling_mode_cls_token": True, "include_prompt": True}, "cls"),
        ({"pooling_mode": "max"}, "max"),
        ({"pooling_mode": ["cls", "mean"]}, "cls+mean"),
    ],
)
def test_sentence_transformers_files_are_part_of_the_config(tmp_path, pooling, mode):
    write_config(tmp_path / "1_Pooling", pooling)
    (tmp_path / "modules.json").write_text(MODULES)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 128}')
    checkpoint = open_checkpoint(write_config(tmp_path, BERT))
    sentence = checkpoint.parse_config(BertDimensions).sentence
    assert (sentence.pooling_mode, sentence.normalize, checkpoint.shape.context) == (
        mode,
        True,
        128,
    )


@pytest.mark.parametrize(
    ("files", "culprit"),
    [
        ({"modules.json": "[1]"}, "modules.json"),
        ({"modules.json": "[{"}, "modules.json"),
        ({"modules.json": MODULES, "1_Pooling/config.json": "{"}, "1_Pooling"),
        ({"modules.json": MODULES}, "1_Pooling"),
    ],
)
def test_a_damaged_pipeline_rules_out_only_the_built_in_engine(tmp_path, files, culprit):
    (write_config(tmp_path, BERT) / "1_Pooling").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    checkpoint = open_checkpoint(tmp_path)
    ModelStore().pull(checkpoint, engine_downloads=True)
    assert culprit in unsupported_reason(checkpoint)


@pytest.mark.parametrize("engine_downloads", [False, True])
@pytest.mark.parametrize("config", [BERT, WHISPER], ids=["bert", "whisper"])
def test_pull_refuses_weights_that_are_only_pickles(tmp_path, config, engine_downloads):
    (write_config(tmp_path, config) / "pytorch_model.bin").touch()
    with raises_code("weights_missing", match="pickles"):
        ModelStore().pull(open_checkpoint(tmp_path), engine_downloads=engine_downloads)
    (tmp_path / "model.safetensors").touch()
    assert open_checkpoint(tmp_path).unservable_reason is None


def test_robertas_context_excludes_the_positions_up_to_its_padding_id(tmp_path):
    config = BERT | {"model_type": "roberta", "max_position_embeddings": 514}
    assert open_checkpoint(write_config(tmp_path, config)).shape.context == 512


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ([[0, 3], [0, 1]], [[1, 3], []]),
        (None, [[], [0, 1, 2, 3]]),
        ([[0, 1], [31, 0]], [[], [0, 1, 2, 3]]),
    ],
    ids=["listed", "absent", "from a deeper model"],
)
def test_whispers_alignment_heads_come_from_its_generation_config(tmp_path, listed, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps({"alignment_heads": listed}))
    dims = open_checkpoint(write_config(tmp_path, WHISPER)).parse_config(WhisperDimensions)
    assert [dims.layer_alignment_heads(layer) for layer in range(2)] == expected


@pytest.mark.parametrize("text", ["{", '{"prompts": {}, "default_prompt_name": "query"}'])
def test_a_bad_file_of_prompts_is_named_in_a_warning(tmp_path, text):
    (tmp_path / "config_sentence_transformers.json").write_text(text)
    assert read_embedding_prompts(tmp_path, warnings := []).default_prompt_name is None
    assert "config_sentence_transformers.json" in warnings[0]
