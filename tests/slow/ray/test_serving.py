import contextlib
import itertools
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import numpy as np
import ollama
import openai
import psutil
import pytest
import tritonclient.grpc as triton
import yaml

from berth.protocol.tool_calls.base import CALL_ID_LENGTH
from tests.support import llamacpp, scripted_model
from tests.support.checkpoints import edit_json
from tests.support.fake_engine import FakeEngine
from tests.support.servers import fetch, filter_alive, run_berth, run_server, wait_until
from tests.support.speech import SENTENCES, encode_audio, normalize_words, synthesize_speech
from tests.support.tools import WEATHER, tool

TOOLS = [{"type": "function", **WEATHER["function"]}]  # as the Responses API writes them
STRICT_TEMPLATE = scripted_model.AGENT_TEMPLATE + (
    "{% for m in messages[1:] if m.role in ('system', 'developer') %}"
    "{{ raise_exception('A system message must come first.') }}{% endfor %}"
)
RAY_SERVE_LLM_PROGRAM = """
import sys
from ray import serve
from berth.ray import LLMConfig, build_openai_app

config = LLMConfig(
    model_loading_config={"model_id": "small", "model_source": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    engine_kwargs={"dtype": "float16"}, use_cpu=True)
serve.run(build_openai_app({"llm_configs": [config]}))
print("\\nrunning", flush=True)
sys.stdin.read()
serve.shutdown()
"""  # noqa: E501


def ready(server):
    return [replica for replica in server.replicas() if replica["state"] == "ready"]


def test_a_ray_serve_llm_program_serves_beams_on_cpus_and_opens_no_unprotected_port(
    nodes, tmp_path, monkeypatch
):
    nodes.add(2)
    monkeypatch.setenv("RAY_ADDRESS", nodes.address)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    log = tmp_path / "log"
    with subprocess.Popen(
        [sys.executable, "-c", RAY_SERVE_LLM_PROGRAM], stderr=log.open("w"), **pipes
    ) as script:
        assert "running\n" in script.stdout, log.read_text()
        client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="-", max_retries=0)

        def ask(width, stream):
            answer = client.chat.completions.create(
                model="small",
                messages=[{"role": "user", "content": "What is the capital of France?"}],
                max_tokens=12,
                stream=stream,
                extra_body={"num_beams": width},
            )
            if stream:
                return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
            return answer.choices[0].message.content

        alone = [ask(width, stream=False) for width in (3, 1, 5)]
        assert all("Paris" in text for text in alone)
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(ask, (3, 1, 5), [True] * 3)) == alone
        with pytest.raises(openai.BadRequestError, match="context"):
            client.completions.create(model="small", prompt=[1] * 9000)

        (replica,) = fetch("http://127.0.0.1:8000/status")[1]["models"][0]["replicas"]
        engine = psutil.Process(replica["pid"])
        assert engine.environ()["CUDA_VISIBLE_DEVICES"] == "" and "float32" in engine.cmdline()
        # Nothing that the engine or its actor has opened answers without a key.
        actor = engine.parents()[2]
        refusals = [
            subprocess.run(
                [sys.executable, "-c", REQUEST_WITHOUT_KEY, str(s.laddr.port)],
                capture_output=True,
                text=True,
            ).stdout
            for process in (engine, actor)
            for s in process.net_connections("tcp")
            if s.status == psutil.CONN_LISTEN
        ]
        assert sorted(filter(None, refusals)) == ["401", "401"]
    assert "dtype float16 runs as float32" in log.read_text()
    wait_until(lambda: not filter_alive([engine]))


