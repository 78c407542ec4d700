"""Berth with guesses from the prompt, and without: where they should pay, and where they cannot."""

import difflib
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import servers
from benchmarks.pairs import alternate, row
from berth.client.connection import Connection

_TOPICS = ["the sea", "a city", "an old clock", "bread", "a long winter", "a bridge", "music"]


def _rewrites(count):
    """Passages with a doubled letter in every twentieth word."""
    words = (Path(__file__).parents[1] / "tests/support/prose.txt").read_text().split()
    for turn in range(count):
        start = turn * 60 % (len(words) - 130)
        passage = words[start : start + 130]
        typed = " ".join(w[0] + w if n % 20 == 10 else w for n, w in enumerate(passage))
        yield f"Copy this text, and correct its spelling mistakes. Change nothing else.\n\n{typed}"


def compare(sides, pairs):
    works = {
        "Rewriting 130 words with small edits": (1.8, list(_rewrites(pairs))),
        "Free writing": (1, [f"Write a story about {_TOPICS[n % 7]}." for n in range(pairs)]),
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

    peer = sides.berth()
    with servers.running(sides.berth(speculation="auto")) as ours, servers.running(peer) as plain:
        for title, (target, texts) in works.items():
            times = alternate(partial(seconds, ours), partial(seconds, plain), texts)
            alike = [
                difflib.SequenceMatcher(a=t.split(), b=answers[t].split()).ratio() for t in texts
            ]
            print(
                f"  {title}: answers are like their prompts by",
                *(f"{r:.2f}" for r in alike),
                file=sys.stderr,
            )
            yield row(title, peer.label, times, "{:.2f} s".format, target)
