"""How a recording travels between Berth's own processes: a line of JSON, and then its samples."""

from collections.abc import AsyncIterable, AsyncIterator

from berth.audio.recording import Recording

_PIECE_BYTES = 2**18


async def encode_recording(head: bytes, recording: Recording) -> AsyncIterator[bytes]:
    yield head + b"\n"
    for offset in range(0, recording.size_bytes, _PIECE_BYTES):
        yield recording.read_bytes(offset, _PIECE_BYTES)


async def decode_recording(pieces: AsyncIterable[bytes]) -> tuple[bytes, Recording]:
    head, recording, in_samples = b"", Recording(), False
    async for data in pieces:
        if not in_samples:
            head, newline, data = (head + data).partition(b"\n")
            in_samples = bool(newline)
        recording.append(data)
    return head, recording