# Ray's own ports speak gRPC, and give no HTTP status.
REQUEST_WITHOUT_KEY = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=5)
connection.request("POST", "/v1/completions", b'{"prompt": "a"}')
print(connection.getresponse().status, end="")
"""


def test_whisper_serves_http_and_grpc_and_its_engine_dies_with_the_driver(nodes, whisper_tiny):
    nodes.add(1)
    options = ["--ray", nodes.address, "--name", "whisper", "--grpc-port", 0, "--api-key", "k"]
    with run_server(whisper_tiny, *options) as server:
        samples, client = synthesize_speech(SENTENCES[2]), server.client.with_options(api_key="k")
        transcript = client.audio.transcriptions.create(
            file=("a", encode_audio(samples)), model="whisper"
        )
        assert normalize_words(transcript.text) == normalize_words(SENTENCES[2])
        wav = triton.InferInput("WAV", [1, len(samples)], "FP32")
        wav.set_data_from_numpy(samples[np.newaxis])
        grpc = triton.InferenceServerClient("127.0.0.1:" + server.wait_for(r"on port (\d+)")[1])
        key = {"authorization": "Bearer k"}
        answer = grpc.infer("whisper", [wav], parameters={"num_beams": 3}, headers=key)
        assert normalize_words(answer.as_numpy("TRANSCRIPTS")[0].decode()) == normalize_words(
            SENTENCES[2]
        )
        assert fetch(f"{server.url}/status")[0] == 401

        status = fetch(f"{server.url}/status", headers=key)[1]
        engine = psutil.Process(status["models"][0]["replicas"][0]["pid"])
        server.process.kill()
        wait_until(lambda: not filter_alive([engine]))


def test_no_request_fails_when_a_node_is_lost_under_load(nodes, folder):
    workers = {node.node_id: node for node in (nodes.add(1) for _ in range(3))}
    with run_server(folder, "--ray", nodes.address, "--replicas", 2, "--name", "m") as server:
        lost, survivor = wait_until(lambda: len(both := ready(server)) == 2 and both)

        def ask(prompt, tokens=200):
            fields = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
            return fetch(f"{server.url}/v1/completions", fields)

        # A conversation stays where its prefix is.
        for turn in range(1, 5):
            usage = ask("word " * 14 * turn, 1)[1]["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= 192
        assert sorted(replica["served"] for replica in server.replicas()) == [0, 4]

        expected, stop = ask("a")[1]["choices"], threading.Event()

        def keep_asking(_):
            return [
                ask("a") for _ in itertools.takewhile(lambda _: not stop.is_set(), range(10**6))
            ]

        engine = psutil.Process(lost["pid"])
        processes = [engine, *engine.parents()[:2]]
        with ThreadPoolExecutor(6) as pool:
            answers = pool.map(keep_asking, range(6))
            try:
                wait_until(lambda: all(replica["in_flight"] for replica in server.replicas()))
                nodes.remove(workers.pop(lost["node_id"]))
                wait_until(
                    lambda: {r["node_id"] for r in ready(server) if r["served"]} == {*workers}
                )
            finally:
                stop.set()
        answers = [answer for some in answers for answer in some]
        assert [a for a in answers if a[0] != 200 or a[1]["choices"] != expected] == []
        assert not filter_alive(processes) and survivor["pid"] in [
            r["pid"] for r in server.replicas()
        ]
        engines = [psutil.Process(replica["pid"]) for replica in server.replicas()]
    assert server.process.returncode == 0 and not filter_alive(engines)


def test_load_adds_replicas_and_idleness_removes_them(nodes, folder, tmp_path):
    nodes.add(2)
    edit_json(folder / "config.json", max_position_embeddings=4096)
    engine = FakeEngine(tmp_path / "bin", "vllm")
    short_delays = dict.fromkeys(["upscale_delay_s", "downscale_delay_s", "look_back_period_s"], 1)
    scaling = {"min_replicas": 0, "max_replicas": 2, "target_ongoing_requests": 4}
    config = {
        "model_loading_config": {"model_id": "m", "model_source": str(folder)},
        "accelerator_type": "CPU",
        "deployment_config": {
            "autoscaling_config": scaling | short_delays | {"metrics_interval_s": 0.5}
        },
        "runtime_env": {"env_vars": {"HF_TOKEN": "a-secret"}},
    }
    (path := tmp_path / "m.json").write_text(json.dumps(config))
    with run_server(path, "--ray", nodes.address, "--engine-path", engine.program) as server:
        wait_until(lambda: not server.replicas())
        assert fetch(f"{server.url}/health")[0] == 200
        with ThreadPoolExecutor(12) as pool:
            url = f"{server.url}/v1/completions"
            answers = [pool.submit(fetch, url, {"prompt": "hold"}) for _ in range(12)]
            try:
                wait_until(lambda: len(ready(server)) == 2)
                wait_until(
                    lambda: len(engine.read_records("requests")) == 12
                )  # more than Ray's usual 5
            finally:
                engine.signal("release")
        assert [answer.result()[0] for answer in answers] == [200] * 12
        wait_until(lambda: len(server.replicas()) < 2)
        assert "a-secret" not in server.log
    start = engine.read_records("starts")[0]
    assert start["env"]["HF_TOKEN"] == "a-secret"
    assert start["argv"][start["argv"].index("--distributed-executor-backend") + 1] == "mp"


def test_a_request_is_translated_for_the_engine_and_its_response_is_rewritten(
    nodes, folder, tmp_path
):
    nodes.add(1)
    engine = FakeEngine(tmp_path / "bin", "vllm")
    options = ["--name", "m", "--engine", "vllm", "--engine-path", engine.program]
    # A limit below the context is sent as it is, so the engine has the chance to refuse it.
    edit_json(folder / "config.json", max_position_embeddings=4096)
    with run_server(folder, "--ray", nodes.address, "--context", 4096, *options) as server:
        fields = {"model": "m", "prompt": "a"}
        chunks = server.client.completions.create(
            **fields, stream=True, extra_body={"num_beams": 3}
        )
        assert [choice.index for chunk in chunks for choice in chunk.choices] == [0]
        # The fake engine refuses this many tokens, so the replica's proxy retries without a limit.
        assert fetch(f"{server.url}/v1/completions", fields | {"max_tokens": 2000})[0] == 200
        assert fetch(f"{server.url}/v1/unload", {"model": "m"})[0] == 409
    bodies = [request["body"] for request in engine.read_records("requests")]
    beams, too_long, retried = (body for body in bodies if "max_tokens" in body)
    assert (beams["use_beam_search"], beams["n"], "stream" in beams) == (True, 3, False)
    assert (too_long["max_tokens"], retried["max_tokens"]) == (2000, None)


def test_every_api_reaches_the_builtin_engine_and_llama_server(nodes, tmp_path):
    nodes.add(2)
    folder = scripted_model.write_scripted_model(tmp_path / "agent", template=STRICT_TEMPLATE)
    gguf = llamacpp.convert_smollm(folder, tmp_path / "agent.gguf")
    options = ["--name", "builtin", "--name", "llamacpp", "--engine-path", llamacpp.real_server()]
    options += ["--ray", nodes.address, "--replicas", 1, "--threads", 1, "--context", 1024]
    greeting, code = "".join(scripted_model.GREETING), "".join(scripted_model.CODE)
    with run_server(folder, gguf, *options) as server:
        server.wait_for("(?s)Serving .*Serving ")
        claude = anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0)
        for model in ("builtin", "llamacpp"):
            chat = {"model": model, "messages": [{"role": "user", "content": "Hi"}]}
            with server.client.responses.stream(model=model, input="Hi") as stream:
                first = stream.get_final_response()
            question = [{"role": "developer", "content": "What is the weather?"}]
            later = server.client.responses.create(
                model=model,
                input=question,
                previous_response_id=first.id,
                tools=TOOLS,
            )
            assert (first.output_text, later.output[0].name) == (greeting, "weather")
            with claude.messages.stream(**chat, max_tokens=32000) as stream:
                message = stream.get_final_message()
            assert message.content[0].text == greeting
            assert claude.messages.count_tokens(**chat).input_tokens == first.usage.input_tokens
            with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
                long = [{"role": "user", "content": "a" * 2000}]
                claude.messages.create(model=model, messages=long, max_tokens=1)
            lines = ollama.Client(server.url).chat(**chat, stream=True, keep_alive=-1)
            assert "".join(line.message.content for line in lines) == greeting
            chunks = server.client.completions.create(
                model=model, prompt="a", suffix="b", stream=True, extra_body={"unknown": 1}
            )
            assert chunks.response.headers["berth-ignored"] == "unknown"
            assert "".join(chunk.choices[0].text for chunk in chunks) == code
            # The model would rather greet, so llama-server is asked a second time.
            named = {"type": "function", "function": {"name": "clock"}}
            forced = server.client.chat.completions.create(
                **chat,
                tools=[tool("clock")],
                tool_choice=named,
                temperature=0,
                max_tokens=200,
                reasoning_effort="none",
            )
            (call,) = forced.choices[0].message.tool_calls
            assert call.function.name == "clock"
            assert len(call.id) == CALL_ID_LENGTH  # Berth parsed it. llama-server has longer ids.
            cue = "<tool_response>"  # As a token, it would change the answer.
            assert server.client.responses.create(model=model, input=cue).output_text == greeting


def test_devices_lists_each_node_with_its_declared_gpus(nodes):
    nodes.add(3, 2, "H100")
    head, node = json.loads(run_berth("devices", "--json", "--ray", nodes.address).stdout)["nodes"]
    assert head["head"] and not head["devices"] and node["resources"]["CPU"] == 3
    assert node["accelerator_type"] == "H100" and len(node["devices"]) == 2
    assert "declares 2 GPUs that Berth cannot find" in node["warnings"][0]


def test_the_kuberay_example_waits_for_a_worker_and_then_serves(nodes, tmp_path):
    """On KubeRay, the application is deployed before any worker has joined."""
    example = yaml.safe_load(
        (Path(__file__).parents[3] / "examples/kuberay/service.yaml").read_text()
    )
    (tmp_path / "serve.yaml").write_text(example["spec"]["serveConfigV2"])
    program = Path(sys.executable).with_name("serve")
    command = [program, "run", "--address", nodes.address, tmp_path / "serve.yaml"]
    log = tmp_path / "log"

    def answer():
        assert serve.poll() is None, log.read_text()
        with contextlib.suppress(OSError, ValueError):
            body = {"model": "small", "prompt": "The capital of France is", "temperature": 0}
            return fetch("http://127.0.0.1:8000/v1/completions", body)[1].get("choices")

    # A shell's background job ignores SIGINT, and would pass that on.
    default_sigint = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(
        command, stdout=log.open("w"), stderr=subprocess.STDOUT, **default_sigint
    ) as serve:
        try:
            wait_until(
                lambda: "Importing and building" in log.read_text() or "Deploy" in log.read_text()
            )
            nodes.add(2)
            assert "Paris" in wait_until(answer, 200)[0]["text"]
        finally:
            serve.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                serve.wait(30)
            serve.kill()
