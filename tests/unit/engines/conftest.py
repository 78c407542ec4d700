import pytest

from berth.checkpoints.store import open_checkpoint
from tests.support.shapes import LLAMA_8B, write_config, write_dense_gguf

WHISPER = {"model_type": "whisper", "vocab_size": 51866, "num_mel_bins": 128, "d_model": 1280}
for half in ("encoder", "decoder"):
    WHISPER |= {f"{half}_layers": 32, f"{half}_attention_heads": 20, f"{half}_ffn_dim": 5120}
BERT = {"model_type": "bert", "architectures": ["BertModel"], "vocab_size": 30522}
BERT |= {"hidden_size": 384, "intermediate_size": 1536, "max_position_embeddings": 512}
BERT |= {"num_hidden_layers": 6, "num_attention_heads": 12}


@pytest.fixture(scope="session")
def open_config(tmp_path_factory):
    """Opens a checkpoint that has a config.json and no weights."""
    return lambda config: open_checkpoint(write_config(tmp_path_factory.mktemp("model"), config))


@pytest.fixture(scope="session")
def llama(open_config):
    return open_config(LLAMA_8B)


@pytest.fixture(scope="session")
def whisper(open_config):
    return open_config(WHISPER)


@pytest.fixture(scope="session")
def bert(open_config):
    return open_config(BERT)


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    """A GGUF of 40 layers, whose KV cache takes 160 KiB for each token."""
    return open_checkpoint(write_dense_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", 8))
