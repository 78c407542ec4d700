"""KServe's HTTP and gRPC APIs on a real server, through `tritonclient`."""

import asyncio
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.servers import fetch, run_server
from tests.support.speech import RATE, SENTENCES, normalize_words, synthesize_speech

PREFIX = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


@pytest.fixture(params=["grpc", "http"])
def triton(request, speech_server):
    """The client module for one transport, and a function that connects."""
    module = getattr(tritonclient, request.param)
    address = (
        speech_server.grpc_address
        if request.param == "grpc"
        else speech_server.url.removeprefix("http://")
    )
    return module, lambda: module.InferenceServerClient(address)


def make_inputs(module, **arrays):
    return [
        module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]


def pad_batch(*clips, seconds=10):
    audio = np.stack([np.pad(clip, (0, seconds * RATE - len(clip))) for clip in clips])
    lengths = np.array([[len(clip)] for clip in clips], np.int32)
    return {
        "WAV": audio,
        "WAV_LENS": lengths,
        "TEXT_PREFIX": np.array([[PREFIX]] * len(clips), object),
    }


def int_column(*values):
    return np.array([[value] for value in values], np.int32)


def get_transcripts(result):
    return [text.decode() for text in result.as_numpy("TRANSCRIPTS")]


def make_noisy_clip():
    samples = synthesize_speech(SENTENCES[1])
    return samples + np.random.default_rng(1).normal(0, 0.17, len(samples)).astype(np.float32)


def test_each_beam_width_gives_the_same_text_alone_concurrently_and_in_a_batch(triton):
    module, connect = triton

    def transcribe(width):
        inputs = make_inputs(module, **pad_batch(make_noisy_clip()), NUM_BEAMS=int_column(width))
        with connect() as client:
            outputs = [module.InferRequestedOutput("TRANSCRIPTS")]
            return get_transcripts(
                client.infer("whisper", inputs, outputs=outputs, request_id="7")
            )[0]

    alone = [transcribe(width) for width in (3, 1, 5)]
    assert len(set(alone)) > 1
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(transcribe, (3, 1, 5))) == alone
    batch = pad_batch(*[make_noisy_clip()] * 3, seconds=60)  # beyond gRPC's usual 4 MiB
    with connect() as client:
        assert (
            get_transcripts(
                client.infer("whisper", make_inputs(module, **batch, beam_Size=int_column(3, 1, 5)))
            )
            == alone
        )
        bare = make_inputs(module, WAV=batch["WAV"][:1])
        assert (
            get_transcripts(
                client.infer("whisper", bare, parameters={"Beam_Width": 1, "language": "en"})
            )
            == alone[1:2]
        )


def test_health_metadata_config_and_statistics_are_reported(triton):
    module, connect = triton
    as_json = {"as_json": True} if module is tritonclient.grpc else {}
    with connect() as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("org/text", "1") and not client.is_model_ready("other")
        assert client.get_server_metadata(**as_json)["name"] == "berth"
        assert client.get_model_metadata("whisper", **as_json)["inputs"][0]["datatype"] == "FP32"
        config = client.get_model_config("whisper", **as_json)
        lengths = config.get("config", config)["input"][1]
        assert (lengths["data_type"], lengths["optional"]) == ("TYPE_INT32", True)
        index = client.get_model_repository_index(**as_json)
        assert [model["state"] for model in (index["models"] if as_json else index)] == [
            "READY"
        ] * 2

        client.infer("whisper", make_inputs(module, WAV=np.zeros((2, RATE), np.float32)))
        statistics = client.get_inference_statistics(model_name="", **as_json)["model_stats"][0]
    phases = ("compute_input", "compute_infer", "compute_output")
    assert statistics["last_inference"]
    assert all(int(statistics["inference_stats"][phase]["ns"]) for phase in ("queue", *phases))
    for batch in statistics["batch_stats"]:
        assert len({batch[phase]["count"] for phase in phases}) == 1


SECOND = np.full((1, RATE), 0.1, np.float32)


