"""A program that imitates `vllm` or `llama-server`, and misbehaves on demand.

It records its starts and requests as lines of JSON, in the folder that holds it. The file `faults`
there has one word for each start, and the last word applies to every later start:

    none     behave well                     crash    exit with an out-of-memory message
    hang     never answer a request          silent   never listen or print anything
    die      exit on the first request       brief    exit after half a second
    error    answer every request with 500   clash    wait for the test to take the port
    unruly   leave an orphan process         foreign  need no key, and record any that is sent

A prompt can contain a fault too: `poison` makes the program exit, `hold` makes it wait for the
file `release`, and `cut` truncates a stream.
"""

import fcntl
import json
import os
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER = Path(sys.argv[0]).parent
KEY = os.environ.get("VLLM_API_KEY") or os.environ.get("LLAMA_API_KEY")


def record(name, content):
    with (FOLDER / name).open("a") as file:
        file.write(json.dumps(content) + "\n")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    fault = "none"

    def do_GET(self):
        self.reply(200 if self.path == "/health" else 404, {})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.fault == "foreign":
            record("leaks", self.headers.get("Authorization"))
        elif self.headers.get("Authorization") != f"Bearer {KEY}":
            return self.reply(401, {})
        record("requests", {"pid": os.getpid(), "body": request})
        prompt = str(request and request.get("prompt"))
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "die" or "poison" in prompt:
            os._exit(3)
        if self.fault == "error":
            return self.reply(500, {"object": "error", "message": "broken"})
        while "hold" in prompt and not (FOLDER / "release").exists():
            time.sleep(0.01)
        if request and (request.get("max_tokens") or 0) > 1000:
            return self.reply(400, {"message": "This model's maximum context length is 1000"})
        count = request.get("n", 1) if request else 1
        choices = [
            {"index": i, "text": f"{os.getpid()}", "finish_reason": "stop"} for i in range(count)
        ]
        if not (request and request.get("stream")):
            return self.reply(200, {"choices": choices})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps({'choices': choices})}\n\n".encode())
        self.wfile.write(b'data: {"choi' if "cut" in prompt else b"data: [DONE]\n\n")
        return None

    def reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def main():
    for flag in ("--version", "--list-devices", "--help", "--help=all"):
        if flag in sys.argv:
            answer = FOLDER / flag.strip("-").partition("=")[0]
            return print(answer.read_text() if answer.exists() else "")
    faults_file = (FOLDER / "faults").open()
    fcntl.flock(faults_file, fcntl.LOCK_EX)  # Replicas start at the same time.
    starts = FOLDER / "starts"
    earlier = len(starts.read_text().splitlines()) if starts.exists() else 0
    faults = faults_file.read().split()
    Handler.fault = fault = faults[min(earlier, len(faults) - 1)]
    port = int(sys.argv[sys.argv.index("--port") + 1])
    survivors = [
        pid
        for pid in map(int, (FOLDER / "orphans").read_text().split())
        if Path(f"/proc/{pid}").exists()
    ]
    record(
        "starts",
        {"argv": sys.argv, "env": dict(os.environ), "pid": os.getpid(), "survivors": survivors},
    )
    faults_file.close()

    if fault == "unruly":  # The orphan has its own session, and ignores SIGTERM.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not (child := os.fork()):
            os.setsid()
            if not (orphan := os.fork()):
                time.sleep(600)
            record("orphans", orphan)
            os._exit(0)
        os.waitpid(child, 0)
    if fault == "clash":
        while not (FOLDER / "taken").exists():
            time.sleep(0.01)
        time.sleep(0.5)
    if fault == "crash":
        sys.exit(f"key {KEY}\n\x1b[31mCUDA error: out of memory\x1b[0m")
    if fault == "silent":
        time.sleep(600)
    if fault == "brief":
        threading.Timer(0.5, os._exit, [4]).start()
    Server(("127.0.0.1", port), Handler).serve_forever()
    return None


if __name__ == "__main__":
    main()
