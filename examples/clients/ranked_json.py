"""The three best answers that fit a schema, from one beam search.

berth run HuggingFaceTB/SmolLM2-360M-Instruct -- python ranked_json.py
"""

import json

from openai import OpenAI

SCHEMA = {
    "type": "object",
    "properties": {"capital": {"enum": ["Lyon", "Marseille", "Nice", "Paris"]}},
    "required": ["capital"],
    "additionalProperties": False,
}

client = OpenAI()  # `berth run` sets its address and key
answer = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "What is the capital of France? Answer in JSON."}],
    response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}},
    n=3,
    max_tokens=40,
    extra_body={"num_beams": 4},
)
for choice in answer.choices:
    print(f"{choice.score:.3f}", json.dumps(json.loads(choice.message.content)))
