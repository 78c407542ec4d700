"""An engine that answers any translated request, for tests of everything in front of it."""

import contextlib
import json

from berth.controller.engine_client import EngineClient
from tests.support.scripted_gateway import json_reply, stream_reply

FIM_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}


class FakeEngineClient:
    """Gives a short answer on each route of every engine, and applies the translator's rewrites.

    `check(route, body)` sees each request first, and may raise `ApiError` to refuse it.
    """

    send = EngineClient.send

    def __init__(self, check=lambda route, body: None):
        self._check = check

    @contextlib.asynccontextmanager
    async def post_payload(self, route, payload):
        body = json.loads(payload)
        self._check(route, body)
        answer = _answer(route, body)
        is_stream = body.get("stream") and route != "/apply-template"
        yield stream_reply(answer) if is_stream else json_reply(answer)


def _answer(route, body):
    if route == "/tokenize":
        token = {"id": 1, "piece": "a"} if "content" in body and body.get("with_pieces") else 1
        return {"tokens": [token] * 3, "count": 3, "pieces": FIM_TOKENS, "token_strs": FIM_TOKENS}
    if route in ("/detokenize", "/apply-template"):
        return {"prompt": "a", "content": "a"}
    if route == "/v1/embeddings":
        data = [{"index": i, "embedding": [1.0]} for i in range(len(body["input"]))]
        return {"data": data, "usage": USAGE}
    if route in ("/completion", "/infill"):
        counts = {"tokens_evaluated": 1, "tokens_predicted": 1, "tokens": [1], "timings": {}}
        ending = {"stop": True, "stop_type": "eos", "stopping_word": ""}
        return {"index": 0, "content": "a", **counts, **ending}
    message = {"delta" if body.get("stream") else "message": {"role": "assistant", "content": "a"}}
    output = message if "messages" in body else {"text": "a"}
    return {"choices": [{"index": 0, "finish_reason": "stop", **output}], "usage": USAGE}
