"""Scoring prompts with the official client, against `berth serve` and SmolLM2."""

TEXT = "The capital of France is Paris. Café 🙂<|im_end|> The capital of Italy is Rome, of course."


def score(server, prompt, **fields):
    create = server.client.completions.create
    return create(model="smol", prompt=prompt, echo=True, logprobs=1, temperature=0, **fields)


def test_a_text_and_its_token_ids_get_the_same_scores_cached_or_not(server):
    answer = score(server, TEXT, max_tokens=0, extra_body={"prompt_logprobs": 0})
    (choice,), logprobs = answer.choices, answer.choices[0].logprobs
    assert (choice.text, choice.finish_reason, answer.usage.completion_tokens) == (
        TEXT,
        "length",
        0,
    )
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
        assert TEXT[offset:].startswith(("🙂", " 🙂") if token.startswith("bytes:") else token)
    assert logprobs.top_logprobs[5] == {" Paris": logprobs.token_logprobs[5]}

    # This is the request that lm-eval sends.
    token_ids = [504, *(int(*each) for each in choice.prompt_logprobs[1:])]
    again = score(server, [token_ids, token_ids[:5]], max_tokens=1, seed=1234)
    whole, start = (each.logprobs for each in again.choices)
    assert whole.token_logprobs[:-1] == logprobs.token_logprobs
    assert whole.text_offset == [*logprobs.text_offset, len(TEXT)]
    assert start.token_logprobs == logprobs.token_logprobs[:6]
    assert again.usage.prompt_tokens_details.cached_tokens >= 16


def test_a_prompt_that_fills_the_context_can_be_scored(server):
    (choice,) = score(server, [500] * 512, max_tokens=0).choices
    assert len(choice.logprobs.token_logprobs) == 512


def test_a_chat_can_be_scored_without_a_reply(server):
    answer = server.client.chat.completions.create(
        model="smol",
        messages=[{"role": "user", "content": "Hello"}],
        max_tokens=0,
        extra_body={"prompt_logprobs": 2},
    )
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("", "length")
    assert len(answer.prompt_logprobs) == answer.usage.prompt_tokens == answer.usage.total_tokens
