"""Uploads an audio file to a server, and follows the progress of its transcription."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import aiohttp

from berth.client.connection import Connection, ResponseError, read_events
from berth.errors import BerthError, InputError
from berth.protocol.errors import ApiError
from berth.protocol.parsing import validate_request
from berth.protocol.speech import SpeechRequest
from berth.protocol.transcripts import Transcript

ProgressCallback = Callable[[float, float], None]
"""Receives the seconds of audio that are done, and the duration of the whole file."""


class TranscriptionClient:
    """Transcribes files with one set of request fields, and formats the transcripts."""

    def __init__(self, *, translate: bool, word_timestamps: bool, **fields: object) -> None:
        """Check the fields now, so that a mistake is found before any model is loaded."""
        granularities = {"timestamp_granularities": ["word"] if word_timestamps else []}
        try:
            self._request = validate_request(SpeechRequest, fields | granularities)
        except ApiError as error:
            raise InputError(str(error), code="invalid_value") from error
        self._route = "/v1/audio/translations" if translate else "/v1/audio/transcriptions"
        # Only a stream reports progress, and only verbose_json has all that any format needs.
        self._form_fields = {key: str(value) for key, value in fields.items() if value is not None}
        self._form_fields |= {"stream": "true", "response_format": "verbose_json"}
        if word_timestamps:
            self._form_fields["timestamp_granularities"] = "word"

    def transcribe(
        self, connection: Connection, path: Path, on_progress: ProgressCallback
    ) -> bytes:
        """Return the transcript of one file, in the requested format."""
        try:
            file = path.open("rb")
        except OSError as error:
            message = f"The file cannot be read: {error.strerror}."
            raise InputError(message, code="file_unreadable") from error
        with file:
            form = aiohttp.FormData(self._form_fields)
            form.add_field("file", file, filename="audio")
            transcript = asyncio.run(self._upload(connection, form, on_progress))
        request = self._request
        return transcript.render(request.response_format, request.wants_word_timestamps)[0]

    async def _upload(
        self, connection: Connection, form: aiohttp.FormData, on_progress: ProgressCallback
    ) -> Transcript:
        try:
            async with connection.request(self._route, form) as response:
                async for event in read_events(response):
                    if event["type"] == "transcript.text.done":
                        return Transcript.model_validate(event)
                    on_progress(event["seconds"], event["duration"])
        except ResponseError as error:
            # Every 4xx is bad input here, such as a proxy's HTML page for a file that is too large.
            error_type = InputError if 400 <= error.status < 500 else BerthError
            raise error_type(str(error), code=error.code) from error
        raise BerthError("The server's response has no transcript.", code="stream_cut")
