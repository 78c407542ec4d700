import gguf
import pytest

from berth.checkpoints.store import ModelStore, open_checkpoint
from berth.checkpoints.templates import ChatTemplates
from tests.support.errors import raises_code
from tests.support.shapes import write_dense_gguf, write_sparse_gguf


@pytest.fixture
def open_gguf(tmp_path):
    """Writes a GGUF model with these extra header keys, and opens it."""
    return lambda **keys: open_checkpoint(write_dense_gguf(tmp_path / "m.gguf", 1, **keys))


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    """The bytes of a small model's file, up to where its tensors start."""
    path = tmp_path_factory.mktemp("gguf") / "m.gguf"
    write_dense_gguf(path, 0.01, layers=2, **{"tokenizer.ggml.tokens": ["a", "b"]})
    with path.open("rb") as file:
        return file.read(gguf.GGUFReader(path).data_offset)


@pytest.mark.parametrize("length", [2_000, 2**20 + 1])
def test_a_long_chat_template_is_read_whole(open_gguf, length):
    template = "é" * length + "{% for tool in tools %}{{ tool }}{% endfor %}"
    checkpoint = open_gguf(**{"tokenizer.chat_template": template})
    assert checkpoint.chat_templates == ChatTemplates(template, template, "m.gguf")


def test_a_separate_tool_template_is_used_for_tools(open_gguf):
    keys = {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"}
    assert open_gguf(**keys).chat_templates == ChatTemplates("a", "b", "m.gguf")


def test_a_long_vocabulary_is_counted_without_being_kept(open_gguf):
    checkpoint = open_gguf(**{"tokenizer.ggml.tokens": list(map(str, range(5000)))})
    assert checkpoint.shape.vocab_size == 5000
    assert checkpoint.config["tokenizer.ggml.tokens"] == range(5000)


def test_the_tensors_of_an_unknown_architecture_are_refused(open_gguf):
    checkpoint = open_gguf(family="mamba9")
    with raises_code("unsupported_format", match=r"m\.gguf.*'mamba9'.*llama\.cpp"):
        checkpoint.tensor("model.norm.weight")


def test_gemma_3_has_five_sliding_layers_in_six(open_gguf):
    layers = open_gguf(family="gemma3", **{"attention.sliding_window": 1024}).shape.layers
    assert [layer.attention.window for layer in layers[:6]] == [1024] * 5 + [None]


def test_hybrid_layers_are_either_attention_or_recurrent(open_gguf):
    state = {"ssm.conv_kernel": 4, "ssm.inner_size": 4096, "ssm.state_size": 128}
    layers = open_gguf(family="qwen35", nextn_predict_layers=1, **state).shape.layers
    assert len(layers) == 39 and sum(bool(layer.attention) for layer in layers) == 9
    state["attention.head_count_kv"] = [0, 4] * 20
    layers = open_gguf(family="granitehybrid", **state).shape.layers
    assert layers[0].recurrence.state_values == 4096 * 128 and layers[1].attention.kv_heads == 4
    state["feed_forward_length"] = [0, 0, 512, 0] * 10
    layers = open_gguf(family="nemotron_h", **state).shape.layers
    assert [bool(layer.recurrence) for layer in layers[:4]] == [True, False, False, False]


@pytest.mark.parametrize(
    ("key", "value"), [("attention.head_count", 0), ("attention.head_count_kv", [8, 8])]
)
def test_an_impossible_head_count_is_refused_by_key(open_gguf, key, value):
    with raises_code("file_damaged", match=rf"m\.gguf.*{key}"):
        open_gguf(**{key: value})


def test_all_shards_and_the_projector_count_toward_the_size(tmp_path):
    first = write_dense_gguf(tmp_path / "m-00001-of-00002.gguf", 1, **{"split.count": 2})
    with raises_code("file_unreadable", match="m-00002-of-00002.gguf is missing.*Download"):
        open_checkpoint(first)
    second = write_sparse_gguf(tmp_path / "m-00002-of-00002.gguf", {}, {"blk.0.x": (1000, 32)})
    projector = write_sparse_gguf(
        tmp_path / "mmproj-F16.gguf", {}, {"v.x": (100, 32)}, family="clip"
    )
    for path in (tmp_path, second):
        checkpoint = open_checkpoint(path)
        layers = checkpoint.shape.layers
        assert (checkpoint.path, layers[0].stored_bytes - layers[1].stored_bytes) == (first, 34000)
    for checkpoint in (open_checkpoint(tmp_path), open_checkpoint(first, str(projector))):
        assert (checkpoint.projector, checkpoint.shape.projector_bytes) == (projector, 3400)
        assert checkpoint.weight_files() == [first, second, projector]
    with raises_code("not_a_model"):
        open_checkpoint(projector)


@pytest.mark.parametrize("count", [4097, 4160, 4223])
def test_a_skipped_array_of_strings_ends_where_it_should(open_gguf, count):
    """Strings of every length are skipped, even those whose bytes look like a length."""
    texts = ["\1\0\0\0\0\0\0\0\n" * (i % 7) + "a" for i in range(count)]
    texts[1000:1300] = ["x" * length for length in range(1, 301)]
    config = open_gguf(**{"general.long": texts, "general.next": ["b", "c"]}).config
    assert (config["general.long"], config["general.next"]) == (range(count), ["b", "c"])


def test_a_renamed_shard_is_refused(open_gguf):
    with raises_code("weights_missing"):
        open_gguf(**{"split.count": 2})


def test_every_truncation_is_refused_by_name(header, tmp_path):
    path = tmp_path / "cut.gguf"
    for length in [*range(len(header) - 32), len(header) + 1000]:
        path.write_bytes(header.ljust(length, b"\0")[:length])
        with raises_code("file_damaged", match=r"cut\.gguf"):
            open_checkpoint(path)


def test_a_header_alone_can_be_planned_but_not_pulled(header, tmp_path):
    (tmp_path / "m.gguf").write_bytes(header)
    checkpoint = open_checkpoint(tmp_path / "m.gguf")
    assert len(checkpoint.shape.layers) == 2
    with raises_code("weights_missing"):
        ModelStore().pull(checkpoint)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"tjgg\3\0\0\0", "the older GGML format"), (b"<!DOCTYPE html>", "a web page")],
)
def test_a_foreign_file_is_refused_as_what_it_is(tmp_path, content, cause):
    (tmp_path / "m.gguf").write_bytes(content)
    with raises_code("file_damaged", match=rf"m\.gguf.*looks like {cause}.*replace it"):
        open_checkpoint(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("keys", "tensor"),
    [({"split.no": 0}, "blk.0.x"), ({}, "output.weight"), ({"split.tensors.count": 99}, "blk.0.x")],
)
def test_shards_that_do_not_belong_together_are_refused(tmp_path, keys, tensor):
    first = write_dense_gguf(tmp_path / "m-00001-of-00002.gguf", 1, **{"split.count": 2} | keys)
    write_sparse_gguf(tmp_path / "m-00002-of-00002.gguf", keys, {tensor: (1, 32)})
    with raises_code("weights_missing", match="m-00001-of-00002.*not the parts of one model"):
        open_checkpoint(first)
