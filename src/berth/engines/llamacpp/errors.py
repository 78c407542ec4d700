"""Explains why llama-server ended."""

from collections.abc import Sequence
from dataclasses import replace

from berth.engines.base import FailureDiagnosis, ReplicaPlan
from berth.engines.base.errors import COMMON_CAUSES, diagnose_exit

_CAUSES = {
    r"unknown model architecture": (
        "this version of llama.cpp does not know the model's architecture. Update llama.cpp"
    ),
    **COMMON_CAUSES,
}


def diagnose(plan: ReplicaPlan, status: int, log: Sequence[str]) -> FailureDiagnosis:
    """Diagnose the log. A replica on several devices may also have met a driver's bug."""
    diagnosis = diagnose_exit(_CAUSES, status, log)
    if len(plan.devices) == 1:
        return diagnosis
    hint = f"some drivers fail with several devices. Try one device: --device {plan.devices[0].id}"
    return replace(diagnosis, cause=f"{diagnosis.cause}; or {hint}" if diagnosis.cause else hint)
