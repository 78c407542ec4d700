"""On identical logits, the search is transformers' exactly."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutputWithPast

from berth.inference.core.engine import EngineCore
from tests.support.engines import TableExecutor, final_outputs, make_request, run_requests

VOCABULARY = 300


class TableModel(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, **_):
        rows = np.array([self.logits_for(row) for row in input_ids.tolist()])
        return CausalLMOutputWithPast(logits=torch.tensor(rows)[:, None])


MODEL = TableModel(
    LlamaConfig(vocab_size=VOCABULARY, hidden_size=2, num_hidden_layers=1, num_attention_heads=1)
)


@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    width=st.sampled_from([2, 3, 5, 8, 64]),
    penalty=st.sampled_from([-1.0, 0.0, 0.6, 1.0, 2.0]),
    mode=st.sampled_from([False, True, "never"]),
    ends=st.sets(st.integers(1, 5), min_size=1, max_size=3),
    max_tokens=st.integers(1, 25),
    eagerness=st.sampled_from([0, 4, 7]),
    newlines=st.sampled_from([(), range(100, 120)]),
)
def test_equals_transformers(seed, width, penalty, mode, ends, max_tokens, eagerness, newlines):
    def logits_for(tokens):
        row = np.random.default_rng([seed, *tokens]).standard_normal(VOCABULARY, np.float32) * 3
        row[[*ends, *newlines]] += eagerness
        return row

    MODEL.logits_for = logits_for
    search = {"num_beams": width, "length_penalty": penalty, "early_stopping": mode}
    output = MODEL.generate(
        torch.tensor([[9, 8]]),
        **search,
        num_return_sequences=width,
        max_new_tokens=max_tokens,
        eos_token_id=sorted(ends),
        pad_token_id=min(ends),
        stopping_criteria=[
            lambda ids, _: torch.tensor([t in newlines for t in ids[:, -1].tolist()])
        ],
        use_cache=False,
        return_dict_in_generate=True,
        output_scores=True,
    )
    if newlines:
        search |= {"stop": ("\n",), "spell": lambda token, _: b"\n" if token in newlines else b"a"}
    ours = make_request(
        [9, 8], **search, choices=width, max_tokens=max_tokens, stop_tokens=frozenset(ends)
    )
    found = final_outputs(run_requests(EngineCore(TableExecutor(logits_for), 256), [ours])[0])

    lengths = (output.beam_indices >= 0).sum(1).tolist()
    expected = [row[2 : 2 + n] for row, n in zip(output.sequences.tolist(), lengths, strict=True)]
    assert [list(end.tokens) for end in found] == expected
    np.testing.assert_allclose([end.score for end in found], output.sequences_scores, 1e-5, 1e-5)
