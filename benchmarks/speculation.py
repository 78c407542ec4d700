"""N-gram speculation on and off, for text that repeats its prompt and text that does not."""

import difflib
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import servers
from benchmarks.pairs import alternate, format_cells
from berth.client.connection import Connection

COLUMNS = ["Workload", "With speculation", "Without", "Speed-up (range)"]
_TOPICS = ["the sea", "a city", "an old clock", "bread", "a long winter", "a bridge", "music"]


def _rewrites(count):
    """Passages with a doubled letter in every twentieth word."""
    words = (Path(__file__).parents[1] / "tests/support/prose.txt").read_text().split()
    for turn in range(count):
        start = turn * 60 % (len(words) - 130)
        passage = words[start : start + 130]
        typed = " ".join(w[0] + w if n % 20 == 10 else w for n, w in enumerate(passage))
        yield f"Copy this text, and correct its spelling mistakes. Change nothing else.\n\n{typed}"


def compare(contenders, pairs):
    works = {
        "Rewriting 130 words with small edits": list(_rewrites(pairs)),
        "Free writing": [f"Write a story about {_TOPICS[n % 7]}." for n in range(pairs)],
    }
    answers = {}

    def seconds(server, text):
        body = {
            "messages": [{"role": "user", "content": text}],
            "temperature": 0,
            "max_tokens": 200,
        }
        start = time.perf_counter()
        (choice,) = Connection(server.url, None).call("/v1/chat/completions", body)["choices"]
        elapsed, answer = time.perf_counter() - start, choice["message"]["content"]
        if answers.setdefault(text, answer) != answer:
            raise RuntimeError("speculation changed an answer")
        return elapsed

    peer = contenders.berth()
    with (
        servers.run_server(contenders.berth(speculation="auto")) as ours,
        servers.run_server(peer) as plain,
    ):
        for title, texts in works.items():
            times = alternate(partial(seconds, ours), partial(seconds, plain), texts)
            similarity = [
                difflib.SequenceMatcher(a=t.split(), b=answers[t].split()).ratio() for t in texts
            ]
            print(
                f"  {title}: the similarity of each answer to its prompt is",
                *(f"{r:.2f}" for r in similarity),
                file=sys.stderr,
            )
            yield [title, *format_cells(title, peer.label, times, "{:.2f} s".format)[2:]]
