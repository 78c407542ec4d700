"""The soak test's requests. Each one returns a result that must be the same every time."""

import json
import socket
import time
from functools import partial

import numpy as np
import openai
import tritonclient.grpc as triton

from tests.support.speech import SENTENCES, encode_audio, synthesize_monologue, synthesize_speech

SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "maxLength": 12}}}
DECODING_MODES = {
    "greedy": {"temperature": 0},
    "sampled": {"seed": 7, "n": 2},
    "beams": {"extra_body": {"num_beams": 4}},
    "schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
        "extra_body": {"num_beams": 2},
    },
}


class StreamFailed(Exception):
    """A stream ended in an error event, which is the right outcome when its engine dies."""


def _read_events(stream):
    try:
        yield from stream
    except openai.APIConnectionError:
        raise
    except openai.APIError as error:
        if "engine stopped" not in error.message:
            raise
        raise StreamFailed from error


def chat(server, text, stream, **fields):
    messages = [{"role": "user", "content": text}]
    answer = server.client.chat.completions.create(
        model="text", messages=messages, max_tokens=32, stream=stream, **fields
    )
    if not stream:
        return [choice.message.content for choice in answer.choices]
    texts = [""] * fields.get("n", 1)
    for choice in (choice for chunk in _read_events(answer) for choice in chunk.choices):
        texts[choice.index] += choice.delta.content or ""
    return texts


def transcribe(server, file, stream, width):
    answer = server.client.audio.transcriptions.create(
        model="speech", file=file, stream=stream, extra_body={"num_beams": width}
    )
    return list(_read_events(answer))[-1].text if stream else answer.text


def transcribe_by_grpc(server, samples):
    audio = triton.InferInput("WAV", samples.shape, "FP32").set_data_from_numpy(samples)
    with triton.InferenceServerClient(server.grpc_address) as client:
        return client.infer("speech", [audio]).as_numpy("TRANSCRIPTS").tolist()


def send_bad_request(server, **fields):
    try:
        return chat(server, "Hello", False, **fields)
    except openai.BadRequestError as error:
        return error.param


def disconnect_early(server, path, media_type, body, fraction, seconds):
    """Send a fraction of a request, and disconnect without reading the response."""
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: {media_type}\r\n"
    head += f"Content-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(server.address) as connection:
        connection.sendall(head.encode() + body[: int(len(body) * fraction)])
        time.sleep(seconds)


def build_workload(server):
    """Yield each kind of request with a function that sends it."""
    for number, sentence in enumerate(SENTENCES):
        text = f"Continue this story. {sentence} " * (1 + 3 * number)
        for name, fields in DECODING_MODES.items():
            yield name, partial(chat, server, text, False, **fields)
            yield f"{name}, streamed", partial(chat, server, text, True, **fields)
        yield (
            "speech",
            partial(
                transcribe, server, encode_audio(synthesize_speech(sentence)), False, 1 + number % 5
            ),
        )
    long = encode_audio(synthesize_monologue(8)[0], "flac", "flac")
    yield "speech", partial(transcribe, server, long, False, 2)
    yield "speech, streamed", partial(transcribe, server, long, True, 1)
    for sentence in SENTENCES[:2]:
        yield (
            "speech by gRPC",
            partial(transcribe_by_grpc, server, np.float32([synthesize_speech(sentence)])),
        )
    for fields in ({"temperature": 9}, {"logit_bias": {"999999": 1}}):
        yield "bad request", partial(send_bad_request, server, **fields)

    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    upload = (
        "/v1/audio/transcriptions",
        "multipart/form-data; boundary=b",
        form + long + b"\r\n--b--",
    )
    requests = [upload]
    for stream in (False, True):
        body = {"prompt": "Once", "max_tokens": 500, "min_tokens": 500, "num_beams": 3}
        requests.append(
            ("/v1/completions", "application/json", json.dumps(body | {"stream": stream}).encode())
        )
    for request in requests:
        for fraction, seconds in ((0.5, 0.1), (1, 0), (1, 0.3), (1, 1.5)):
            yield (
                "client that leaves",
                partial(disconnect_early, server, *request, fraction, seconds),
            )
