"""A minimal HTTP server for OpenVINO GenAI's continuous batching, with llama-server's options.

It runs in an environment that has `openvino-genai`, and need not have Berth. It does not stream or
detokenize, which can only favor it.
"""

import argparse
import itertools
import json
import sys
import threading
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue

sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub that sends nothing.

import numpy as np  # noqa: E402
import openvino  # noqa: E402
import openvino_genai as genai  # noqa: E402

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--version", action="version", version=f"version: {genai.__version__}")
for flag in (
    "-m",
    "-t",
    "-tb",
    "-np",
    "-c",
    "--host",
    "--port",
    "--cache-ram",
    "--ctx-checkpoints",
):
    parser.add_argument(flag)
parser.add_argument("properties", nargs="*", metavar="PROPERTY=VALUE")
options = parser.parse_args()

scheduler = genai.SchedulerConfig()
scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 512  # the size is in GB
properties = {"INFERENCE_NUM_THREADS": options.t} | dict(p.split("=") for p in options.properties)
pipeline = genai.ContinuousBatchingPipeline(options.m, scheduler, "CPU", properties)
arrivals = SimpleQueue()


def run_engine():
    running, ids = [], itertools.count()
    while True:
        while not running or not arrivals.empty():
            request, answer = arrivals.get()
            config = genai.GenerationConfig(max_new_tokens=request["max_tokens"], ignore_eos=True)
            prompt = openvino.Tensor(np.array([request["prompt"]], np.int64))
            running.append((pipeline.add_request(next(ids), prompt, config), answer))
        pipeline.step()
        for handle, answer in running:
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                answer.set_result(sum(len(each.generated_ids) for each in handle.read_all()))
        running = [(handle, answer) for handle, answer in running if not answer.done()]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply({})

    def do_POST(self):
        request, answer = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), Future()
        arrivals.put((request, answer))
        self._reply({"choices": [], "usage": {"completion_tokens": answer.result()}})

    def _reply(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # With the default of 5, some of 16 clients wait a second to connect.


server = Server((options.host, int(options.port)), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
run_engine()
