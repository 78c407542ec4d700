import asyncio

import numpy as np
import pytest

from berth.audio.decoding import load_samples
from berth.audio.framing import decode_recording, encode_recording


@pytest.mark.parametrize("chunk_bytes", [3, 4096])
def test_a_recording_survives_any_chunking(chunk_bytes):
    samples = np.frombuffer(b"\n\n\n\n" * 100, np.float32)  # Only the first newline is special.

    async def rechunk():
        chunks = encode_recording(b'{"a": 1}', load_samples(samples))
        body = b"".join([chunk async for chunk in chunks])
        for start in range(0, len(body), chunk_bytes):
            yield body[start : start + chunk_bytes]

    header, recording = asyncio.run(decode_recording(rechunk()))
    assert header == b'{"a": 1}'
    np.testing.assert_array_equal(recording.read(0, 1000), samples)
