"""whisper-base against faster-whisper: python -m benchmarks.speech FOLDER

FOLDER has clips, and a `manifest.tsv` with the columns `file` and `transcript`.
"""

import argparse
import asyncio
import csv
import io
import json
import shutil
import statistics
import sys
import threading
import time
import wave
from pathlib import Path

import aiohttp
import jiwer
import psutil
from faster_whisper import decode_audio
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from benchmarks import peers, servers
from benchmarks.pairs import format_spread
from benchmarks.workloads import download_model
from berth.hardware.cpu import probe_cpu

_WORK = {"1 clip, width 5": [5], "8 clients, widths 1 to 8": [1, 5, 3, 8, 2, 5, 1, 4]}
_PAIRS = 7


def transcribe(url, inputs, concurrency=8):
    """Each input is a file's bytes and a beam width. Returns the texts."""

    async def one(session, data, width):
        form = aiohttp.FormData({"language": "en", "num_beams": str(width)})
        form.add_field("file", io.BytesIO(data), filename="clip")
        async with session.post("/v1/audio/transcriptions", data=form) as response:
            return json.loads(await response.read())["text"]

    async def every():
        limits = {
            "connector": aiohttp.TCPConnector(limit=concurrency),
            "timeout": aiohttp.ClientTimeout(),
        }
        async with aiohttp.ClientSession(url, raise_for_status=True, **limits) as session:
            return await asyncio.gather(*(one(session, *item) for item in inputs))

    return asyncio.run(every())


def seconds(server, clips, widths, turn):
    inputs = [(clips[(turn * len(widths) + n) * 7 % len(clips)], w) for n, w in enumerate(widths)]
    time.sleep(0.3)  # lets the other side's threads stop spinning
    start = time.perf_counter()
    transcribe(server.url, inputs)
    return time.perf_counter() - start


def peer_setups(model, threads, clients):
    folder = peers.ctranslate2_model(model)
    shutil.copy(model / "tokenizer.json", folder)
    command = [sys.executable, Path(__file__).with_name("faster_whisper_server.py"), folder]
    most = min(threads, clients)
    return [
        servers.Setup(f"{name}, {workers} x {each} threads", [*command, each, workers], env)
        for name, env in servers.CTRANSLATE2_LIBRARIES.items()
        for workers, each in dict.fromkeys([(1, threads), (most, 1), (most, threads // most)])
    ]


def measure_speed(berth, model, threads, clips):
    print("| Work | Peer at its best | Berth | Peer | Ratio (range) |\n|---|---|---|---|---|")
    for title, widths in _WORK.items():
        trials = []
        for setup in peer_setups(model, threads, len(widths)):
            with servers.run_server(setup) as server:
                seconds(server, clips, [1], 0)
                best = min(seconds(server, clips, widths, 0) for _ in range(1 if widths[1:] else 3))
            print(f"  {setup.label}: {best:.2f} s", file=sys.stderr)
            trials.append((best, setup))
        peer = min(trials, key=lambda trial: trial[0])[1]
        with servers.run_server(peer) as other:
            seconds(other, clips, [1], 0)
            pairs = []
            for turn in range(_PAIRS):
                order = 1 if turn % 2 else -1
                pairs.append(
                    [seconds(s, clips, widths, turn) for s in [berth, other][::order]][::order]
                )
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        ratios = [b / a for a, b in pairs]
        spread = format_spread(ratios, unit="x")
        print(f"| {title} | {peer.label} | {ours:.2f} s | {theirs:.2f} s | {spread} |", flush=True)


def measure_error_rates(berth, model, threads, clips, references):
    normalize = EnglishTextNormalizer(json.loads((model / "normalizer.json").read_text()))
    print("| Word error rate | Berth | faster-whisper |\n|---|---|---|")
    with servers.run_server(peer_setups(model, threads, 8)[-1]) as other:
        for width in (1, 5):
            texts = (transcribe(s.url, [(clip, width) for clip in clips]) for s in (berth, other))
            rates = [
                jiwer.wer([*map(normalize, references)], [*map(normalize, each)]) for each in texts
            ]
            print(f"| Width {width} | {rates[0]:.2%} | {rates[1]:.2%} |", flush=True)


def measure_memory(berth, clips, hours=2):
    """Tracks all of Berth's processes while they transcribe one long WAV of the repeated clips."""
    speech = b"".join((decode_audio(io.BytesIO(c)) * 32767).astype("<i2").tobytes() for c in clips)
    size_bytes, file = hours * 3600 * 32000, io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes((speech * (size_bytes // len(speech) + 1))[:size_bytes])
    processes = [psutil.Process(berth.pid), *psutil.Process(berth.pid).children(recursive=True)]
    transcribe(berth.url, [(clips[0], 1)])
    texts, resident = [], []
    work = threading.Thread(
        target=lambda: texts.extend(transcribe(berth.url, [(file.getvalue(), 1)]))
    )
    work.start()
    while work.is_alive():
        resident.append(sum(process.memory_info().rss for process in processes))
        time.sleep(0.05)
    print(
        f"{hours} hours, {len(texts[0].split())} words: resident memory rose "
        f"from {resident[0] / 1e6:.0f} MB by {(max(resident) - resident[0]) / 1e6:.0f} MB; "
        f"the samples are {size_bytes / 1e6:.0f} MB at 16 bits."
    )


def main():
    parts = ["speed", "errors", "memory"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speech", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options, threads = parser.parse_args(), probe_cpu().cores
    with (options.folder / "manifest.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    clips = [(options.folder / row["file"]).read_bytes() for row in rows]
    model = download_model("openai/whisper-base")
    command = [sys.executable, "-m", "berth", "serve", model, "--grpc-port", "off", "--port"]
    with servers.run_server(servers.Setup("Berth", command)) as berth:
        seconds(berth, clips, [1], 0)
        if "memory" in options.only:
            measure_memory(berth, clips)
        if "speed" in options.only:
            measure_speed(berth, model, threads, clips)
        if "errors" in options.only:
            measure_error_rates(berth, model, threads, clips, [row["transcript"] for row in rows])


if __name__ == "__main__":
    main()
