import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from huggingface_hub import snapshot_download

from tests.released.harness import find_free_port, run_server

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_gguf(path, architecture, counts, tensor_names):
    writer = gguf.GGUFWriter(path, architecture)
    for key, count in counts.items():
        writer.add_uint32(f"{architecture}.{key}", count)
    for name in tensor_names:
        writer.add_tensor(name, np.zeros((256, 256), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A copy of the stored files, with the two GGUF files that they name."""
    folder = shutil.copytree(
        Path(__file__).parent / "files", tmp_path_factory.mktemp("released") / "files"
    )
    counts = {
        "block_count": 2,
        "context_length": 65536,
        "embedding_length": 256,
        "feed_forward_length": 256,
        "attention.head_count": 4,
        "attention.head_count_kv": 4,
    }
    tensor_names = ["token_embd.weight", "blk.0.ffn_up.weight", "blk.1.ffn_up.weight"]
    write_gguf(folder / "model.gguf", "llama", counts, tensor_names)
    write_gguf(folder / "projector.gguf", "clip", {}, ["mm.0.weight"])
    return folder


@pytest.fixture(scope="session")
def smollm():
    """The folder of a small real model."""
    return snapshot_download(
        SMOLLM, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
    )


@pytest.fixture(scope="session")
def weight_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weight_cache")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def live_server(smollm, weight_cache, files, tmp_path_factory, request):
    """`berth serve` with a real model, configured only by variables, including the module's own."""
    port, grpc_port = find_free_port(), find_free_port()
    env = {
        "BERTH_HOST": "127.0.0.1",
        "BERTH_PORT": str(port),
        "BERTH_GRPC_PORT": str(grpc_port),
        "BERTH_API_KEY": "first-key\nsecond-key",
        "BERTH_ADMIN_KEY": "admin-key",
        "BERTH_ALLOW_ORIGIN": "https://app.example",
        "BERTH_MAX_LOADED": "3",
        "BERTH_ENV_FILE": str(files / "engine.env"),
        "BERTH_DRAIN_SECONDS": "1",
        "BERTH_DEVICE": "cpu",
        "BERTH_REPLICAS": "1",
        "BERTH_THREADS": "1",
        "BERTH_CONTEXT": "512",
        "BERTH_KV_TOKENS": "2k",
        "BERTH_WEIGHT_CACHE": os.fspath(weight_cache),
        **getattr(request.module, "SERVER_VARIABLES", {}),
    }
    log_path = tmp_path_factory.mktemp("server") / "log"
    with run_server(smollm, "--name", "smol", "--name", "alias", env=env, log_path=log_path) as url:
        yield SimpleNamespace(url=url, port=port, grpc_port=grpc_port, key="first-key")
