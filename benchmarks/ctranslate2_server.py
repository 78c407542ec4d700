"""A minimal HTTP server for CTranslate2. Arguments: MODEL TOKENIZER THREADS PORT."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import ctranslate2
from tokenizers import Tokenizer

model, tokenizer_file, threads, port = sys.argv[1:]
generator = ctranslate2.Generator(model, intra_threads=int(threads), compute_type="int8")
tokenizer = Tokenizer.from_file(tokenizer_file)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply({})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        (result,) = generator.generate_batch(
            [[tokenizer.id_to_token(token) for token in request["prompt"]]],
            beam_size=request["num_beams"],
            min_length=request["max_tokens"],
            max_length=request["max_tokens"],
            include_prompt_in_result=False,  # which also runs the prompt in one pass
        )
        tokens = result.sequences_ids[0]
        choice = {"text": tokenizer.decode(tokens)}
        self._reply({"choices": [choice], "usage": {"completion_tokens": len(tokens)}})

    def _reply(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
