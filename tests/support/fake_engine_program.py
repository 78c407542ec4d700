"""A program that passes for `vllm` or `llama-server`, and misbehaves on demand.

It notes each start in the folder that holds it, and does as the file `faults` there says: a word
for each start in turn, the last one for all the rest. A prompt may name a fault too.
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

HOME = Path(sys.argv[0]).parent
KEY = os.environ.get("VLLM_API_KEY") or os.environ.get("LLAMA_API_KEY")


def note(name, content):
    with (HOME / name).open("a") as file:
        file.write(json.dumps(content) + "\n")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    fault = "none"

    def do_GET(self):
        self.reply(200 if self.path == "/health" else 404, {})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.fault == "stranger":
            note("leaks", self.headers.get("Authorization"))
        elif self.headers.get("Authorization") != f"Bearer {KEY}":
            return self.reply(401, {})
        note("requests", {"pid": os.getpid(), "body": request})
        prompt = str(request and request.get("prompt"))
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "die" or "poison" in prompt:
            os._exit(3)
        if self.fault == "error":
            return self.reply(500, {"object": "error", "message": "broken"})
        while "hold" in prompt and not (HOME / "release").exists():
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
            answer = HOME / flag.strip("-").partition("=")[0]
            return print(answer.read_text() if answer.exists() else "")
    turn = (HOME / "faults").open()
    fcntl.flock(turn, fcntl.LOCK_EX)  # replicas start together
    starts = HOME / "starts"
    earlier = len(starts.read_text().splitlines()) if starts.exists() else 0
    faults = turn.read().split()
    Handler.fault = fault = faults[min(earlier, len(faults) - 1)]
    port = int(sys.argv[sys.argv.index("--port") + 1])
    survivors = [
        pid
        for pid in map(int, (HOME / "orphans").read_text().split())
        if Path(f"/proc/{pid}").exists()
    ]
    note(
        "starts",
        {"argv": sys.argv, "env": dict(os.environ), "pid": os.getpid(), "survivors": survivors},
    )
    turn.close()

    if fault == "unruly":  # leaves an orphan, in a session of its own, that ignores SIGTERM
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not (child := os.fork()):
            os.setsid()
            if not (orphan := os.fork()):
                time.sleep(600)
            note("orphans", orphan)
            os._exit(0)
        os.waitpid(child, 0)
    if fault == "clash":  # waits for the test to take its port
        while not (HOME / "taken").exists():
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
