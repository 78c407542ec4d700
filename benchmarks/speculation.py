"""Speculation where it helps and where it cannot, with n-gram lookup and with a draft model."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks import peers, servers
from benchmarks.pairs import alternate, format_cells
from benchmarks.workloads import download_model
from berth.client.connection import Connection

COLUMNS = ["Workload", "With it", "Without", "Speed-up (range)", "Drafts accepted", "From drafts"]
_TOPICS = ["the sea", "a city", "an old clock", "bread", "a long winter", "a bridge", "music"]


def _rewrites(count):
    """Passages with a doubled letter in every twentieth word."""
    words = (Path(__file__).parents[1] / "tests/support/prose.txt").read_text().split()
    for turn in range(count):
        start = turn * 60 % (len(words) - 130)
        passage = words[start : start + 130]
        typed = " ".join(w[0] + w if n % 20 == 10 else w for n, w in enumerate(passage))
        yield f"Copy this text, and correct its spelling mistakes. Change nothing else.\n\n{typed}"


def _stories(count, clients=1):
    """Returns `count` groups of prompts. No two prompts are the same."""
    texts = [
        f"Write a story about {_TOPICS[n % 7]}{f', in {200 + n} words' * (n >= 7)}."
        for n in range(count * clients)
    ]
    return [texts[start : start + clients] for start in range(0, len(texts), clients)]


def _write_useless_draft(model):
    """Copies a model with its final norm negated, so that it proposes its least likely token."""
    folder = peers.FOLDER / "useless-draft"
    if not folder.exists():
        partial_folder = shutil.copytree(model, folder.with_suffix(".partial"), dirs_exist_ok=True)
        data = bytearray((model / "model.safetensors").read_bytes())
        body = 8 + int.from_bytes(data[:8], "little")
        start, end = json.loads(data[8:body])["model.norm.weight"]["data_offsets"]
        for sign_byte in range(body + start + 1, body + end, 2):  # The weights are bfloat16.
            data[sign_byte] ^= 0x80
        (partial_folder / "model.safetensors").write_bytes(data)
        partial_folder.rename(folder)
    return folder


def _count_drafts(server):
    """Returns the draft tokens that the server's engine has verified, and those it accepted."""
    (replica,) = Connection(server.url, None).call("/status")["models"][0]["replicas"]
    connections = psutil.Process(replica["pid"]).net_connections()
    (port,) = {each.laddr.port for each in connections if each.status == "LISTEN"}
    health = Connection(f"http://127.0.0.1:{port}", None).call("/health")
    return health["draft_tokens"], health["accepted_draft_tokens"]


def _measure(title, ours, plain, groups, max_tokens, temperature=0):
    """Sends each group's prompts at once to both servers, whose answers must be the same."""
    answers = {}

    def ask(server, text):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
        body |= {"temperature": temperature, "seed": len(text)}
        reply = Connection(server.url, None).call("/v1/chat/completions", body)
        answer = reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]
        if answers.setdefault(text, answer) != answer:
            raise RuntimeError("speculation changed an answer")

    def seconds(server, texts):
        with ThreadPoolExecutor(len(texts)) as pool:
            start = time.perf_counter()
            list(pool.map(partial(ask, server), texts))
            return time.perf_counter() - start

    before = _count_drafts(ours)
    times = alternate(partial(seconds, ours), partial(seconds, plain), groups)
    verified, accepted = (new - old for new, old in zip(_count_drafts(ours), before, strict=True))
    num_tokens = sum(answers[text][1] for texts in groups for text in texts)
    rates = [f"{accepted / verified:.0%}" if verified else "none", f"{accepted / num_tokens:.0%}"]
    return [title, *format_cells(title, "", times, "{:.2f} s".format)[2:], *rates]


def _with_draft(contenders, draft):
    setup = contenders.berth(speculation="auto")
    return replace(setup, env=setup.env | {"BERTH_DRAFT": str(draft)})


def compare(contenders, pairs):
    """N-gram lookup against no speculation, and what a useless draft model adds to it."""
    draft = _write_useless_draft(download_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    rewrites = [[text] for text in _rewrites(pairs)]
    with servers.run_server(contenders.berth(speculation="auto")) as lookup:
        with servers.run_server(contenders.berth()) as plain:
            measure = partial(_measure, ours=lookup, plain=plain)
            yield measure("N-grams: rewriting 130 words", groups=rewrites, max_tokens=200)
            yield measure("N-grams: free writing", groups=_stories(pairs), max_tokens=200)
            yield measure("N-grams: 16 clients", groups=_stories(pairs, 16), max_tokens=48)
        with servers.run_server(_with_draft(contenders, draft)) as ours:
            measure = partial(_measure, ours=ours, plain=lookup, temperature=0.7)
            groups = [[f"Explain {topic}."] for topic in (_TOPICS * pairs)[:pairs]]
            yield measure("A draft model that is always wrong", groups=groups, max_tokens=200)


def compare_draft_model(contenders, pairs):
    """SmolLM2-1.7B with SmolLM2-135M as its draft, against no speculation."""
    contenders = replace(contenders, model=download_model("HuggingFaceTB/SmolLM2-1.7B-Instruct"))
    draft = download_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    with (
        servers.run_server(_with_draft(contenders, draft)) as ours,
        servers.run_server(contenders.berth()) as plain,
    ):
        measure = partial(_measure, ours=ours, plain=plain, groups=_stories(pairs), max_tokens=100)
        yield measure("135M drafts for 1.7B: free writing")
        yield measure("135M drafts for 1.7B: temperature 0.7", temperature=0.7)
        groups = _stories(min(pairs, 3), 16)
        yield measure("135M drafts for 1.7B: 16 clients", groups=groups, max_tokens=32)
