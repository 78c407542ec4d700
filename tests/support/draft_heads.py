"""Random checkpoints with a head for multi-token prediction, and a reference for that head.

transformers does not load these heads. The reference is a model of its own layers, which is the
tail of a random model that has one more layer than the checkpoint.
"""

import json
import re
from copy import deepcopy
from dataclasses import dataclass, field

import torch

from berth.inference.executor_interface import (
    ForwardBatch,
    KVCacheMetadata,
    KVCacheSpec,
    SamplingMetadata,
)
from tests.support import checkpoints, engines
from tests.support.variants import RANDOM
from tests.support.variants.qwen3_5 import FULL, LINEAR

PARTS = ("enorm", "hnorm", "eh_proj", "norm")


@dataclass(frozen=True)
class HeadLayout:
    """How one family publishes its head.

    Attributes:
        settings: Changes to the variant's config, which make its last layers the head's.
        layers: The prefix of each of those layers, and its prefix in the head.
        modules: The name of each of `PARTS`.
    """

    settings: dict = field(default_factory=dict)
    layers: dict = field(default_factory=dict)
    modules: tuple = tuple(
        f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")
    )


_QWEN = HeadLayout(
    {"layer_types": [LINEAR, FULL, FULL]},
    {"model.layers.2.": "mtp.layers.0."},
    ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),
)
LAYOUTS = {
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_next": _QWEN,
    "deepseek_v3": HeadLayout(),
    "glm4_moe_lite": HeadLayout(),
    "nemotron_h": HeadLayout(
        {"hybrid_override_pattern": "M*E*E"},
        {"backbone.layers.3.": "mtp.layers.0.", "backbone.layers.4.": "mtp.layers.1."},
        (*(f"mtp.layers.0.{name}" for name in PARTS[:3]), "mtp.layers.1.final_layernorm"),
    ),
}
_PER_LAYER_KEYS = ("layer_types", "mlp_layer_types", "layers_block_type")


class ReferenceHead:
    """Writes a variant's checkpoint with a head into `folder`, and computes what it drafts."""

    def __init__(self, folder, name):
        self.folder, layout, variant = folder, LAYOUTS[name], RANDOM[name]
        settings = variant.settings | layout.settings
        checkpoints.write_random(
            folder, variant.model_type, settings, variant.draws, dtype="float32", shard="1GB"
        )
        self._tail = tail = checkpoints.load_reference(folder).requires_grad_(False).model
        num_layers, size = len(tail.layers) - (len(layout.layers) or 1), tail.config.hidden_size
        norm = tail.norm_f if name == "nemotron_h" else tail.norm
        self._enorm, self._hnorm = deepcopy(norm), deepcopy(norm)
        self._eh_proj = torch.nn.Linear(2 * size, size, bias=False)
        with checkpoints.edit_tensors(folder) as tensors:
            for old, new in layout.layers.items():
                for key in [key for key in tensors if key.startswith(old)]:
                    tensors[key.replace(old, new)] = tensors.pop(key)
            modules = (self._enorm, self._hnorm, self._eh_proj, norm)
            for module, key in zip(modules, layout.modules, strict=True):
                weight = module.weight.data
                tensors[f"{key}.weight"] = weight.add_(0.2 * torch.randn_like(weight))
        config = json.loads((folder / "config.json").read_text())
        changes = {key: config[key][:num_layers] for key in _PER_LAYER_KEYS if config.get(key)}
        checkpoints.edit_json(folder / "config.json", **changes, num_hidden_layers=num_layers)
        for key in changes:
            setattr(tail.config, key, getattr(tail.config, key)[num_layers:])
        tail.layers = tail.layers[num_layers:]
        self._target = checkpoints.load_reference(folder)

    @torch.no_grad()
    def draft(self, token_ids, length):
        """Return the greedy draft after `token_ids`, as pairs of a token and its probability."""
        token_ids, drafted = list(token_ids), []
        outputs = self._target.model(torch.tensor([token_ids[:-1]]), use_cache=False)
        hidden = torch.nn.functional.pad(outputs.last_hidden_state, (0, 0, 1, 0))
        for _ in range(length):
            embedded = self._target.get_input_embeddings()(torch.tensor([token_ids]))
            inputs = self._eh_proj(torch.cat([self._enorm(embedded), self._hnorm(hidden)], -1))
            last = self._tail(inputs_embeds=inputs, use_cache=False).last_hidden_state[:, -1:]
            probability, token = self._target.lm_head(last).flatten().softmax(0).max(0)
            drafted.append((int(token), float(probability)))
            token_ids.append(int(token))
            hidden = torch.cat([hidden, last], 1)
        return drafted


def make_predictable(folder, name):
    """Make the next token depend mostly on the last one, alike in a model and in its head."""
    enorm, _, eh_proj, norm = (f"{module}.weight" for module in LAYOUTS[name].modules)
    with checkpoints.edit_tensors(folder) as tensors:
        for key in filter(re.compile(r"\.(o|out|down)_proj").search, tensors):
            tensors[key] *= 0.005
        tensors[enorm].fill_(1)
        tensors[eh_proj] = 0.15 * torch.eye(*tensors[eh_proj].shape)
        tensors[norm] = tensors["model.norm.weight"].clone()
        tensors["lm_head.weight"] *= 2


def compute_head_logprobs(path, token_ids, precision="float32"):
    """Return the head's best tokens and their log-probabilities, after each token but the first."""
    config = engines.make_config(path, precision=precision, draft_head=True)
    executor, count = engines.factory.load_executor(config), len(token_ids) - 1
    engines.compute_all_logits(executor, token_ids)
    positions, head = list(range(1, len(token_ids))), executor.draft_head
    metadata = KVCacheMetadata(positions, [0] * count, list(range(len(token_ids))))
    rows = list(range(count))
    batch = ForwardBatch({KVCacheSpec(): metadata}, token_ids[1:], positions, [0] * count, rows)
    sampling_rows = [(row, SamplingMetadata()) for row in rows]
    outputs, _ = head.execute_head(batch, [*map(head.get_hidden_state, rows)], sampling_rows)
    return [each.token_ids[0] for each in outputs], [each.logprobs[0] for each in outputs]
