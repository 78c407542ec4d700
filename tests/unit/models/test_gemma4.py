"""Gemma 4's refusals, and the rows on which its layers run."""

import numpy as np
import pytest

from berth.checkpoints.store import open_checkpoint
from berth.models.layers import LinearSpec
from berth.models.registry import build_model_definition, unsupported_reason
from tests.support.tiny_gguf import write_tiny_gguf

EXPERTS = {"enable_moe_block": True, "num_experts": 4, "moe_intermediate_size": 8}


@pytest.mark.parametrize(
    ("settings", "subject"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"hidden_activation": "silu"}, "hidden_act"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"final_logit_softcapping": -1}, "final_logit_softcapping"),
        ({"global_head_dim": 1024}, "head_dim"),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 4}, "num_key_value_heads"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
        ({"rope_scaling": {"rope_type": "mrope"}}, "rope_type"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers"),  # no earlier layer is a full one
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        (EXPERTS, "top_k_experts"),
        (EXPERTS | {"top_k_experts": 5}, "top_k_experts"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(make_checkpoint, settings, subject):
    checkpoint = make_checkpoint("gemma4_text", **settings)
    assert subject in unsupported_reason(checkpoint).replace(str(checkpoint.path), "")


def test_the_last_layer_never_slides(make_checkpoint):
    checkpoint = make_checkpoint("gemma4_text", layer_types=["sliding_attention"] * 3)
    specs = [layer.self_attn.spec for layer in build_model_definition(checkpoint).layers]
    assert [(x.sliding_window, x.head_size) for x in specs] == [(512, 24), (512, 24), (None, 512)]


def test_a_layer_shares_the_latest_cache_of_its_kind(make_checkpoint):
    kinds = ["full_attention", "sliding_attention"] * 3 + ["full_attention"]
    settings = {"layer_types": kinds, "num_hidden_layers": 7, "num_kv_shared_layers": 3}
    model = build_model_definition(make_checkpoint("gemma4_text", **settings))
    specs = [layer.self_attn.spec for layer in model.layers]
    assert [specs.index(spec) for spec in specs] == [0, 1, 2, 3, 2, 3, 2]


class RowTracer:
    """Stands in for `Operations`. A tensor is True if it has a row for every token."""

    def __init__(self):
        self.on_every_row = []

    def __getattr__(self, operation):
        def run(*args, **kwargs):
            (has_all_rows,) = {x for x in (*args, *kwargs.values()) if isinstance(x, bool)} or {
                True
            }
            if has_all_rows and isinstance(args[-1], LinearSpec):
                self.on_every_row.append(args[-1].name)
            result = has_all_rows and operation != "select_logits_rows"
            return [result] * len(args[1]) if operation == "split" else result

        return run


def test_only_logits_rows_go_on_after_the_last_cache_is_written(make_checkpoint):
    settings = {"layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 1}
    model, tracer = build_model_definition(make_checkpoint("gemma4_text", **settings)), RowTracer()
    assert model.forward(tracer) is False
    assert tracer.on_every_row[-1] == model.layers[1].self_attn.qkv_proj.name


GGUF_KEYS = {"attention.sliding_window": 16, "attention.sliding_window_pattern": [False]}
GGUF_KEYS |= {"attention.key_length_swa": 4}
GGUF_SIZES = {"post_attention_norm": 32, "post_ffw_norm": 32, "attn_q_norm": 8, "attn_k_norm": 8}
GGUF_TENSORS = {f"blk.0.{name}.weight": np.ones(size, "f4") for name, size in GGUF_SIZES.items()}
GGUF_TENSORS["blk.0.layer_output_scale.weight"] = np.ones(1, "f4")
GGUF_TENSORS["rope_freqs.weight"] = np.array([1, 1e30, 1e30, 1e30], "f4")


@pytest.mark.parametrize(
    ("keys", "tensors", "subject"),
    [
        ({"attention.sliding_window_pattern": [True]}, {}, "sliding_window_pattern"),
        ({"attention.sliding_window_pattern": 6}, {}, "sliding_window_pattern"),
        ({"attention.value_length_swa": 8}, {}, "value_length_swa"),
        ({"rope.dimension_count_swa": 2}, {}, "dimension_count_swa"),
        ({"rope.scaling.factor": 2.0}, {}, "rope_freqs"),
        ({}, {"rope_freqs.weight": None}, "rope_freqs"),
        ({}, {"blk.0.attn_output.bias": np.ones(32, "f4")}, "attn_output.bias"),
    ],
)
def test_a_gguf_that_would_be_misread_is_unsupported(tmp_path, keys, tensors, subject):
    def find_reason(keys, tensors):
        path = tmp_path / "m.gguf"
        write_tiny_gguf(path, GGUF_KEYS | keys, GGUF_TENSORS | tensors, "gemma4")
        return unsupported_reason(open_checkpoint(path))

    assert find_reason({}, {}) is None
    assert subject in find_reason(keys, tensors)
