"""The models, files and workloads on which Berth is compared with llama-server and its forks."""

from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import peers, shapes
from benchmarks.workloads import Workload

_SINGLE = Workload("1 client", 1, 8, 48)
_BATCH = Workload("16 clients", 1, 32, 24, clients=16)
_PROMPT = Workload("a prompt", 1, 384, 1)
_STANDARD = (_SINGLE, _BATCH, _PROMPT)


@dataclass(frozen=True)
class Case:
    """One GGUF file, which the peers run.

    Attributes:
        table: The table of the results file. A run that is held to AVX2 adds `-avx2` to it.
        shape: The random weights to run, or None for SmolLM2-360M.
        trial_shape: A few layers of a like model, on which the peers' flags are chosen.
        precisions: What Berth runs: `stored` is the same file, and the others are its own formats.
        has_avx2_rows: Whether a run measures the case again with every server held to AVX2.
    """

    table: str
    title: str
    file_type: str
    shape: shapes.Shape | None = None
    trial_shape: shapes.Shape | None = None
    workloads: tuple[Workload, ...] = _STANDARD
    precisions: tuple[str, ...] = ("stored",)
    has_avx2_rows: bool = False

    def format_title(self, precision: str, work: Workload) -> str:
        weights = (
            self.file_type if precision == "stored" else f"{precision} against {self.file_type}"
        )
        return f"{self.title}, {weights}, {work.title}"

    def write_gguf(self, smollm: Path) -> Path:
        if self.shape:
            return shapes.write_gguf(self.shape, smollm, self.file_type)
        return peers.gguf(smollm, self.file_type)

    def write_trial_gguf(self, smollm: Path) -> Path:
        return replace(self, shape=self.trial_shape or self.shape).write_gguf(smollm)

    def write_model(self, smollm: Path, precision: str) -> Path:
        """Returns what Berth serves."""
        if precision == "stored":
            return self.write_gguf(smollm)
        return shapes.write_checkpoint(self.shape, smollm) if self.shape else smollm


def _make_llama_case(title: str, shape: shapes.Shape, file_type: str, *own_formats: str) -> Case:
    trial_shape, precisions = shapes.LLAMA_1B.cut(4), ("stored", *own_formats)
    return Case("gguf", title, file_type, shape, trial_shape, _STANDARD, precisions, True)


_SMOLLM_SINGLE = Workload("1 client, 16 in, 128 out", 1, 16, 128)
SMOLLM_BATCH = Workload("16 clients, 128 in, 64 out", 1, 128, 64, clients=16)
_SMOLLM_WORKLOADS = (
    _SMOLLM_SINGLE,
    SMOLLM_BATCH,
    Workload("a prompt of 512 tokens", 1, 512, 1),
    Workload("a prompt of 4,096 tokens", 1, 4096, 1),
    Workload("1 client at 4,096 tokens of context", 1, 4096, 48, times_decode_only=True),
)
_MOE, _HYBRID = shapes.QWEN3_30B_A3B, shapes.QWEN3_5_4B

CASES = {
    "1b-q4": _make_llama_case("1B", shapes.LLAMA_1B, "Q4_K_M", "int4"),
    "1b-q8": _make_llama_case("1B", shapes.LLAMA_1B, "Q8_0", "int8"),
    "moe": Case("gguf", "Qwen3-30B-A3B", "Q4_K_M", _MOE, _MOE.cut(2)),
    "3b-q4": _make_llama_case("3B", shapes.LLAMA_3B, "Q4_K_M"),
    "3b-q8": _make_llama_case("3B", shapes.LLAMA_3B, "Q8_0"),
    "hybrid": Case("gguf", "Qwen3.5-4B", "Q4_K_M", _HYBRID, _HYBRID.cut(4)),
    "smollm2-int8": Case(
        "smollm2", "SmolLM2-360M", "Q8_0", workloads=_SMOLLM_WORKLOADS, precisions=("int8",)
    ),
    "smollm2-int4": Case(
        "smollm2", "SmolLM2-360M", "Q4_0", workloads=(_SMOLLM_SINGLE,), precisions=("int4",)
    ),
    "gemma-4": Case("families", "Gemma 4 E2B", "Q4_K_M", shapes.GEMMA_4_E2B),
    "gpt-oss": Case("families", "gpt-oss-20b", "MXFP4_MOE", shapes.GPT_OSS_20B),
}
