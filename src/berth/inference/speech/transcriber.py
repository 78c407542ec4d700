"""Transcribes a whole recording, one window after another."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace

import numpy as np

from berth.audio.mel import FRAMES_PER_SECOND, HOP_SAMPLES, WINDOW_FRAMES, LogMelSpectrogram
from berth.audio.recording import Recording
from berth.inference.async_engine import AsyncEngine
from berth.inference.core.request import EncoderDecoderRequest
from berth.inference.speech.decoding import TranscriptionParams
from berth.inference.speech.timestamps import FRAMES_PER_TIMESTAMP, align_tokens, split_words
from berth.inference.speech.vocabulary import WhisperVocabulary
from berth.inference.speech.window import Window, WindowResult
from berth.protocol.errors import FieldError
from berth.protocol.languages import LANGUAGES
from berth.protocol.transcripts import Beam, Segment, Transcript, Word

_MIN_AMPLITUDE = 1e-3  # This is -60 dB. On quieter audio, Whisper confidently invents a word.
_MAX_CONDITIONING_TEMPERATURE = 0.5  # Text sampled above this does not prompt the next window.


class Transcriber:
    """Runs Whisper's long-form algorithm on an engine. Concurrent recordings share its batches."""

    def __init__(self, vocab: WhisperVocabulary, engine: AsyncEngine, max_beams: int) -> None:
        self._vocab, self._engine, self._max_beams = vocab, engine, max_beams

    def check_params(self, params: TranscriptionParams) -> None:
        """Raise `ApiError` if this model or its KV cache cannot serve the request."""
        language = params.language
        if not self._vocab.config.is_multilingual:
            if language not in (None, "en") or params.task == "translate":
                field = "language" if params.task == "transcribe" else "model"
                raise FieldError(field, "this model supports only English. Use a multilingual one.")
        elif language and language not in self._vocab.language_ids:
            raise FieldError("language", f"this model does not support {LANGUAGES[language]}.")
        if params.num_beams > self._max_beams:
            problem = f"the KV cache holds only {self._max_beams} beams. Raise --kv-tokens."
            raise FieldError("num_beams", problem)

    async def transcribe(
        self, params: TranscriptionParams, recording: Recording
    ) -> AsyncIterator[tuple[Transcript, float]]:
        """After each window, yield the transcript so far and the seconds of audio that it covers.

        It yields at least once, and always the same growing `Transcript` object.
        """
        vocab, config = self._vocab, self._vocab.config
        mel = await asyncio.to_thread(LogMelSpectrogram, recording, config.num_mel_bins)
        language = params.language if config.is_multilingual else "en"
        # Without timestamps, there would be no way to tell where the next window should start.
        timestamps = params.timestamps or mel.num_frames > WINDOW_FRAMES
        params = replace(params, language=language, timestamps=timestamps)
        transcript = Transcript(
            task=params.task, language=LANGUAGES[language or "en"], duration=recording.seconds
        )
        previous = vocab.encode(f" {params.prompt.strip()}") if params.prompt.strip() else []
        start = 0
        while start < mel.num_frames:
            num_frames = min(WINDOW_FRAMES, mel.num_frames - start)
            window = Window(params, vocab, previous, start, num_frames)
            if result := await self._decode_window(window, recording, mel):
                params = replace(params, language=result.language)
                new_token_ids = await self._extend_transcript(transcript, window, result)
                previous = previous[-config.max_target_positions :] + new_token_ids
                is_unreliable = result.temperature > _MAX_CONDITIONING_TEMPERATURE
                if is_unreliable or not params.condition_on_previous_text:
                    previous = []
            start += result.num_consumed_frames if result else num_frames
            yield transcript, min(start / FRAMES_PER_SECOND, recording.seconds)
        if not start:
            yield transcript, recording.seconds

    async def _decode_window(
        self, window: Window, recording: Recording, mel: LogMelSpectrogram
    ) -> WindowResult | None:
        """Run one window through the engine. Returns None if it has no speech."""
        start, end = window.start_frame, window.start_frame + window.num_frames
        if np.ptp(recording.read(start * HOP_SAMPLES, end * HOP_SAMPLES)) < 2 * _MIN_AMPLITUDE:
            return None
        features = await asyncio.to_thread(mel.window, start)
        request = EncoderDecoderRequest(features, window.params.num_beams, window.generate_passes())
        outputs = [output async for _, output in self._engine.generate([request])]
        result: WindowResult = outputs[-1].result
        return None if result.is_silence else result

    async def _extend_transcript(
        self, transcript: Transcript, window: Window, result: WindowResult
    ) -> list[int]:
        """Add a window's segments, beams and words. Returns the tokens of the segments added."""
        decode, seek, token_ids = self._vocab.decode, window.start_frame, []
        transcript.language = LANGUAGES[result.language]
        for start_frame, end_frame, segment_ids in result.segments:
            text = decode(segment_ids)
            if text.strip() and start_frame != end_frame:
                token_ids += segment_ids
                # Whisper may predict a time beyond the audio, or before the last segment's end.
                earliest = transcript.segments[-1].end if transcript.segments else 0
                times = ((seek + frame) / FRAMES_PER_SECOND for frame in (start_frame, end_frame))
                start, end = (min(max(time, earliest), transcript.duration) for time in times)
                segment = Segment(
                    id=len(transcript.segments),
                    seek=seek,
                    start=start,
                    end=end,
                    text=text,
                    tokens=segment_ids,
                    temperature=result.temperature,
                    avg_logprob=result.avg_logprob,
                    compression_ratio=result.compression_ratio,
                    no_speech_prob=result.no_speech_prob,
                )
                transcript.segments.append(segment)
        if window.params.return_beams:
            for beam, score in result.ranking:
                text = decode(beam.token_ids).strip()
                transcript.beams.append(Beam(seek=seek, text=text, score=score))
        if result.alignment is not None:
            transcript.words += await asyncio.to_thread(self._align_words, window, result)
        return token_ids

    def _align_words(self, window: Window, result: WindowResult) -> list[Word]:
        token_ids = result.text_token_ids
        num_positions = min(window.num_frames, result.num_consumed_frames) // FRAMES_PER_TIMESTAMP
        times = [
            (window.start_frame + position * FRAMES_PER_TIMESTAMP) / FRAMES_PER_SECOND
            for position in align_tokens(result.alignment, len(token_ids), num_positions)
        ]
        words = split_words(token_ids, self._vocab.tokenizer.token_to_bytes, result.language)
        return [Word(word=text.strip(), start=times[i], end=times[j]) for text, i, j in words]
