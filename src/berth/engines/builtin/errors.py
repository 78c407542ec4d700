"""Explains why the built-in engine cannot start, or why it ended."""

from collections.abc import Sequence
from dataclasses import replace

from berth.engines.base.errors import COMMON_CAUSES, FailureDiagnosis, diagnose_exit
from berth.engines.base.replica import ReplicaPlan
from berth.errors import InputError

MISSING_KERNELS = (
    "The built-in engine has no CPU kernels, because Berth was installed without a C compiler or "
    "Python's headers. Install those (on Debian, gcc and python3-dev), and then reinstall Berth "
    "with `pip install --force-reinstall --no-cache-dir`. vLLM, llama.cpp and --executor torch do "
    "not need the kernels."
)


def diagnose(plan: ReplicaPlan, status: int, log: Sequence[str]) -> FailureDiagnosis:
    """Diagnose the log. The engine exits with an InputError's status if it rejects the model."""
    diagnosis = diagnose_exit(COMMON_CAUSES, status, log)
    is_bad_input = status == InputError.exit_status and not diagnosis.is_port_conflict
    return replace(diagnosis, is_bad_input=is_bad_input)
