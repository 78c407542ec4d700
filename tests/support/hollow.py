"""Checkpoints of a real model's size, whose weights are a hole in a sparse file."""

import json
import math

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

from tests.support.shapes import write_config


def list_saved_shapes(config, *, is_stacked):
    """Return the shape of each tensor that transformers would save for a config, by name."""
    auto_class = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto_class.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
    tensors = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    saved = tensors if is_stacked else revert_weight_conversion(model, tensors)
    return {name: tuple(tensor.shape) for name, tensor in saved.items()}


def write_hollow(folder, config, shapes):
    """Write a checkpoint whose tensors are all bfloat16 zeros."""
    table, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        table[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(table).encode()
    with (write_config(folder, config) / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    return folder
