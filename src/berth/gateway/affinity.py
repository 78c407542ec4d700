"""Which replica has a request's prefix in its cache.

A request continues a conversation if it begins with the whole of an earlier one. A shared system
prompt alone does not count, or every new conversation would crowd onto one replica.
"""

from collections import OrderedDict
from collections.abc import Iterator

from berth.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest

_PIECE_CHARACTERS = 64
_PIECE_TOKENS = 16
_MOST_PIECES = 2**14
_MOST_REMEMBERED = 2**16


def hash_prefixes(request: GenerationRequest) -> list[int]:
    """A hash of each prefix, the shortest first."""
    keys = [hash(request.cache_salt)]
    for piece in _pieces(request):
        keys.append(hash((keys[-1], piece)))
    return keys[1:]


def _pieces(request: GenerationRequest) -> Iterator[object]:
    if isinstance(request, ChatRequest):
        for message in request.messages[:_MOST_PIECES]:
            content = message.content
            yield message.role, content if isinstance(content, str) else repr(content)
    elif isinstance(request, CompletionRequest) and request.prompt:
        prompt = request.prompt[0]
        is_text = isinstance(prompt, str)
        step = _PIECE_CHARACTERS if is_text else _PIECE_TOKENS
        for end in range(step, min(len(prompt), step * _MOST_PIECES) + 1, step):
            yield prompt[end - step : end] if is_text else tuple(prompt[end - step : end])


class Homes:
    def __init__(self) -> None:
        self._homes: OrderedDict[int, int] = OrderedDict()  # a whole request's key -> its replica

    def find(self, keys: list[int]) -> int | None:
        return next((self._homes[key] for key in reversed(keys) if key in self._homes), None)

    def note(self, keys: list[int], replica: int) -> None:
        if keys:
            self._homes[keys[-1]] = replica
            self._homes.move_to_end(keys[-1])
            if len(self._homes) > _MOST_REMEMBERED:
                self._homes.popitem(last=False)
