"""BERT and Whisper against transformers, on both executors, with every parameter random."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSpeechSeq2Seq

from berth.inference.executor_interface import (
    EncoderStage,
    ForwardBatch,
    KVCacheMetadata,
    SamplingMetadata,
)
from berth.inference.executors.factory import load_embedder, load_executor
from berth.models.registry import build_model_definition
from berth.models.tracing import compute_model_sizes
from tests.support.engines import DEVICE, EXECUTORS, as_array, make_config


@pytest.fixture(params=EXECUTORS)
def settings(request):
    device = DEVICE if request.param == "torch" else "cpu"
    sizes = {"max_model_len": 448, "kv_cache_tokens": 256, "max_encoder_outputs": 3}
    return {"executor": request.param, "device": device, **sizes}


def write_random(folder, auto_class, model_type, sizes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **sizes)
    model = auto_class.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if name.lower().endswith("norm.weight") else 0, 0.15)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_bert_hidden_states_match_transformers(tmp_path, settings, model_type):
    sizes = {"vocab_size": 90, "hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 3, "max_position_embeddings": 100}
    model = write_random(tmp_path, AutoModelForMaskedLM, model_type, sizes)
    texts = [torch.randint(2, 90, (length,)).tolist() for length in (1, 17, 98, 16)]
    expected = torch.cat([model.base_model(torch.tensor([text]))[0][0] for text in texts])
    embedder = load_embedder(make_config(tmp_path, **settings))
    np.testing.assert_allclose(embedder.hidden_states(texts), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("num_mel_bins", "vocab_size", "encoder_layers", "decoder_layers"),
    [(128, 51866, 3, 1), (80, 51864, 1, 7)],
    ids=["like large-v3-turbo", "like an English model"],
)
def test_whisper_logits_and_alignment_match_transformers(
    tmp_path, settings, num_mel_bins, vocab_size, encoder_layers, decoder_layers
):
    sizes = {"vocab_size": vocab_size, "num_mel_bins": num_mel_bins, "d_model": 48}
    sizes |= {"encoder_layers": encoder_layers, "encoder_attention_heads": 2, "encoder_ffn_dim": 70}
    sizes |= {"decoder_layers": decoder_layers, "decoder_attention_heads": 3, "decoder_ffn_dim": 50}
    model = write_random(tmp_path, AutoModelForSpeechSeq2Seq, "whisper", sizes)
    features, token_ids = torch.randn(1, num_mel_bins, 3000), [5, 6, 7]
    expected = model(features, decoder_input_ids=torch.tensor([token_ids]), output_attentions=True)

    config, cross_attn_blocks = make_config(tmp_path, **settings), list(range(200, 106, -1))
    assert (
        compute_model_sizes(build_model_definition(config.checkpoint)).num_parameters
        == model.num_parameters()
    )
    executor = load_executor(config)
    (pool,) = executor.kv_cache_specs
    stages = [
        EncoderStage(0, index, cross_attn_blocks, features[0].T.numpy())
        for index in range(executor.encoder_spec.num_stages)
    ]
    for stage in stages:
        executor.forward(ForwardBatch({pool: KVCacheMetadata()}, encoder_stage=stage))
    rows, zeros = [0, 1, 2], [0, 0, 0]
    batch = ForwardBatch(
        {pool: KVCacheMetadata(rows, zeros, [0])},
        input_ids=token_ids,
        positions=rows,
        request_start_per_token=zeros,
        logits_indices=rows,
        cross_kv_metadata=KVCacheMetadata([], zeros, cross_attn_blocks),
    )
    np.testing.assert_allclose(as_array(executor.forward(batch)), expected.logits[0], atol=2e-4)

    # With no list of alignment heads, all heads of the later half of the layers are used.
    (output,) = executor.execute_model(batch, [(2, SamplingMetadata(return_alignment=True))])
    weights = torch.cat(expected.cross_attentions[decoder_layers // 2 :], 1)[0]
    np.testing.assert_allclose(torch.tensor(output.alignment).softmax(-1), weights, rtol=1e-3)

    if config.executor == "cpu":  # Cross-attention and the alignment read an int8 cache too.
        executor = load_executor(replace(config, kv_precision="int8"))
        for stage in stages:
            executor.forward(ForwardBatch({pool: KVCacheMetadata()}, encoder_stage=stage))
        logits, exact = as_array(executor.forward(batch)), expected.logits[0].numpy()
        assert np.linalg.norm(logits - exact) < 0.02 * np.linalg.norm(exact)
        (rounded,) = executor.execute_model(batch, [(2, SamplingMetadata(return_alignment=True))])
        error = rounded.alignment - output.alignment
        assert 0 < np.linalg.norm(error) < 0.03 * np.linalg.norm(output.alignment)
