"""Writes the replies to /tokenize and /detokenize."""

import asyncio
from collections.abc import Callable

from pydantic_core import to_json

from berth.inference.text.tokenizer import Tokenizer, check_token_ids
from berth.protocol.tokenization import TokenizeRequest


async def write_tokens(request: TokenizeRequest, tokenizer: Tokenizer) -> bytes:
    """Tokenize a request's prompt, and return the reply's body.

    Each piece of the text goes straight to JSON in its own call on a worker thread. A huge text
    therefore takes little more memory than its reply, and stops when its client disconnects.
    """
    writers: dict[str, Callable[[int], object]] = {"tokens": int}
    if request.return_token_strs:
        writers["token_strs"] = tokenizer.id_to_token
    if request.with_pieces:
        writers["pieces"] = lambda token_id: _describe_piece(tokenizer.token_to_bytes(token_id))
    items: dict[str, list[bytes]] = {key: [] for key in writers}
    pieces = tokenizer.encode_pieces(
        request.prompt,
        add_special_tokens=request.add_special_tokens,
        parse_special=request.parse_special,
    )

    def write_piece() -> int:
        if not (token_ids := next(filter(None, pieces), None)):
            return 0
        for key, write in writers.items():
            separator = b"," if items[key] else b""
            items[key].append(separator + to_json(list(map(write, token_ids)))[1:-1])
        return len(token_ids)

    count = 0
    while num_tokens := await asyncio.to_thread(write_piece):
        count += num_tokens
    parts = [b'{"count":%d' % count]
    for key, chunks in items.items():
        parts += [b',"%b":[' % key.encode(), *chunks, b"]"]
    return await asyncio.to_thread(b"".join, [*parts, b"}"])


def write_text(token_ids: list[int], tokenizer: Tokenizer, vocab_size: int) -> bytes:
    """Detokenize a request's ids, and return the reply's body."""
    check_token_ids(token_ids, vocab_size, "tokens")
    return to_json({"prompt": tokenizer.decode(token_ids)})


def _describe_piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
