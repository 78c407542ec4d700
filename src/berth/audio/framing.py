"""The wire format of a recording between Berth's processes: a line of JSON, then raw samples."""

from collections.abc import AsyncIterable, AsyncIterator

from berth.audio.recording import Recording

_CHUNK_BYTES = 2**18


async def encode_recording(header: bytes, recording: Recording) -> AsyncIterator[bytes]:
    """Yield a request body in chunks. `header` must not contain a newline."""
    yield header + b"\n"
    for offset in range(0, recording.size_bytes, _CHUNK_BYTES):
        yield recording.read_bytes(offset, _CHUNK_BYTES)


async def decode_recording(chunks: AsyncIterable[bytes]) -> tuple[bytes, Recording]:
    """Return the header and the recording of a body that `encode_recording` produced."""
    header, recording, newline = b"", Recording(), b""
    async for chunk in chunks:
        if not newline:
            header, newline, chunk = (header + chunk).partition(b"\n")
        recording.append(chunk)
    return header, recording
