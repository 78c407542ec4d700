"""Builds the `python -m berth.inference` command and environment of a replica."""

from collections.abc import Iterator, Mapping

from berth.engines.base import LaunchCommand, ReplicaPlan, ServedModelConfig
from berth.engines.base.templates import note_missing_template
from berth.hardware import masks

_TORCH_DEVICES = {"rocm": "cuda", "metal": "mps"}  # Where PyTorch's name is not the backend's.
_ENV = {
    # The kernels have their own threads, and these libraries' pools would compete for the cores.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # glibc would keep an arena for each thread: 14 MB for each that has computed a spectrogram.
    "MALLOC_ARENA_MAX": "1",
}


def build_command(
    served: ServedModelConfig, plan: ReplicaPlan, environ: Mapping[str, str]
) -> LaunchCommand:
    """Build the command for one replica. The memory estimator chose all of `plan.flags`."""
    # -P keeps the working directory, which may hold an untrusted model, off the import path.
    command = [plan.install.program, "-P", "-m", "berth.inference", str(served.checkpoint.path)]
    command += ["--threads", str(plan.threads), "--context", str(plan.context), *plan.flags.words()]
    if served.splits_reasoning and served.checkpoint.shape.task == "text":
        command.append("--split-reasoning")
    if served.checkpoint.draft and plan.flags.find("--draft-precision"):
        command += ["--draft", str(served.checkpoint.draft.path)]
    env = masks.CPU_ONLY_ENV
    if plan.backend != "cpu":
        command += ["--device", _TORCH_DEVICES.get(plan.backend, plan.backend)]
        env = masks.make_child_env(plan.devices)
    notes = note_missing_template(served.checkpoint, plan.flags)
    return LaunchCommand(command, env | _ENV, notes, tuple(_warn_of_formats(served)))


def _warn_of_formats(served: ServedModelConfig) -> Iterator[str]:
    template = served.template if served.checkpoint.shape.task == "text" else None
    if template and template.supports_tools and not template.tool_call_format:
        yield (
            f"The built-in engine cannot parse the tool calls of model {served.names[0]!r}, whose "
            "format is unknown. It asks the model for the hermes format instead, which the model "
            "may follow less well. llama.cpp or vLLM may parse the model's own format."
        )
