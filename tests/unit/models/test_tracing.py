"""Sizing a model by tracing it."""

import pytest

from berth.models.registry import build_model_definition
from berth.models.tracing import compute_model_sizes

LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128}
LLAMA_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}


@pytest.fixture
def compute_sizes(make_checkpoint):
    def compute(name, **settings):
        return compute_model_sizes(build_model_definition(make_checkpoint(name, **settings)))

    return compute


def list_kv_shapes(sizes):
    return tuple((cache.num_kv_heads, cache.head_size) for cache in sizes.kv_caches)


def test_llama_8b_has_its_published_sizes(compute_sizes):
    llama = compute_sizes("llama", **LLAMA_8B)
    assert llama.num_parameters == 8_030_261_248
    assert llama.num_vocabulary_parameters == 2 * 128256 * 4096
    assert list_kv_shapes(llama) == ((8, 128),) * 32
    assert (llama.hidden_size, llama.max_activation_width) == (4096, 14336)
    assert llama.encoder_positions == len(llama.cross_kv_caches) == 0


def test_tied_embeddings_count_once(compute_sizes):
    tied = compute_sizes("llama", tie_word_embeddings=True, **LLAMA_8B)
    assert tied.num_vocabulary_parameters == 128256 * 4096
    assert tied.num_parameters == 8_030_261_248 - 128256 * 4096


def test_an_embedding_model_has_no_kv_cache(compute_sizes):
    bert = compute_sizes("bert")
    assert (bert.kv_caches, bert.hidden_size, bert.max_activation_width) == ((), 72, 100)


def test_whisper_counts_its_encoder_cross_attention_and_alignment_caches(compute_sizes):
    encoder = {"encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 700}
    decoder = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 500}
    whisper = compute_sizes("whisper", num_mel_bins=80, d_model=48, **encoder, **decoder)
    assert list_kv_shapes(whisper) == ((4, 12),) * 3  # two layers, and one for alignment heads
    cross_widths = [spec.num_kv_heads * spec.head_size for spec in whisper.cross_kv_caches]
    assert (whisper.encoder_positions, cross_widths) == (1500, [48, 48])
    assert (whisper.max_encoder_activation_width, whisper.max_activation_width) == (700, 500)
