"""A minimal HTTP server for faster-whisper. Arguments: MODEL THREADS WORKERS PORT."""

import io
import json
import sys
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from faster_whisper import WhisperModel

folder, threads, workers, port = sys.argv[1:]
model = WhisperModel(
    folder, "cpu", compute_type="int8", cpu_threads=int(threads), num_workers=int(workers)
)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        head = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
        form = BytesParser().parsebytes(head + self.rfile.read(int(self.headers["Content-Length"])))
        fields = {
            part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True)
            for part in form.get_payload()
        }
        segments, _ = model.transcribe(
            io.BytesIO(fields["file"]), "en", beam_size=int(fields["num_beams"])
        )
        body = json.dumps({"text": "".join(segment.text for segment in segments)}).encode()
        self.do_GET()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 64


Server(("127.0.0.1", int(port)), Handler).serve_forever()
