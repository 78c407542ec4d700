"""16 clients of mixed widths, against vLLM on the CPU: make bench-vllm"""

import os
import sys
from functools import partial
from itertools import product

from benchmarks import servers
from benchmarks.pairs import HEADING, alternate, format_row
from benchmarks.workloads import Prompts, download_model
from berth.client.connection import Connection
from berth.client.load_test import run_load
from berth.hardware.cpu import probe_cpu

_WIDTHS = [1, 2, 4, 8] * 4
_PROMPT_TOKENS, _NEW_TOKENS, _PAIRS = 32, 16, 5


def _seconds(server, is_vllm, prompts):
    bodies = []
    for prompt, width in zip(prompts, _WIDTHS, strict=False):
        body = {"prompt": prompt, "max_tokens": _NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        beams = (
            {"use_beam_search": True, "n": width} if is_vllm else {"num_beams": width, "n": width}
        )
        bodies.append(body | (beams if width > 1 else {}))
    outcomes, seconds = run_load(Connection(server.url, None), bodies, len(bodies), 3600)
    for outcome, width in zip(outcomes, _WIDTHS, strict=False):
        if outcome.error or outcome.output_tokens != width * _NEW_TOKENS:
            raise RuntimeError(f"a server did other work: {outcome.error or outcome.usage}")
    return seconds


def main():
    if "RAY_TMPDIR" not in os.environ:
        sys.exit("vLLM contacts outside addresses when it starts. Run this under tests/offline.")
    model, threads = download_model(), probe_cpu().cores
    prompts = Prompts(model)

    def batch(count=16):
        return [prompts.take(_PROMPT_TOKENS) for _ in range(count)]

    command = [sys.argv[1], "serve", model, "--host", "127.0.0.1", "--max-model-len", 512]
    command += ["--enable-prefix-caching"]
    env = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": f"0-{threads - 1}"}
    trials = []
    for dtype, mode in product(("float32", "bfloat16"), (["--enforce-eager"], [])):
        flags = ["--dtype", dtype, *mode]
        setup = servers.Setup(f"vLLM {' '.join(flags)}", [*command, *flags, "--port"], env)
        with servers.run_server(setup) as server:
            _seconds(server, True, batch(1))
            trials.append((_seconds(server, True, batch(3)), setup))
        print(f"  {setup.label}: {trials[-1][0]:.1f} s", file=sys.stderr)
    peer = min(trials, key=lambda trial: trial[0])[1]
    own = servers.Contenders(model, threads, avx2=False).berth()
    with servers.run_server(own) as berth, servers.run_server(peer) as vllm:
        sides = partial(_seconds, berth, False), partial(_seconds, vllm, True)
        alternate(*sides, [batch(4)])
        times = alternate(*sides, [batch() for _ in range(_PAIRS)])
    title = f"16 clients of widths 1 to 8, {_PROMPT_TOKENS} in, {_NEW_TOKENS} out"
    print(HEADING, format_row(title, peer.label, times, "{:.1f} s".format, 5), sep="\n")


if __name__ == "__main__":
    main()
