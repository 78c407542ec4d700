"""A fake Hugging Face hub on loopback, which serves the `folder` fixture as `org/open`."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

PART_BYTES = 25 * 2**20


@pytest.fixture
def hub(folder, tmp_path):
    """The hub's controls and records.

    Downloads block while `resume` is clear, and `withheld` files get a 403. `requested` lists the
    files that were asked for whole, and `ranged_bytes` counts what was sent by ranges.
    """
    state = SimpleNamespace(requested=[], stalled=threading.Event(), resume=threading.Event())
    state.withheld, state.supports_ranges, state.ranged_bytes = (), True, 0
    state.resume.set()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path.partition("/resolve/")
            path = folder / rest.partition("/")[2]
            span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            if not span:
                state.requested.append(path.name)
            data = path.read_bytes() if path.is_file() else b""
            status, code = {"/org/open": (200, ""), "/org/gated": (403, "GatedRepo")}.get(
                repository, (404, "RepoNotFound")
            )
            if status == 200 and not data:
                status, code = 404, "EntryNotFound"
            if path.name in state.withheld:
                status, code = 403, ""
            etag, total = hashlib.sha256(data).hexdigest(), len(data)
            ranged = span and status == 200 and state.supports_ranges
            self.send_response(206 if ranged else status)
            if ranged:
                data = data[int(span[1]) : int(span[2] or total) + 1]
                self.send_header("Content-Range", f"bytes {span[1]}-{span[2] or total - 1}/{total}")
                state.ranged_bytes += len(data)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", etag)
            self.send_header("Content-Length", str(len(data) if status == 200 else 0))
            self.end_headers()
            return data if status == 200 else b""

        def do_GET(self):
            if self.path.startswith("/api/"):
                self.list_files()
                return
            data = self.do_HEAD()
            if self.path.endswith(".safetensors") and "Range" not in self.headers:
                state.stalled.set()
                state.resume.wait()
            with contextlib.suppress(ConnectionError):
                if self.path.endswith(".gguf") and "Range" not in self.headers:
                    self.wfile.write(data[:PART_BYTES])
                    data = data[PART_BYTES:]
                    state.resume.wait()
                self.wfile.write(data)

        def list_files(self):
            files = [{"rfilename": path.name} for path in folder.iterdir()]
            known = "org/absent" not in self.path
            self.send_response(200 if known else 404)
            self.send_header("X-Error-Code", "" if known else "RepoNotFound")
            self.end_headers()
            info = {"id": "org/open", "sha": "a" * 40, "siblings": files}
            self.wfile.write(json.dumps(info).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{http.server_port}"
        state.env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        state.env["HF_HUB_CACHE"] = str(tmp_path / "cache")
        state.close = lambda: (http.shutdown(), http.server_close())
        yield state
        state.resume.set()
        http.shutdown()