@pytest.mark.parametrize(
    ("arrays", "problem"),
    [
        ({"WAV": SECOND, "BEAMS": int_column(2)}, "BEAMS: is not an input"),
        ({"WAV": SECOND[0]}, "WAV: has the shape"),
        ({"WAV": SECOND[:, :0]}, "WAV: has no samples"),
        ({"WAV": SECOND.astype(np.float64)}, "is FP64, and should be FP32"),
        ({"WAV": SECOND * np.nan}, "NaN"),
        ({"WAV_LENS": int_column(1)}, "WAV: is required"),
        ({"WAV": SECOND, "WAV_LENS": int_column(RATE + 1)}, "WAV_LENS: is 16001"),
        ({"WAV": SECOND, "NUM_BEAMS": int_column(1, 2)}, "NUM_BEAMS: has the shape"),
        ({"WAV": SECOND, "NUM_BEAMS": int_column(0)}, "num_beams: should be greater"),
        (
            {"WAV": SECOND, "TEXT_PREFIX": np.array([["<|startoftranscript|><|xx|>"]], object)},
            "'xx'",
        ),
        ({"WAV": SECOND, "TEXT_PREFIX": np.array([["hello"]], object)}, "TEXT_PREFIX: is 'hello'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_tensor_is_refused_by_name(triton, arrays, problem):
    module, connect = triton
    with connect() as client, pytest.raises(InferenceServerException, match=problem) as refusal:
        client.infer("whisper", make_inputs(module, **arrays))
    assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_json_tensors_are_accepted_with_gzip_and_validated(speech_server):
    module, samples = tritonclient.http, synthesize_speech(SENTENCES[2])[None]
    audio = module.InferInput("WAV", samples.shape, "FP32").set_data_from_numpy(
        samples, binary_data=False
    )
    outputs = [module.InferRequestedOutput("TRANSCRIPTS", binary_data=False)]
    with module.InferenceServerClient(speech_server.url.removeprefix("http://")) as client:
        result = client.infer(
            "whisper", [audio], outputs=outputs, request_compression_algorithm="gzip"
        )
    assert normalize_words(result.as_numpy("TRANSCRIPTS")[0]) == normalize_words(SENTENCES[2])
    for data, shape in [
        ([1, 2], [1, 3]),
        (["a"], [1, 1]),
        ([[1], [2, 3]], [1, 3]),
        ([], [0, 2**30, 2**30, 2**30]),
    ]:
        body = {"inputs": [{"name": "WAV", "datatype": "FP32", "shape": shape, "data": data}]}
        status, answer = fetch(f"{speech_server.url}/v2/models/whisper/infer", body)
        assert status == 400 and answer["error"].startswith("WAV: ")


def test_a_grpc_stream_outlives_a_bad_request(speech_server):
    module = tritonclient.grpc.aio
    prompt = {"text_input": np.array([["a"]], object), "max_tokens": int_column(6)}

    async def requests():
        yield {"model_name": "other", "inputs": make_inputs(module, WAV=SECOND)}
        yield {
            "model_name": "whisper",
            "inputs": make_inputs(module, **pad_batch(synthesize_speech(SENTENCES[2]))),
        }
        yield {
            "model_name": "org/text",
            "inputs": make_inputs(module, **prompt, stream=np.array([[True]])),
        }

    async def collect_results():
        async with module.InferenceServerClient(speech_server.grpc_address) as client:
            return [pair async for pair in client.stream_infer(requests())]

    (_, error), *pairs = asyncio.run(collect_results())
    (transcribed,) = (
        result for result, _ in pairs if result.get_response().model_name == "whisper"
    )
    streamed_text = b"".join(
        result.as_numpy("text_output")[0] for result, _ in pairs if result is not transcribed
    )
    assert "'other'" in str(error) and normalize_words(
        get_transcripts(transcribed)[0]
    ) == normalize_words(SENTENCES[2])
    whole = fetch(
        f"{speech_server.url}/v2/models/org/text/generate", {"text_input": "a", "max_tokens": 6}
    )
    assert streamed_text.decode() == whole[1]["text_output"]


def test_generate_matches_the_completions_route(speech_server):
    url = f"{speech_server.url}/v2/models/org/text/versions/1/generate"
    fields = {"text_input": "ab", "bad_words": "", "stop_words": "", "pad_id": 2}
    fields["parameters"] = {"beam_width": 4, "max_tokens": 8}
    answer = fetch(url, fields | {"num_return_sequences": 2})[1]
    completion = {"prompt": "ab", "num_beams": 4, "n": 2, "max_tokens": 8, "return_token_ids": True}
    choices = fetch(f"{speech_server.url}/v1/completions", completion)[1]["choices"]
    assert answer["text_output"] == [choice["text"] for choice in choices]
    assert answer["cum_log_probs"] == pytest.approx(
        [c["score"] * len(c["token_ids"]) for c in choices]
    )

    with urllib.request.urlopen(f"{url}_stream", json.dumps(fields).encode()) as response:
        events = [json.loads(line[6:]) for line in response if line.strip()]
    assert "".join(event["text_output"] for event in events) == choices[0]["text"]
    assert fetch(url, fields | {"bad_words": ["a"]})[0] == fetch(url, {})[0] == 400


def test_grpc_needs_the_api_key_except_for_health(folder):
    with run_server(folder, "--grpc-port", 0, "--api-key", "k") as server:
        address = "127.0.0.1:" + server.wait_for(r"gRPC is on port (\d+)")[1]
        with tritonclient.grpc.InferenceServerClient(address) as client:
            assert client.is_server_ready()
            assert client.get_server_metadata(headers={"authorization": "Bearer k"}).name == "berth"
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                client.get_server_metadata()
        assert fetch(f"{server.url}/v2")[0] == 401
