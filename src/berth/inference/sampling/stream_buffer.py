"""Tracks how much of a completion has been streamed, and what is safe to stream next."""

import os
from collections.abc import Sequence

from berth.inference.sampling.policy import DecodingPolicy, Hypothesis, TokenLogprob
from berth.inference.sampling.strategy import CompletionOutput


class StreamBuffer:
    """Holds back text until it can no longer change.

    Each sample has its own buffer. All the completions of a beam search share one, because only
    the text that every beam agrees on is sent early.
    """

    def __init__(self, policy: DecodingPolicy) -> None:
        self._policy = policy
        self._num_sent_chars = 0
        self._num_sent_logprobs = 0

    def flush(self, hypotheses: list[Hypothesis], indices: Sequence[int]) -> list[CompletionOutput]:
        """Return, for each completion in `indices`, the new text common to all the hypotheses."""
        if not self._policy.params.stream:
            return []
        unsent = [self._policy.get_stable_text(h)[self._num_sent_chars :] for h in hypotheses]
        text = os.path.commonprefix(unsent)
        if not text:
            return []
        self._num_sent_chars += len(text)
        logprobs = self._find_stable_logprobs(hypotheses)
        self._num_sent_logprobs += len(logprobs)
        return [CompletionOutput(index, text, logprobs) for index in indices]

    def finish(self, hypothesis: Hypothesis, index: int) -> CompletionOutput:
        """Return a completion's last output, with everything that has not been sent."""
        return CompletionOutput(
            index,
            hypothesis.text[self._num_sent_chars :],
            hypothesis.logprobs[self._num_sent_logprobs :],
            hypothesis.finish_reason,
            hypothesis.token_ids,
            self._policy.score(hypothesis) if self._policy.params.num_beams else None,
            hypothesis.stop_reason,
        )

    def _find_stable_logprobs(self, hypotheses: list[Hypothesis]) -> list[TokenLogprob]:
        """Return the unsent entries that all hypotheses share, and whose text is fully sent."""
        first, stable = hypotheses[0], []
        unsent = zip(*(h.logprobs[self._num_sent_logprobs :] for h in hypotheses), strict=False)
        for next_index, (entry, *others) in enumerate(unsent, self._num_sent_logprobs + 1):
            is_last = next_index == len(first.logprobs)
            end = len(first.text) if is_last else first.logprobs[next_index].text_offset
            # A token that holds only part of a character waits for that character.
            is_sent = max(end, entry.text_offset + 1) <= self._num_sent_chars
            if not is_sent or any(other is not entry for other in others):
                break
            stable.append(entry)
        return stable
