"""Given the same logits, beam search returns exactly what transformers returns."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutputWithPast

from berth.inference.core.engine import EngineCore
from tests.support.engines import FakeExecutor, final_outputs, make_request, run_requests

VOCAB_SIZE = 300


class FakeModel(LlamaForCausalLM):
    """A transformers model whose logits come from the function in `compute_logits`."""

    def forward(self, input_ids, attention_mask=None, **_):
        rows = np.array([self.compute_logits(row) for row in input_ids.tolist()])
        return CausalLMOutputWithPast(logits=torch.tensor(rows)[:, None])


MODEL = FakeModel(
    LlamaConfig(vocab_size=VOCAB_SIZE, hidden_size=2, num_hidden_layers=1, num_attention_heads=1)
)


@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    width=st.sampled_from([2, 3, 5, 8, 64]),
    penalty=st.sampled_from([-1.0, 0.0, 0.6, 1.0, 2.0]),
    early_stopping=st.sampled_from([False, True, "never"]),
    eos_ids=st.frozensets(st.integers(1, 5), min_size=1, max_size=3),
    max_tokens=st.integers(1, 25),
    stop_bias=st.sampled_from([0, 4, 7]),
    newline_ids=st.sampled_from([(), range(100, 120)]),
)
def test_sequences_and_scores_equal_transformers(
    seed, width, penalty, early_stopping, eos_ids, max_tokens, stop_bias, newline_ids
):
    def compute_logits(token_ids):
        row = np.random.default_rng([seed, *token_ids]).standard_normal(VOCAB_SIZE, np.float32) * 3
        row[[*eos_ids, *newline_ids]] += stop_bias
        return row

    MODEL.compute_logits = compute_logits
    params = {"num_beams": width, "length_penalty": penalty, "early_stopping": early_stopping}
    reference = MODEL.generate(
        torch.tensor([[9, 8]]),
        **params,
        num_return_sequences=width,
        max_new_tokens=max_tokens,
        eos_token_id=sorted(eos_ids),
        pad_token_id=min(eos_ids),
        stopping_criteria=[
            lambda ids, _: torch.tensor([i in newline_ids for i in ids[:, -1].tolist()])
        ],
        use_cache=False,
        return_dict_in_generate=True,
        output_scores=True,
    )
    if newline_ids:
        params |= {"stop": ("\n",), "detokenize": lambda i, _: b"\n" if i in newline_ids else b"a"}
    request = make_request([9, 8], **params, n=width, max_tokens=max_tokens, stop_token_ids=eos_ids)
    beams = final_outputs(run_requests(EngineCore(FakeExecutor(compute_logits), 256), [request])[0])

    lengths = (reference.beam_indices >= 0).sum(1).tolist()
    expected = [
        row[2 : 2 + n] for row, n in zip(reference.sequences.tolist(), lengths, strict=True)
    ]
    assert [list(beam.token_ids) for beam in beams] == expected
    np.testing.assert_allclose(
        [beam.score for beam in beams], reference.sequences_scores, 1e-5, 1e-5
    )
