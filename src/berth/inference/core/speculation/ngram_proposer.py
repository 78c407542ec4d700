"""Prompt-lookup speculation: proposes what followed an earlier occurrence of the last n tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from berth.inference.core.speculation.proposer import Draft, DraftToken, Proposer

_NGRAM_SIZES = (2, 3, 5, 8, 12, 24)
_EVEN_ODDS_NGRAM = 3  # A match of this length continues about half of the time.


@dataclass(slots=True)
class _History:
    """A request's tokens, and the latest occurrence of their longest matching suffix."""

    text: str = ""  # Each token is one character, so that `str.rfind` can do the searching.
    match_end: int = 0
    match_len: int = 0

    def update(self, token_ids: Sequence[int]) -> None:
        text = self.text = self.text + "".join(map(chr, token_ids[len(self.text) :]))
        self.match_len = 0
        for size in _NGRAM_SIZES:
            if len(text) <= size or (start := text.rfind(text[-size:], 0, -1)) < 0:
                break
            self.match_end, self.match_len = start + size, size


class NgramProposer(Proposer):
    """The `Proposer` that needs no model. Its confidence grows with the length of the match."""

    runs_model = False

    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}

    def propose(self, drafts: Sequence[Draft]) -> list[DraftToken | None]:
        return [self._propose_one(draft) for draft in drafts]

    def remove_request(self, request_id: int) -> None:
        self._histories.pop(request_id, None)

    def _propose_one(self, draft: Draft) -> DraftToken | None:
        history = self._histories.setdefault(draft.request.id, _History())
        if not draft.token_ids:
            history.update(draft.request.sequences[0].token_ids)
        if not history.match_len:
            return None
        # If the continuation runs into the end of the history, the text is in a loop: repeat it.
        offset = len(draft.token_ids) % (len(history.text) - history.match_end)
        length = history.match_len + len(draft.token_ids)
        token_id = ord(history.text[history.match_end + offset])
        return DraftToken(token_id, length / (length + _EVEN_ODDS_NGRAM))
