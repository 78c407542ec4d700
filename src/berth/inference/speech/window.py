"""Decodes one 30-second window, in several decoder passes over one encoder output."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

from berth.inference.core.request import DecoderPasses
from berth.inference.executor_interface import SamplingMetadata
from berth.inference.sampling.beam_search import BeamSearch
from berth.inference.sampling.params import SamplingParams
from berth.inference.sampling.policy import Hypothesis
from berth.inference.sampling.sampler import Sampler
from berth.inference.speech.decoding import (
    LogitsProbe,
    TranscriptionParams,
    WhisperBeamScorer,
    WhisperPolicy,
    strip_eos,
)
from berth.inference.speech.timestamps import WindowSegment, split_segments
from berth.inference.speech.vocabulary import WhisperVocabulary

# These are the defaults of Whisper's own `transcribe`.
_TEMPERATURE_STEP = 0.2
_MAX_COMPRESSION_RATIO = 2.4  # Text that compresses better than this is repeating itself.
_MIN_AVG_LOGPROB = -1
_MAX_NO_SPEECH_PROB = 0.6

Ranking = list[tuple[Hypothesis, float]]  # Each finished hypothesis and its score, best first.


@dataclass
class WindowResult:
    """The transcription of one window, with the measures of its quality."""

    language: str
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    segments: list[WindowSegment]
    num_consumed_frames: int
    text_token_ids: list[int]  # The segments' tokens, without timestamps.
    ranking: Ranking
    alignment: Any = None  # The cross-attention scores, if word timestamps were asked for.

    @property
    def is_silence(self) -> bool:
        return self.no_speech_prob > _MAX_NO_SPEECH_PROB and self.avg_logprob <= _MIN_AVG_LOGPROB

    @property
    def needs_fallback(self) -> bool:
        is_repetitive = self.compression_ratio > _MAX_COMPRESSION_RATIO
        return (is_repetitive or self.avg_logprob < _MIN_AVG_LOGPROB) and not self.is_silence


@dataclass(frozen=True)
class Window:
    """One window of a recording, and the text that precedes it."""

    params: TranscriptionParams
    vocab: WhisperVocabulary
    previous_token_ids: list[int]
    start_frame: int
    num_frames: int

    def generate_passes(self) -> DecoderPasses:
        """Yield the passes that detect language and speech, transcribe, and align the words.

        The engine runs each pass to its end before it resumes this generator, which then
        returns a `WindowResult`.
        """
        vocab, params, language = self.vocab, self.params, self.params.language
        previous = self.previous_token_ids[1 - vocab.config.max_target_positions // 2 :]
        context = [vocab.previous_text_id, *previous] if previous else []
        probed_ids = [vocab.no_speech_id, *vocab.language_ids.values()]
        probe = LogitsProbe(SamplingMetadata(logprob_token_ids=probed_ids))
        if language is None:  # The language is detected from the audio, without the previous text.
            yield [vocab.start_id], probe
            logprobs = probe.output.requested_logprobs[1:]
            language = max(zip(logprobs, vocab.language_ids, strict=True))[1]
        if previous or params.language:  # Otherwise, the pass above had this very prompt.
            yield [*context, vocab.start_id], probe
        no_speech_prob = math.exp(probe.output.requested_logprobs[0])

        task_ids = []
        if vocab.config.is_multilingual:
            task_ids = [vocab.language_ids[language], vocab.task_ids[params.task]]
        prompt = [*context, vocab.start_id, *task_ids]
        if not params.timestamps:
            prompt.append(vocab.no_timestamps_id)
        for attempt, temperature in enumerate(self._list_temperatures()):
            policy, search = self._make_search(len(prompt), attempt, temperature)
            yield prompt, search
            scored = ((hypothesis, policy.score(hypothesis)) for hypothesis in search.finished)
            ranking = sorted(scored, key=lambda pair: -pair[1])
            result = self._make_result(ranking, language, temperature, no_speech_prob)
            if not result.needs_fallback:
                break

        if params.word_timestamps and result.text_token_ids and not result.is_silence:
            probe = LogitsProbe(SamplingMetadata(return_alignment=True))
            prefix = [vocab.start_id, *task_ids, vocab.no_timestamps_id]
            yield [*prefix, *result.text_token_ids, vocab.eos_id], probe
            result.alignment = probe.output.alignment
        return result

    def _list_temperatures(self) -> list[float]:
        first = self.params.temperature
        num_retries = int((1 - first) / _TEMPERATURE_STEP + 1e-6) if self.params.fallback else 0
        return [round(first + retry * _TEMPERATURE_STEP, 6) for retry in range(num_retries + 1)]

    def _make_search(
        self, prompt_len: int, attempt: int, temperature: float
    ) -> tuple[WhisperPolicy, BeamSearch | Sampler]:
        """Return a beam search at temperature 0, and otherwise `num_beams` independent samples."""
        width, max_len = self.params.num_beams, self.vocab.config.max_target_positions
        sampling = SamplingParams(
            max_tokens=min(max_len // 2, max_len + 1 - prompt_len),
            n=width,
            num_beams=None if temperature else width,
            stop_token_ids=frozenset([self.vocab.eos_id]),
            temperature=temperature,
            # Each window and each attempt gets its own random numbers.
            seed=(self.params.seed * 2**32 + self.start_frame) * 8 + attempt,
        )
        policy = WhisperPolicy(sampling, self.params, self.vocab)
        if sampling.is_beam_search:
            return policy, BeamSearch(policy, WhisperBeamScorer(width, self.params.patience))
        return policy, Sampler(policy)

    def _make_result(
        self, ranking: Ranking, language: str, temperature: float, no_speech_prob: float
    ) -> WindowResult:
        vocab, best = self.vocab, ranking[0][0]
        token_ids = strip_eos(best)
        text = vocab.decode(token_ids).strip().encode()
        segments, consumed = split_segments(token_ids, vocab.first_timestamp_id, self.num_frames)
        return WindowResult(
            language=language,
            temperature=temperature,
            avg_logprob=best.cumulative_logprob / (len(token_ids) + 1),
            compression_ratio=len(text) / len(zlib.compress(text)),
            no_speech_prob=no_speech_prob,
            segments=segments,
            num_consumed_frames=consumed,
            text_token_ids=[i for each in segments for i in each.token_ids if i < vocab.eos_id],
            ranking=ranking,
        )
