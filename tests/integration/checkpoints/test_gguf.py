import gguf
import pytest

from berth.checkpoints.checkpoint import locate
from berth.checkpoints.gguf_files import choose_model
from berth.errors import InputError
from tests.support.shapes import write_dense_gguf, write_sparse_gguf


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A header, and the size of its file."""
    vocabulary = {"tokenizer.ggml.tokens": ["a", "b"]}
    path = write_dense_gguf(
        tmp_path_factory.mktemp("gguf") / "m.gguf", 0.01, layers=2, **vocabulary
    )
    with path.open("rb") as file:
        return file.read(gguf.GGUFReader(path).data_offset), path.stat().st_size


def test_it_agrees_with_the_formats_own_reader(smollm_gguf):
    shape = locate(str(smollm_gguf)).shape
    assert shape.stored_bytes == sum(t.n_bytes for t in gguf.GGUFReader(smollm_gguf).tensors)
    assert (len(shape.layers), shape.vocab_size, shape.context, shape.tied_embeddings) == (
        30,
        49152,
        8192,
        True,
    )


def test_layers_as_llamacpp_makes_them(tmp_path):
    def layers(family, **metadata):
        return locate(
            str(write_dense_gguf(tmp_path / "m.gguf", 1, family=family, **metadata))
        ).shape.layers

    sliding = layers("gemma3", **{"attention.sliding_window": 1024})
    assert [layer.attention.window for layer in sliding[:6]] == [1024] * 5 + [None]
    state = {"ssm.conv_kernel": 4, "ssm.inner_size": 4096, "ssm.state_size": 128}
    hybrid = layers("qwen35", nextn_predict_layers=1, **state)
    assert len(hybrid) == 39 and sum(bool(layer.attention) for layer in hybrid) == 9
    listed = layers("granitehybrid", **state, **{"attention.head_count_kv": [0, 4] * 20})
    assert listed[0].recurrence.state_values == 4096 * 128 and listed[1].attention.kv_heads == 4


@pytest.mark.parametrize("key", [{"attention.head_count": 0}, {"attention.head_count_kv": [8, 8]}])
def test_a_header_that_describes_no_model(tmp_path, key):
    with pytest.raises(InputError, match=rf"m\.gguf is damaged .*{next(iter(key))}"):
        locate(str(write_dense_gguf(tmp_path / "m.gguf", 1, **key)))


def test_shards_and_a_projector(tmp_path):
    first = write_dense_gguf(tmp_path / "m-00001-of-00002.gguf", 1, **{"split.count": 2})
    with pytest.raises(InputError, match="m-00002-of-00002"):
        locate(str(first))
    second = write_sparse_gguf(tmp_path / "m-00002-of-00002.gguf", {}, {"blk.0.x": (1000, 32)})
    write_sparse_gguf(tmp_path / "mmproj-F16.gguf", {}, {"v.x": (100, 32)}, family="clip")
    for model in (tmp_path, second):
        source = locate(str(model))
        assert source.path == first
        assert source.shape.layers[0].stored_bytes - source.shape.layers[1].stored_bytes == 34000
    assert locate(str(tmp_path)).shape.projector_bytes == 3400
    with pytest.raises(InputError, match="is a projector"):
        locate(str(tmp_path / "mmproj-F16.gguf"))


def test_every_truncation_is_refused_by_name(small, tmp_path):
    header, path = small[0], tmp_path / "cut.gguf"
    for length in [*range(len(header) - 32), len(header) + 1000]:
        path.write_bytes(header.ljust(length, b"\0")[:length])
        with pytest.raises(InputError, match=r"cut\.gguf is damaged or incomplete"):
            locate(str(path))


def test_a_header_alone_can_be_planned_and_not_served(small, tmp_path):
    (tmp_path / "m.gguf").write_bytes(small[0])
    with pytest.raises(InputError, match="no weights"):
        locate(str(tmp_path / "m.gguf")).download()


FILES = ["M-Q4_K_M.gguf", "M-Q4_K.gguf", "M-UD-Q4_K_XL.gguf", "M-BF16.gguf", "mmproj-F16.gguf"]
FILES += ["Q8_0/M-Q8_0-00002-of-00002.gguf", "Q8_0/M-Q8_0-00001-of-00002.gguf"]


@pytest.mark.parametrize(
    ("wanted", "file"),
    [(None, 0), ("q4_k", 1), ("Q4_K_XL", 2), ("M-BF16.gguf", 3), ("Q8_0", 6)],
)
def test_choosing_a_file(wanted, file):
    assert choose_model(FILES, wanted, "org/repo") == FILES[file]


def test_a_quantisation_that_is_not_there():
    with pytest.raises(InputError, match=r"no GGUF for 'F16'\. Name one of: M-BF16"):
        choose_model(FILES, "F16", "org/repo")
