"""A whole recording, window by window."""

import asyncio
from collections.abc import AsyncIterator

import numpy as np

from berth.audio.mel import FRAMES_PER_SECOND, HOP_SAMPLES, WINDOW_FRAMES, LogMelSpectrogram
from berth.audio.recording import Recording
from berth.inference.async_engine import AsyncEngine
from berth.inference.core.request import EncoderDecoderRequest, RequestOutput
from berth.inference.speech import alignment
from berth.inference.speech.segments import FRAMES_A_TIMESTAMP
from berth.inference.speech.vocabulary import Vocabulary
from berth.inference.speech.window import Heard, Window
from berth.protocol.errors import ApiError, FieldError
from berth.protocol.languages import LANGUAGES
from berth.protocol.speech import SpeechRequest
from berth.protocol.transcripts import Beam, Segment, Transcript, Word

_QUIETEST = 1e-3  # -60 dB. Given less, Whisper makes up a word and is sure of it.
_HOTTEST_CONTEXT = 0.5  # text that needed more is not shown to the next window


class Transcriber:
    def __init__(
        self, words: Vocabulary, worker: AsyncEngine, mel_bins: int, most_beams: int
    ) -> None:
        self._words = words
        self._worker = worker
        self._mel_bins = mel_bins
        self._most_beams = most_beams

    def check(self, request: SpeechRequest) -> None:
        words, language = self._words, request.language
        if not words.multilingual and (language not in (None, "en") or request.task == "translate"):
            raise FieldError(
                "language" if request.task == "transcribe" else "model",
                "this model knows only English.",
            )
        if language and words.multilingual and language not in words.languages:
            raise FieldError("language", f"this model does not know {LANGUAGES[language]}.")
        if request.beam_width > self._most_beams:
            raise FieldError(
                "num_beams", f"the cache holds {self._most_beams}; raise --kv-tokens for more."
            )

    async def run(
        self, request: SpeechRequest, recording: Recording
    ) -> AsyncIterator[tuple[Transcript, float]]:
        """After each window: the one transcript, as it has grown, and the seconds done."""
        words = self._words
        spectrogram = await asyncio.to_thread(LogMelSpectrogram, recording, self._mel_bins)
        language = request.language if words.multilingual else "en"
        transcript = Transcript(
            task=request.task, language=LANGUAGES[language or "en"], duration=recording.seconds
        )
        previous = words.encode(f" {request.prompt.strip()}") if request.prompt.strip() else []
        # Only timestamps can tell where to go on from.
        timestamps = request.timestamps or spectrogram.num_frames > WINDOW_FRAMES
        start = 0
        while start < spectrogram.num_frames:
            frames = done = min(WINDOW_FRAMES, spectrogram.num_frames - start)
            samples = recording.read(start * HOP_SAMPLES, (start + frames) * HOP_SAMPLES)
            if np.ptp(samples) >= 2 * _QUIETEST:
                window = Window(request, words, language, previous, start, frames, timestamps)
                features = await asyncio.to_thread(spectrogram.window, start)
                heard = await self._hear(
                    EncoderDecoderRequest(features, request.beam_width, window.passes())
                )
                if not heard.is_silence:
                    language, done = heard.language, heard.cut.frames_done
                    transcript.language = LANGUAGES[language]
                    previous = previous[-words.context :] + self._add_segments(
                        transcript, heard, start
                    )
                    if request.return_beams:
                        transcript.beams += [
                            Beam(
                                seek=start, text=words.text(list(each.tokens)).strip(), score=score
                            )
                            for each, score in heard.ranking
                        ]
                    if heard.alignment is not None:
                        transcript.words += await asyncio.to_thread(
                            self._timed_words, heard, start, frames
                        )
                    if (
                        heard.temperature > _HOTTEST_CONTEXT
                        or not request.condition_on_previous_text
                    ):
                        previous = []
            start += done
            yield transcript, min(start / FRAMES_PER_SECOND, recording.seconds)
        if not start:
            yield transcript, recording.seconds

    async def _hear(self, job: EncoderDecoderRequest) -> Heard:
        ended: asyncio.Queue[RequestOutput] = asyncio.Queue()
        job_id = self._worker.submit(job, ended.put_nowait)
        try:
            progress = await ended.get()
        finally:
            self._worker.cancel(job_id)
        if progress.error:
            raise ApiError(progress.error, status=500)
        heard: Heard = progress.result
        return heard

    def _add_segments(self, transcript: Transcript, heard: Heard, start: int) -> list[int]:
        """Returns their tokens."""
        tokens = []
        for piece in heard.cut.pieces:
            text = self._words.text(piece.tokens)
            if text.strip() and piece.start_frame != piece.end_frame:
                tokens += piece.tokens
                # Whisper may name a time beyond the audio, or beyond where it then goes on from.
                earliest = transcript.segments[-1].end if transcript.segments else 0
                times = ((start + frame) / FRAMES_PER_SECOND for frame in piece[:2])
                begins, ends = (min(max(time, earliest), transcript.duration) for time in times)
                segment = Segment(
                    id=len(transcript.segments),
                    seek=start,
                    start=begins,
                    end=ends,
                    text=text,
                    tokens=piece.tokens,
                    temperature=heard.temperature,
                    avg_logprob=heard.avg_logprob,
                    compression_ratio=heard.compression_ratio,
                    no_speech_prob=heard.no_speech_prob,
                )
                transcript.segments.append(segment)
        return tokens

    def _timed_words(self, heard: Heard, start: int, frames: int) -> list[Word]:
        words = self._words
        tokens = [
            token for piece in heard.cut.pieces for token in piece.tokens if token < words.end
        ]
        positions = min(frames, heard.cut.frames_done) // FRAMES_A_TIMESTAMP
        starts = alignment.token_starts(heard.alignment, len(tokens), positions)
        times = [(start + position * FRAMES_A_TIMESTAMP) / FRAMES_PER_SECOND for position in starts]
        found = alignment.split_words(tokens, words.tokenizer.token_bytes, heard.language)
        return [
            Word(word=text.strip(), start=times[first], end=times[end])
            for text, first, end in found
        ]
