import json

import pytest

from berth.checkpoints.encoders import BertDimensions, WhisperDimensions
from berth.checkpoints.store import open_checkpoint
from tests.support.errors import raises_code
from tests.support.shapes import write_config

BERT = {"model_type": "bert", "vocab_size": 100, "hidden_size": 32, "intermediate_size": 64}
BERT |= {"num_hidden_layers": 2, "num_attention_heads": 4}
WHISPER = {"model_type": "whisper", "vocab_size": 51865, "num_mel_bins": 80, "d_model": 32}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 64}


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
    modules = [{"type": f"library.{name}"} for name in ("Transformer", "Pooling", "Normalize")]
    write_config(tmp_path / "1_Pooling", pooling)
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 128}')
    checkpoint = open_checkpoint(write_config(tmp_path, BERT))
    sentence = checkpoint.parse_config(BertDimensions).sentence
    assert (sentence.pooling_mode, sentence.normalize, checkpoint.shape.context) == (
        mode,
        True,
        128,
    )


def test_a_damaged_list_of_modules_is_refused(tmp_path):
    (write_config(tmp_path, BERT) / "modules.json").write_text("[1]")
    with raises_code("file_damaged", match=r"modules\.json"):
        open_checkpoint(tmp_path)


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
