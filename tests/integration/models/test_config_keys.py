"""No key of config.json changes transformers' logits without changing Berth's in the same way.

Each key is given another value, and then left out. Berth must refuse the model and name the key, or
find that the tensors no longer fit, or agree with transformers.
"""

import contextlib
import dataclasses
import inspect
import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, masking_utils
from transformers.initialization import no_init_weights

from berth.checkpoints.store import open_checkpoint
from berth.errors import InputError
from berth.models.registry import build_model_definition, get_model_class, unsupported_reason
from tests.support import checkpoints
from tests.support.engines import compute_all_logits, load_executor
from tests.support.variants import RANDOM

TOKEN_IDS = list(range(3, 67))
# The first case of each family stands for it.
FAMILIES = list({case.model_type: name for name, case in reversed(RANDOM.items())}.values())
# For a key that is null or absent, a value of each type that it may have.
SAMPLES = {"bool": True, "int": 3, "float": 0.5}
ROPE_KEYS = {"partial_rotary_factor": 0.5, "llama_4_scaling_beta": 0.5}


def list_keys(model):
    """Return the type and the value of each key that transformers' or Berth's code may read."""
    config, modules = model.config, (sys.modules[type(model).__module__], masking_utils)
    source = "".join(map(inspect.getsource, modules))
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    ours = get_model_class(config.model_type).config_class.model_fields
    types = dict.fromkeys(re.findall(r'(?:get|has)attr\([a-z_.]*config, "([a-z]\w+)"', source), "")
    types |= {name: str(field.annotation) for name, field in ours.items()}
    types |= {field.name: str(field.type) for field in dataclasses.fields(config)}
    saved = {"is_causal": True} | config.to_dict()
    return {key: (kind, saved.get(key)) for key, kind in types.items() if key not in common}


def list_other_values(kind, value):
    match value:
        case bool():
            return [not value]
        case int():
            return [2 * value or 1]
        case float():
            return [0.3 if value < 0.01 else value / 2]
        case str():
            choices = re.findall(r"'(\w+)'", kind) if "Literal" in kind else ["gelu"]
            return [choice for choice in choices if choice != value]
        case list() if value:
            return [value[1:] + value[:1]]
        case dict():
            known = value | ROPE_KEYS if "rope_theta" in value else value
            return [
                value | {key: other}
                for key, inner in known.items()
                for other in (list_other_values("", inner) if key in value else [inner])
                if key != "rope_type"
            ]
    return [sample for name, sample in SAMPLES.items() if re.search(rf"\b{name}\b", kind)][:1] or [
        1
    ]


class Comparison:
    """Runs one checkpoint under many configs. Each side skips a config that it has parsed alike."""

    def __init__(self, folder):
        self.folder, self.model = folder, checkpoints.load_reference(folder)
        self._ours, self._theirs = {}, {}

    def run_berth(self):
        """Return the logits, or the reason for refusing the config."""
        checkpoint = open_checkpoint(self.folder)
        if reason := unsupported_reason(checkpoint):
            return reason
        if (parsed := repr(build_model_definition(checkpoint).config)) not in self._ours:
            self._ours[parsed] = compute_all_logits(load_executor(self.folder, blocks=8), TOKEN_IDS)
        return self._ours[parsed]

    def run_transformers(self):
        """Return the logits, the name of a tensor that does not fit, or None for a bad config."""
        with contextlib.suppress(Exception):
            config = AutoConfig.from_pretrained(self.folder)
            if (parsed := str(sorted(vars(config).items()))) not in self._theirs:
                self._theirs[parsed] = self._run_model(config)
            return self._theirs[parsed]

    def _run_model(self, config):
        options = {"dtype": torch.float32, "experts_implementation": "eager"}
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(config, **options).eval()
        tensors = self.model.state_dict()
        for name, needed in model.state_dict().items():
            if name not in tensors or tensors[name].shape != needed.shape:
                return name
        model.load_state_dict(tensors, strict=False)
        with torch.no_grad():
            return model(torch.tensor([TOKEN_IDS]), use_cache=False).logits[0].numpy()

    def find_fault(self, names):
        """Judge the config that is in the folder. A refusal must have one of `names`."""
        try:
            actual = self.run_berth()
        except InputError as error:
            if error.code == "tensor_mismatch":
                return None
            actual = str(error)
        is_refused = isinstance(actual, str)
        if is_refused and any(name in actual for name in names):
            return None
        expected = self.run_transformers()
        if isinstance(expected, str) and not is_refused:
            return f"is ignored, but transformers then needs another {expected}"
        if not isinstance(expected, np.ndarray):
            return None
        if is_refused:
            return f"is refused without its name: {actual}"
        error = np.abs(actual - expected).max()
        return None if error < 5e-4 else f"makes the logits differ by {error:.2g}"


@pytest.mark.parametrize("variant", FAMILIES)
def test_each_key_is_implemented_or_refused_by_name(
    random_checkpoint, tmp_path, monkeypatch, variant
):
    monkeypatch.setenv("BERTH_WEIGHT_CACHE", "off")
    comparison = Comparison(shutil.copytree(random_checkpoint(variant), tmp_path / "model"))
    assert isinstance(comparison.run_transformers(), np.ndarray)
    path, faults = comparison.folder / "config.json", []
    saved, keys = json.loads(path.read_text()), list_keys(comparison.model)
    assert keys.keys() >= RANDOM[variant].differing_keys.keys()
    for key, (kind, value) in keys.items():
        others = list_other_values(kind, value) + ["absent"] * (key in saved)
        for other in () if key in RANDOM[variant].differing_keys else others:
            config = {name: x for name, x in (saved | {key: other}).items() if x != "absent"}
            path.write_text(json.dumps(config))
            names = [key, *(other if isinstance(other, dict) else ())]
            if fault := comparison.find_fault(names):
                faults.append(f"{key} = {other} {fault}")
    assert not faults, "\n".join(faults)
