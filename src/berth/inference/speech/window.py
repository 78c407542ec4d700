"""All the passes over one window: its language, whether it has speech, its text, its alignment."""

import math
import zlib
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

from berth.inference.executor_interface import SamplingMetadata
from berth.inference.sampling.strategy import SearchStrategy
from berth.inference.speech import decoding
from berth.inference.speech.segments import Cut, cut_window
from berth.inference.speech.vocabulary import Vocabulary
from berth.protocol.speech import SpeechRequest

_TEMPERATURE_STEP = 0.2
_MOST_COMPRESSION = 2.4  # above it, the text repeats itself
_LEAST_LOGPROB = -1
_MOST_NO_SPEECH = 0.6

Pass = tuple[list[int], SearchStrategy]


@dataclass(frozen=True)
class Heard:
    language: str
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    cut: Cut
    ranking: list[tuple[decoding.Attempt, float]]
    alignment: Any = None  # scores for the prompt's control tokens, the text and the end

    @property
    def is_silence(self) -> bool:
        return self.no_speech_prob > _MOST_NO_SPEECH and self.avg_logprob <= _LEAST_LOGPROB

    @property
    def is_doubtful(self) -> bool:
        poor = self.compression_ratio > _MOST_COMPRESSION or self.avg_logprob < _LEAST_LOGPROB
        return poor and not self.is_silence


@dataclass(frozen=True)
class Window:
    request: SpeechRequest
    words: Vocabulary
    language: str | None
    previous: list[int]  # the text before it
    start_frame: int
    frames: int
    timestamps: bool

    def passes(self) -> Generator[Pass, None, Heard]:
        words, request, language = self.words, self.request, self.language
        previous = self.previous[1 - words.context // 2 :]
        opening = [words.previous, *previous, words.start] if previous else [words.start]
        look = decoding.Look(
            SamplingMetadata(logprob_token_ids=[words.no_speech, *words.languages.values()])
        )
        if language is None:  # it is told from the audio alone
            yield [words.start], look
            language = max(zip(look.answer.requested_logprobs[1:], words.languages, strict=True))[1]
        if previous or self.language:
            yield opening, look
        no_speech_prob = math.exp(look.answer.requested_logprobs[0])

        task = [words.languages[language], words.tasks[request.task]] if words.multilingual else []
        prompt = [*opening, *task, *[words.no_timestamps] * (not self.timestamps)]
        most_tokens = min(words.context // 2, words.context + 1 - len(prompt))
        rules = decoding.Rules(words, self.timestamps, most_tokens)
        for number, temperature in enumerate(self._temperatures()):
            search: decoding.Beams | decoding.Samples
            if request.beam_width > 1 and not temperature:
                search = decoding.Beams(rules, request.beam_width, request.patience)
            else:
                seed = (request.seed * 2**32 + self.start_frame) * 8 + number
                search = decoding.Samples(rules, request.beam_width, temperature, seed)
            yield prompt, search
            ranking = decoding.ranked(search.finished, request.length_penalty)
            (tokens, logprob), _ = ranking[0]
            text = words.text(list(tokens)).strip().encode()
            ratio, mean = len(text) / len(zlib.compress(text)), logprob / (len(tokens) + 1)
            cut = cut_window(tokens, words.first_timestamp, self.frames)
            heard = Heard(language, temperature, mean, ratio, no_speech_prob, cut, ranking)
            if not heard.is_doubtful:
                break

        text_tokens = [
            token for piece in heard.cut.pieces for token in piece.tokens if token < words.end
        ]
        if request.wants_word_timestamps and text_tokens and not heard.is_silence:
            look = decoding.Look(SamplingMetadata(return_alignment=True))
            yield [words.start, *task, words.no_timestamps, *text_tokens, words.end], look
            heard = replace(heard, alignment=look.answer.alignment)
        return heard

    def _temperatures(self) -> list[float]:
        first = self.request.initial_temperature
        count = int((1 - first) / _TEMPERATURE_STEP + 1e-6) if self.request.fallback else 0
        return [round(first + step * _TEMPERATURE_STEP, 6) for step in range(count + 1)]
