import json
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from berth.inference.executors import loader
from berth.inference.executors.torch.executor import TorchExecutor
from berth.models.layers import LinearSpec
from tests.support.engines import DEVICE, make_config

_CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 8}
_CONFIG |= {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_CONFIG |= {"num_attention_heads": 1, "max_position_embeddings": 512}


@pytest.fixture
def load_operations(tmp_path_factory, monkeypatch):
    """Return a function that makes an executor whose model is `forward(ops, *inputs)`.

    Token i has row i of each input. `tensors` are the checkpoint's other tensors.
    """

    def load(forward, inputs, tensors=None, **settings):
        folder, table = tmp_path_factory.mktemp("operations"), np.concatenate(inputs, 1)
        (folder / "config.json").write_text(json.dumps(_CONFIG))
        stored = {"inputs.weight": table} | (tensors or {})
        stored = {name: np.ascontiguousarray(x, np.float32) for name, x in stored.items()}
        save_file(stored, folder / "model.safetensors")

        def run(ops):
            rows = ops.embed(LinearSpec({"inputs": len(table)}, table.shape[1]))
            return forward(ops, *ops.split(rows, [x.shape[1] for x in inputs]))

        model = SimpleNamespace(forward=run, task=None, renames=())
        monkeypatch.setattr(loader, "build_model_definition", lambda _: model)
        return TorchExecutor(make_config(folder, executor="torch", device=DEVICE, **settings))

    return load
