"""Guesses at an answer's next tokens: what followed the last time that its end was seen."""

from collections.abc import Sequence

_MATCH_TOKENS = (24, 12, 8, 5, 3, 2)  # lengths of ending to look for
_MOST_DOUBT = 12


class NgramProposer:
    """A longer match earns a longer guess. After guesses that fail, it takes one to earn any."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self._seen = "".join(map(chr, prompt))  # so that `rfind` does the searching
        self._doubt = 2  # the shortest match that is worth a guess

    def add(self, tokens: Sequence[int], guessed: int) -> None:
        """`tokens` are the guesses that were right, and then one more."""
        self._seen += "".join(map(chr, tokens))
        if guessed:
            self._doubt = (
                max(2, self._doubt - 2) if tokens[1:] else min(_MOST_DOUBT, self._doubt + 1)
            )

    def propose(self, most: int) -> list[int]:
        seen, found = self._seen, None
        for length in reversed(_MATCH_TOKENS):
            if length >= self._doubt:
                if len(seen) <= length or (start := seen.rfind(seen[-length:], 0, -1)) < 0:
                    break
                found = start + length, length
        if not found:
            return []
        end, length = found
        count = min(most, length - 1)
        following = seen[end : end + count]  # if that reaches the present, the text is in a loop
        return list(map(ord, (following * count)[:count]))
