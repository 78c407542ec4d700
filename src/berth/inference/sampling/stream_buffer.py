"""What has been sent of each choice, and what may be sent next."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from berth.inference.sampling.hypothesis import FinishReason, Hypothesis, Rules, TokenLogprob


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    index: int
    text: str
    logprobs: Sequence[TokenLogprob]
    # Only in a choice's last update.
    finish_reason: FinishReason | None = None
    token_ids: Sequence[int] = ()
    score: float | None = None


class StreamBuffer:
    """For one choice, or for all of a search's choices: they share whatever is sent early."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._sent_characters = 0
        self._sent_logprobs = 0

    def settle(
        self, contenders: list[Hypothesis], indices: Sequence[int]
    ) -> list[CompletionOutput]:
        """Sends what is common to all the hypotheses that these choices could still come from."""
        if not self._rules.options.stream:
            return []
        unsent = [self._rules.settled_text(h)[self._sent_characters :] for h in contenders]
        text = os.path.commonprefix(unsent)
        if not text:
            return []
        self._sent_characters += len(text)
        logprobs = self._settled_logprobs(contenders)
        self._sent_logprobs += len(logprobs)
        return [CompletionOutput(index, text, logprobs) for index in indices]

    def finish(self, hypothesis: Hypothesis, index: int) -> CompletionOutput:
        return CompletionOutput(
            index,
            hypothesis.text[self._sent_characters :],
            hypothesis.logprobs[self._sent_logprobs :],
            hypothesis.finish_reason,
            hypothesis.tokens,
            self._rules.score(hypothesis) if self._rules.options.num_beams else None,
        )

    def _settled_logprobs(self, contenders: list[Hypothesis]) -> list[TokenLogprob]:
        """Entries that all contenders share, and whose text has been sent in full."""
        first = contenders[0]
        settled = []
        unsent = (h.logprobs[self._sent_logprobs :] for h in contenders)
        for after, (entry, *others) in enumerate(
            zip(*unsent, strict=False), self._sent_logprobs + 1
        ):
            end = (
                first.logprobs[after].text_offset
                if after < len(first.logprobs)
                else len(first.text)
            )
            if (
                any(other is not entry for other in others)
                or max(end, entry.text_offset + 1) > self._sent_characters
            ):
                break
            settled.append(entry)
        return settled
