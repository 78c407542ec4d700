"""Prompt-lookup speculation: proposes what followed an earlier occurrence of the last n tokens."""

from collections.abc import Sequence

_NGRAM_SIZES = (2, 3, 5, 8, 12, 24)
_MAX_MIN_NGRAM = 12  # Rejections never raise the minimum match length above this.


class NgramProposer:
    """Longer n-gram matches propose more tokens, and rejections raise the minimum match length."""

    def __init__(self, prompt_token_ids: Sequence[int]) -> None:
        # Each token is stored as one character, so that `str.rfind` can do the searching.
        self._history = "".join(map(chr, prompt_token_ids))
        self._min_ngram = _NGRAM_SIZES[0]

    def accept(self, token_ids: Sequence[int], num_proposed: int) -> None:
        """Record a step's tokens: the accepted draft tokens, and then one sampled token."""
        self._history += "".join(map(chr, token_ids))
        if len(token_ids) > 1:
            self._min_ngram = max(_NGRAM_SIZES[0], self._min_ngram - 2)
        elif num_proposed:
            self._min_ngram = min(_MAX_MIN_NGRAM, self._min_ngram + 1)

    def propose(self, max_tokens: int) -> list[int]:
        """Return the tokens that followed the latest occurrence of the longest matching suffix."""
        history, match_end, num_tokens = self._history, 0, 0
        for size in _NGRAM_SIZES:
            if size >= self._min_ngram:
                if len(history) <= size or (start := history.rfind(history[-size:], 0, -1)) < 0:
                    break
                match_end, num_tokens = start + size, min(max_tokens, size - 1)
        # If the continuation runs into the end of the history, the text is in a loop: repeat it.
        continuation = history[match_end : match_end + num_tokens]
        return list(map(ord, (continuation * num_tokens)[:num_tokens]))
