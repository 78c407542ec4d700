"""Measures the KL divergence from float32 of Berth's formats, and of GGUF files in two engines.

    python -m benchmarks.accuracy [--model NAME]... [--publish]

None of these texts was used to choose a format. Choose with others, or the figures mean less.
"""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks import peers
from benchmarks.results import PUBLISHED, Table, describe_cpu
from benchmarks.workloads import download_model
from berth.checkpoints.store import open_checkpoint
from tests.support.engines import compute_all_logits, load_executor

_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
_NUM_TOKENS = 512
# llama-perplexity saves the second half of a context, and nothing this far below the best token.
_LLAMA_POSITIONS, _LLAMA_RANGE = slice(_NUM_TOKENS // 2, _NUM_TOKENS - 1), 16


def read_texts() -> dict[str, str]:
    source = peers.llama_source()
    return {
        "English": " ".join(topics["execmodel"].split()),
        "Markdown": (source / "docs/build.md").read_text(),
        "C++": (source / "src/llama-vocab.cpp").read_text()[4000:20000],
        "Python": (source / "gguf-py/gguf/gguf_reader.py").read_text()[4000:],
    }


def compute_logprobs(model: Path, precision: str, sequences: list[list[int]]) -> Iterator:
    executor = load_executor(model, precision)
    for token_ids in sequences:
        logits = compute_all_logits(executor, token_ids)
        logits -= logits.max(axis=1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def run_llama_perplexity(program: Path, gguf: Path, text: str, token_ids: list[int]) -> np.ndarray:
    """Returns llama.cpp's log-probabilities, from the file that it saves for later comparisons."""
    with tempfile.TemporaryDirectory() as folder:
        prompt, saved = Path(folder, "prompt.txt"), Path(folder, "logits")
        prompt.write_text(text)
        command = [program, "-m", gguf, "-f", prompt, "--no-escape", "--kl-divergence-base", saved]
        command += ["-c", _NUM_TOKENS, "-b", _NUM_TOKENS, "--chunks", 1, "-t", 1, "--no-warmup"]
        subprocess.run([*map(str, command), "--device", "none"], check=True, capture_output=True)
        data = saved.read_bytes()
    # A magic number, three sizes and the tokens come first. A row is a scale, a minimum and codes.
    _, vocab_size, _, *saved_ids = np.frombuffer(data, np.int32, 3 + _NUM_TOKENS, offset=8)
    if saved_ids != token_ids:
        raise SystemExit("llama.cpp and Berth made different tokens of a text.")
    row = np.dtype(
        [("scale", "f4"), ("minimum", "f4"), ("codes", "u2", vocab_size + vocab_size % 2)]
    )
    rows = np.frombuffer(data, row, offset=20 + 4 * _NUM_TOKENS)
    return rows["codes"][:, :vocab_size] * rows["scale"][:, None] + rows["minimum"][:, None]


def limit_as_llama(logprobs: np.ndarray) -> np.ndarray:
    """Keeps only what llama-perplexity saves, so that both engines are measured alike."""
    rows = logprobs[_LLAMA_POSITIONS]
    return np.maximum(rows, rows.max(axis=1, keepdims=True) - _LLAMA_RANGE)


def compute_divergence(exact: np.ndarray, logprobs: np.ndarray) -> float:
    return float((np.exp(exact) * (exact - logprobs)).sum(axis=1).mean())


def measure(model: Path, texts: list[str], program: Path) -> Iterator[tuple[str, list[float]]]:
    """Yields the name of each format and engine, with its divergence on each text."""
    tokenizer = open_checkpoint(model).tokenizer()
    sequences = [tokenizer.encode(text).ids[:_NUM_TOKENS] for text in texts]
    exact = list(compute_logprobs(model, "float32", sequences))
    for precision in ("int8", "int4"):
        logprobs = compute_logprobs(model, precision, sequences)
        yield precision, list(map(compute_divergence, exact, logprobs))
    exact = list(map(limit_as_llama, exact))
    for file_type in ("Q8_0", "Q4_K_M"):
        gguf = peers.gguf(model, file_type)
        ours = map(limit_as_llama, compute_logprobs(gguf, "stored", sequences))
        yield f"{file_type} in Berth", list(map(compute_divergence, exact, ours))
        pairs = zip(texts, sequences, strict=True)
        theirs = (run_llama_perplexity(program, gguf, *pair) for pair in pairs)
        yield f"{file_type} in llama.cpp", list(map(compute_divergence, exact, theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", action="append", help="a hub name; by default, two of SmolLM2")
    parser.add_argument("--publish", action="store_true", help=f"write to {PUBLISHED.name}")
    options = parser.parse_args()
    os.environ["BERTH_WEIGHT_CACHE"] = "off"
    program = peers.llama_server(avx2=False).with_name("llama-perplexity")
    texts = read_texts()
    conditions = {"cpu": describe_cpu(), "peers": [f"the llama.cpp of {peers.LLAMA_PACKAGE}"]}
    columns = ["Model and weights", *texts, "Mean"]
    table = Table(PUBLISHED, "accuracy", columns, conditions, "python -m benchmarks.accuracy")
    print(*columns, sep=" | ")
    for name in options.model or _MODELS:
        for title, values in measure(download_model(name), list(texts.values()), program):
            figures = [f"{value:.4f}" for value in (*values, np.mean(values))]
            cells = [f"{Path(name).name.removesuffix('-Instruct')}, {title}", *figures]
            print(*cells, sep=" | ", flush=True)
            if options.publish:
                table.write_row(cells)


if __name__ == "__main__":
    main()
