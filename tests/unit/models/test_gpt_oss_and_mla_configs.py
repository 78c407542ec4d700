"""The settings of gpt-oss and the MLA families that no comparison with transformers reaches."""

import numpy as np
import pytest

from berth.checkpoints.store import open_checkpoint
from berth.models.registry import build_model_definition, unsupported_reason
from berth.models.tracing import compute_model_sizes
from tests.support.tiny_gguf import write_tiny_gguf

EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 8}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
MLA = {"kv_lora_rank": 16, "key_length": 8, "value_length": 8}
MOE_SHAPES = dict.fromkeys(["ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"])
MOE_SHAPES |= {"ffn_gate_inp.weight": (4, 32), "ffn_down_exps.weight": (4, 32, 8)}
MLA_SHAPES = MOE_SHAPES | {"attn_k.weight": None, "attn_v.weight": None}
MLA_SHAPES |= {"attn_kv_a_mqa.weight": (20, 32), "attn_kv_a_norm.weight": (16,)}
MLA_SHAPES |= {"attn_kv_b.weight": (48, 16), "ffn_gate_up_exps.weight": (4, 16, 32)}


def open_gguf(folder, family, keys, shapes):
    tensors = {f"blk.0.{name}": shape and np.ones(shape, "f4") for name, shape in shapes.items()}
    return open_checkpoint(write_tiny_gguf(folder / "m.gguf", EXPERTS | keys, tensors, family))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("scoring_func", "softmax"),
        ("topk_method", "group_limited_greedy"),
        ("moe_layer_freq", 2),
        ("index_topk", 2048),
        ("llama_4_scaling", {"beta": 0.1}),
        ("sliding_window", 64),
        ("kv_lora_rank", 1024),
        ("n_group", 3),
        ("n_group", 256),
        ("topk_group", 9),
        ("num_experts_per_tok", 129),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(make_checkpoint, key, value):
    checkpoint = make_checkpoint("deepseek_v3", **{key: value})
    assert key in unsupported_reason(checkpoint).replace(str(checkpoint.path), "")


def test_mla_caches_only_the_latent_and_the_rotated_key(make_checkpoint):
    caches = compute_model_sizes(build_model_definition(make_checkpoint("deepseek_v3"))).kv_caches
    assert [(x.num_kv_heads, x.head_size, x.latent_size) for x in caches] == [(1, 576, 512)] * 3


@pytest.mark.parametrize(
    ("function", "has_bias", "is_supported"),
    [(2, True, True), (None, True, True), (1, True, False), (None, False, False)],
)
def test_only_a_gguf_with_a_sigmoid_router_is_supported(tmp_path, function, has_bias, is_supported):
    keys = {f"attention.{key}": size for key, size in MLA.items()}
    keys |= {"rope.dimension_count": 4, "expert_gating_func": function}
    shapes = MLA_SHAPES | {"exp_probs_b.bias": (4,) if has_bias else None}
    reason = unsupported_reason(open_gguf(tmp_path, "deepseek2", keys, shapes))
    assert reason is None if is_supported else "expert_gating_func" in reason


def test_a_gguf_of_gpt_oss_has_unrounded_yarn_unless_it_says_otherwise(tmp_path):
    shapes = MOE_SHAPES | {"ffn_norm.weight": None, "post_attention_norm.weight": (32,)}
    shapes |= {"attn_sinks.weight": (4,), "ffn_gate_inp.bias": (4,), "ffn_down_exps.bias": (4, 32)}
    for part in ("gate", "up"):
        shapes |= {f"ffn_{part}_exps.weight": (4, 8, 32), f"ffn_{part}_exps.bias": (4, 8)}
    for saved, expected in ((None, False), (True, True)):
        keys = YARN | {"attention.sliding_window": 16, "rope.scaling.yarn_truncate": saved}
        config = build_model_definition(open_gguf(tmp_path, "gpt-oss", keys, shapes)).config
        assert config.rope_parameters.truncate is expected
