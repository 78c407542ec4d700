import asyncio

import pytest

import berth
from berth.engines.vllm.translate import VllmTranslator
from berth.protocol.errors import ApiError
from berth.protocol.requests import CompletionRequest
from tests.support.tools import TEMPLATES


def translate(**fields):
    return VllmTranslator().translate(CompletionRequest(prompt=["a", "b"], **fields))


def test_the_width_becomes_n_and_the_best_are_kept():
    asked = translate(beam_size=3, n=2, temperature=0.7, length_penalty=0.5, stream=True)
    wanted = {"use_beam_search": True, "n": 3, "temperature": 0, "length_penalty": 0.5}
    assert asked.body == {"prompt": ["a", "b"], "max_tokens": 16, **wanted} and asked.restream
    answer = asked.rewrite({"choices": [{"index": i, "text": "abcdef"[i]} for i in range(6)]})
    assert [(c["index"], c["text"]) for c in answer["choices"]] == list(enumerate("abde"))


@pytest.mark.parametrize(
    "field", [{"stop": "x"}, {"logprobs": 0}, {"repetition_penalty": 1.2}, {"early_stopping": True}]
)
def test_what_its_search_would_ignore_is_refused(field):
    with pytest.raises(ApiError, match=next(iter(field))):
        translate(num_beams=2, **field)


def test_several_prompts_are_cut_to_fit_the_longest():
    async def post(route, body):
        return {"count": 5 if body["prompt"] == "a" else 30, "max_model_len": 100}

    body, dialect = translate(max_tokens=90).body, VllmTranslator()
    assert (
        asyncio.run(dialect.retry_with_fewer_tokens(body, b"maximum context length", post))[
            "max_tokens"
        ]
        == 70
    )
    assert asyncio.run(dialect.retry_with_fewer_tokens(body, b"another problem", post)) is None


@pytest.mark.parametrize(
    ("family", "parser"),
    [("hermes", "hermes"), ("llama", "llama3_json"), ("mistral", "mistral"), ("none", None)],
)
def test_its_parsers_follow_the_template(folder, family, parser):
    def command(**options):
        return " ".join(
            berth.plan(folder, hardware="H100", **options).models[0].replicas[0].command
        )

    (folder / "chat_template.jinja").write_text(TEMPLATES[family])
    assert (f"--tool-call-parser {parser} --enable-auto-tool-choice" in command()) == bool(parser)
    assert "--reasoning-parser" not in command()
    assert "--reasoning-parser deepseek_r1" in command(split_reasoning=True)
    assert command(engine_args="--tool-call-parser pythonic").count("--tool-call-parser") == 1
