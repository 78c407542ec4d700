"""Decodes one 30-second window, in several decoder passes over one encoder output."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

from berth.inference.core.request import DecoderPasses
from berth.inference.executor_interface import SamplingMetadata
from berth.inference.sampling.params import SamplingParams
from berth.inference.sampling.policy import Hypothesis
from berth.inference.speech.decoding import LogitsProbe, TranscriptionParams, WhisperPolicy
from berth.inference.speech.timestamps import split_segments
from berth.inference.speech.vocabulary import WhisperVocabulary

# These are the defaults of Whisper's own `transcribe`.
_TEMPERATURE_STEP = 0.2
_MAX_COMPRESSION_RATIO = 2.4  # Text that compresses better than this is repeating itself.
_MIN_AVG_LOGPROB = -1
_MAX_NO_SPEECH_PROB = 0.6


class WindowResult:
    """One attempt at transcribing a window, with the measures of its quality.

    Attributes:
        ranking: Each finished hypothesis and its score, best first. The rest describes the best.
        text_token_ids: The segments' tokens, without timestamps.
        alignment: The cross-attention scores, if word timestamps were asked for.
        needs_fallback: Whether the text is poor enough to retry at a higher temperature.
    """

    def __init__(
        self,
        window: "Window",
        ranking: list[tuple[Hypothesis, float]],
        language: str,
        temperature: float,
        no_speech_prob: float,
    ) -> None:
        self.ranking, self.language = ranking, language
        self.temperature, self.no_speech_prob = temperature, no_speech_prob
        self.alignment: Any = None

        vocab, best = window.vocab, ranking[0][0]
        token_ids = vocab.strip_eos(best.token_ids)
        self.segments, self.num_consumed_frames = split_segments(
            token_ids, vocab.first_timestamp_id, window.num_frames
        )
        self.text_token_ids = [i for s in self.segments for i in s.token_ids if i < vocab.eos_id]

        text = vocab.decode(token_ids).strip().encode()
        self.compression_ratio = len(text) / len(zlib.compress(text))
        self.avg_logprob = logprob = best.cumulative_logprob / (len(token_ids) + 1)
        self.is_silence = no_speech_prob > _MAX_NO_SPEECH_PROB and logprob <= _MIN_AVG_LOGPROB
        is_poor = self.compression_ratio > _MAX_COMPRESSION_RATIO or logprob < _MIN_AVG_LOGPROB
        self.needs_fallback = is_poor and not self.is_silence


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
            policy = self._make_policy(len(prompt), attempt, temperature)
            search = policy.make_search()
            yield prompt, search
            scored = ((hypothesis, policy.score(hypothesis)) for hypothesis in search.finished)
            ranking = sorted(scored, key=lambda pair: -pair[1])
            result = WindowResult(self, ranking, language, temperature, no_speech_prob)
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

    def _make_policy(self, prompt_len: int, attempt: int, temperature: float) -> WhisperPolicy:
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
        return WhisperPolicy(sampling, self.params, self.vocab)
