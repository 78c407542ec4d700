"""Whisper's options and decoding rules, for the engine's sampler and beam search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from berth.inference.executor_interface import (
    RandomSamplingParams,
    SamplerOutput,
    SamplingMetadata,
    SamplingRow,
    SuppressionMask,
)
from berth.inference.sampling.beam_search import BeamSearch
from berth.inference.sampling.params import SamplingParams
from berth.inference.sampling.policy import DecodingPolicy, Hypothesis
from berth.inference.sampling.sampling_strategy import SamplingStrategy
from berth.inference.sampling.strategy import SearchStep
from berth.inference.speech.vocabulary import WhisperVocabulary

_MAX_INITIAL_TIMESTAMP = 50  # Timestamps are 20 ms apart, so this is one second.


@dataclass(frozen=True)
class TranscriptionParams:
    """How to transcribe one recording. The options follow Whisper's own `transcribe`.

    Attributes:
        language: A language code. None detects the language from the audio.
        prompt: Text to treat as if it preceded the recording.
        num_beams: The beam width at temperature 0, and the number of samples above it.
        patience: A beam search ends when `num_beams * patience` beams have finished.
        temperature: The temperature of the first attempt at each window.
        fallback: Whether to retry a poorly decoded window at higher temperatures.
        timestamps: Whether to decode timestamps. Audio longer than one window always needs them.
        return_beams: Whether the transcript lists each window's finished hypotheses.
    """

    task: Literal["transcribe", "translate"] = "transcribe"
    language: str | None = None
    prompt: str = ""
    num_beams: int = 1
    patience: float = 1
    length_penalty: float | None = None
    temperature: float = 0
    seed: int = 0
    fallback: bool = True
    condition_on_previous_text: bool = True
    timestamps: bool = True
    word_timestamps: bool = False
    return_beams: bool = False


class WhisperPolicy(DecodingPolicy):
    """Applies Whisper's token suppression, timestamp rules and length penalty."""

    def __init__(
        self, params: SamplingParams, options: TranscriptionParams, vocab: WhisperVocabulary
    ) -> None:
        # A window's text is decoded after it is split into segments, so hypotheses hold none.
        super().__init__(params, (), lambda token_id, is_first: b"")
        self._options, self._vocab = options, vocab

    def make_search(self) -> BeamSearch | SamplingStrategy:
        """Return a beam search at temperature 0, and otherwise `num_beams` independent samples."""
        if self.params.is_beam_search:
            return WhisperBeamSearch(self, self._options.patience)
        return SamplingStrategy(self)

    def make_metadata(
        self,
        hypothesis: Hypothesis,
        num_candidates: int,
        random_sample: RandomSamplingParams | None,
    ) -> SamplingMetadata:
        mask = self._make_mask(hypothesis.token_ids)
        return SamplingMetadata(num_candidates, random_sample, mask=mask)

    def score(self, hypothesis: Hypothesis, length: int | None = None) -> float:
        """Divide the log probability by the length, or by Google NMT's length penalty if set."""
        length = length or max(1, len(self._vocab.strip_eos(hypothesis.token_ids)))
        alpha = self._options.length_penalty
        divisor: float = length if alpha is None else ((5 + length) / 6) ** alpha
        return hypothesis.cumulative_logprob / divisor

    def _make_mask(self, token_ids: Sequence[int]) -> SuppressionMask:
        """Return the tokens that may not follow `token_ids`."""
        vocab, time_zero = self._vocab, self._vocab.first_timestamp_id
        banned: list[tuple[int, int | None]] = []
        if not token_ids:  # The output may not be blank.
            banned += [(vocab.space_id, vocab.space_id + 1), (vocab.eos_id, vocab.eos_id + 1)]
        if not self._options.timestamps:
            return SuppressionMask(vocab.suppressed_ids, banned)

        banned.append((vocab.no_timestamps_id, time_zero))
        if not token_ids:  # The output begins with an early timestamp.
            banned += [(0, time_zero), (time_zero + _MAX_INITIAL_TIMESTAMP + 1, None)]
            return SuppressionMask(vocab.suppressed_ids, banned, favored_from=time_zero)
        # Except for the first and last, timestamps come in pairs: a segment's end, and then the
        # next segment's start.
        after_timestamp = token_ids[-1] >= time_zero
        after_segment_end = after_timestamp and len(token_ids) > 1 and token_ids[-2] < time_zero
        if after_timestamp:
            banned.append((0, vocab.eos_id) if after_segment_end else (time_zero, None))
        # Timestamps never decrease, and a segment must end later than it starts.
        latest = next(i for i in reversed(token_ids) if i >= time_zero)
        banned.append((time_zero, latest if after_segment_end else latest + 1))
        return SuppressionMask(vocab.suppressed_ids, banned, favored_from=time_zero)


class WhisperBeamSearch(BeamSearch):
    """A beam search with Whisper's rules for which beams count as finished, and when to stop.

    It keeps the first `num_beams * patience` beams to finish, and never replaces one of them.
    Whisper has one end token, so the base class already examines the same candidates as it does.
    """

    def __init__(self, policy: DecodingPolicy, patience: float) -> None:
        super().__init__(policy)
        self._max_finished = max(1, round(self.num_seqs * patience))

    def _add_finished(self, beam: Hypothesis, place: int) -> bool:
        if is_kept := beam.finish_reason == "stop" and len(self.finished) < self._max_finished:
            self.finished.append(beam)
        return is_kept

    def _end_step(self, can_continue: bool) -> bool:
        if can_continue and len(self.finished) < self._max_finished:
            return False
        # If fewer than `num_beams` have finished, the best unfinished ones make up the number.
        self.finished += self._beams[: max(0, self.num_seqs - len(self.finished))]
        return True


class LogitsProbe:
    """A `SearchStrategy` that generates nothing. It only keeps the output for its prompt."""

    num_seqs = 1

    def __init__(self, metadata: SamplingMetadata) -> None:
        self._metadata = metadata

    def make_sampling_rows(self) -> list[SamplingRow]:
        return [(0, self._metadata)]

    def advance(self, outputs: list[SamplerOutput]) -> SearchStep:
        (self.output,) = outputs
        return [], []
