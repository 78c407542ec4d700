import pytest

from berth.checkpoints.config import ModelConfig
from berth.errors import InputError
from berth.hardware.cpu import Cpu
from berth.planner.builtin import plan_replica
from berth.settings.runtime import Runtime

LLAMA_8B = ModelConfig(
    model_type="llama",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
)


def plan(free_gib, **settings):
    return plan_replica(LLAMA_8B, Cpu(6, free_gib * 2**30), Runtime(**settings))


def test_counts_the_weights():
    assert LLAMA_8B.matrix_weights == 8_030_261_248 - 65 * 4096


def test_with_room_it_takes_the_models_context():
    roomy = plan(128)
    assert (roomy.precision, roomy.threads, roomy.context) == ("int8", 6, 131072)
    assert roomy.kv_tokens == 131072 and "int8" in roomy.reasons[0]


def test_short_of_room_it_shortens_the_context_and_says_so():
    tight = plan(16)
    assert tight.context == tight.kv_tokens == pytest.approx(4 * 2**30 / 2**17, rel=0.01)
    assert f"context is {tight.context} tokens, not the model's 131072" in tight.reasons[-1]


def test_given_values_are_kept():
    given = plan(16, context=60000, threads=3)
    assert (given.context, given.kv_tokens, given.threads) == (60000, 60000, 3)


@pytest.mark.parametrize(
    ("free_gib", "settings", "advice"),
    [
        (16, {"context": 131072}, "Lower --context"),
        (16, {"precision": "float32"}, "Use --precision int8"),
        (4, {}, "smaller model"),
        (64, {"context": 4096, "kv_tokens": 1024}, "cannot hold one"),
    ],
)
def test_or_refused_with_advice(free_gib, settings, advice):
    with pytest.raises(InputError, match=advice):
        plan(free_gib, **settings)
