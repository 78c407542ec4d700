"""Llama-3.1-8B's shape on one GPU, against transformers' `generate`: make bench-gpu

Both are loaded at once, so the GPU needs 48 GB.
"""

import contextlib
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks import servers
from benchmarks.pairs import format_spread
from tests.support import full_size
from tests.support.engines import DEVICE

_PAIRS = 5
_WIDTHS = [1, 2, 4, 8] * 8
_PROMPT_TOKENS, _NEW_TOKENS = (8, 2) if DEVICE == "cpu" else (128, 64)  # a CPU is a dry run
_random = random.Random(0)


def _prompts(count, tokens=_PROMPT_TOKENS):
    return [[_random.randrange(256, 128000) for _ in range(tokens)] for _ in range(count)]


def _seconds(work):
    device = torch.get_device_module(DEVICE)
    device.synchronize()
    start = time.perf_counter()
    work()
    device.synchronize()
    return time.perf_counter() - start


def _complete(url, prompt, width, tokens=_NEW_TOKENS):
    fields = {"prompt": prompt, "num_beams": width, "max_tokens": tokens, "min_tokens": tokens}
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(fields).encode()) as response:
        usage = json.load(response)["usage"]
    assert usage["completion_tokens"] == tokens, usage


def _berth(url):
    with ThreadPoolExecutor(len(_WIDTHS)) as pool:
        list(pool.map(partial(_complete, url), _prompts(len(_WIDTHS)), _WIDTHS))


def _generate(model, width, **options):
    """`generate` takes one width, so each width's clients make one batch."""
    prompts = torch.tensor(_prompts(_WIDTHS.count(width)), device=DEVICE)
    lengths = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "pad_token_id": 0}
    mask = torch.ones_like(prompts)
    model.generate(
        prompts, attention_mask=mask, num_beams=width, do_sample=False, **lengths, **options
    )


def _best_batches(model):
    """Yields each width's batch with the faster KV cache. A static one uses CUDA graphs."""
    for width in sorted(set(_WIDTHS)):
        trials = {}
        for cache in ("dynamic", "static"):
            batch = partial(_generate, model, width, cache_implementation=cache)
            with contextlib.suppress(ValueError, RuntimeError):  # a cache may not take beams
                trials[batch] = min(_seconds(batch) for _ in range(3))
        yield min(trials, key=trials.get)


def _bandwidth():
    """Returns the higher of the read bandwidth and the copy bandwidth, in bytes a second."""
    source = torch.ones(2**24 if DEVICE == "cpu" else 2**28, device=DEVICE)
    target = torch.empty_like(source)
    ways = ((source.sum, 1), (partial(target.copy_, source), 2))
    return max(n * source.nbytes / _seconds(way) for way, n in ways for _ in range(10))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder, bandwidth = full_size.write_llama(Path(scratch)), _bandwidth()
        options = "--executor torch --precision bfloat16 --replicas 1 --context 8k --kv-tokens 24k"
        command = [sys.executable, "-m", "berth", "serve", folder, *options.split()]
        command += ["--device", "cpu" if DEVICE == "cpu" else "gpu", "--port"]
        with servers.run_server(servers.Setup("Berth", command)) as server:
            print(
                *(line for line in server.log.splitlines() if "Serving" in line or "WARN" in line)
            )
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
            batches = list(_best_batches(model))
            sides = partial(_berth, server.url), lambda: [batch() for batch in batches]
            pairs = [list(map(_seconds, sides)) for _ in range(1 + _PAIRS)][1:]
            alone = [
                4
                * _NEW_TOKENS
                / _seconds(partial(_complete, server.url, prompt, 1, 4 * _NEW_TOKENS))
                for prompt in _prompts(_PAIRS, 16)
            ]
    tokens = len(_WIDTHS) * _NEW_TOKENS
    ours, theirs = (tokens / statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = format_spread([peer / own for own, peer in pairs], ".2f")
    print(f"32 clients of mixed widths: {ours:.0f} tokens/s, against {theirs:.0f}: {ratios} times")
    # A step reads one row of the embedding, and all of everything else.
    weights = itertools.chain(model.model.layers.parameters(), model.lm_head.parameters())
    step_bytes = sum(weight.nbytes for weight in weights)
    shares = format_spread([rate * step_bytes / bandwidth for rate in alone], ".0%")
    print(
        f"1 client: {statistics.median(alone):.1f} tokens/s, which is {shares} of the "
        f"{bandwidth / 1e9:.0f} GB/s measured"
    )


if __name__ == "__main__":
    main()
