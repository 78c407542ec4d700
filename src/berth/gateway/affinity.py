"""Hashes a request's prefixes, so that it can go to the replica that has them in its KV cache."""

from collections.abc import Iterator

from berth.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest

_CHUNK_CHARS = 64
_CHUNK_TOKENS = 16
_MAX_CHUNKS = 2**14


def hash_prefixes(request: GenerationRequest) -> list[int]:
    """Return a hash of each prefix, shortest first. A prefix ends at a message or a whole chunk."""
    hashes = [hash(request.cache_salt)]
    for chunk in _split_prompt(request):
        hashes.append(hash((hashes[-1], chunk)))
    return hashes[1:]


def _split_prompt(request: GenerationRequest) -> Iterator[object]:
    if isinstance(request, ChatRequest):
        for message in request.messages[:_MAX_CHUNKS]:
            content = message.content
            yield message.role, content if isinstance(content, str) else repr(content)
    elif isinstance(request, CompletionRequest) and request.prompt:
        prompt = request.prompt[0]
        is_text = isinstance(prompt, str)
        step = _CHUNK_CHARS if is_text else _CHUNK_TOKENS
        for end in range(step, min(len(prompt), step * _MAX_CHUNKS) + 1, step):
            yield prompt[end - step : end] if is_text else tuple(prompt[end - step : end])
