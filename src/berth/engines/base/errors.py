"""From an engine's exit status and last words to a likely cause."""

import re
import signal
from collections.abc import Iterable

from berth.planner.plan import ReplicaPlan

PORT_TAKEN = re.compile(
    r"(?i)address already in use|couldn't bind|EADDRINUSE|Port \d+ on .* in use"
)
_CAUSES = {
    r"estimated maximum model length|larger than the (maximum number of tokens|available KV)": (
        "its cache cannot hold the context. Lower --context"
    ),
    r"Free memory on device": "another program has taken the card's memory since it was planned",
    r"out of memory|OutOfMemory|OutOfDeviceMemory|failed to allocate|bad_alloc|MemoryError": (
        "it ran out of memory. Lower --context or --concurrency, or free some"
    ),
    r"error while loading shared libraries|cannot open shared object": (
        "a library that this build needs is missing. Install it, or give another --engine-path"
    ),
    r"unknown model architecture|architectures .* are not supported|does not recognize this arch": (
        "this version of the engine does not know the model. Update it"
    ),
    r"trust_remote_code": "the model has its own code, which --trust-remote-code allows",
    r"invalid argument|unrecognized arguments|error while handling argument|invalid choice": (
        "the engine refused one of its flags"
    ),
    r"GatedRepo|gated repo": "the model is gated. Set HF_TOKEN",
    r"No space left on device": "a disk is full",
    r"NCCL": "its cards could not reach each other. Try NCCL_P2P_DISABLE=1, or --pipeline-parallel",
    r"no kernel image|invalid device function|driver version is insufficient": (
        "this build does not suit the card or its driver"
    ),
}


def describe_exit(status: int) -> str:
    if status == 128 + signal.SIGKILL:
        return "was killed"
    if status - 128 in signal.valid_signals():
        return f"was ended by a signal ({signal.strsignal(status - 128)})"
    return f"exited with status {status}"


def likely_cause(plan: ReplicaPlan, status: int, log: Iterable[str]) -> str | None:
    text = "\n".join(log)
    causes = [cause for pattern, cause in _CAUSES.items() if re.search(pattern, text, re.I)][:1]
    if not causes and PORT_TAKEN.search(text):
        causes = ["other programs keep taking its port"]
    if not causes and status == 128 + signal.SIGKILL:
        causes = ["the system killed it for lack of memory"]
    if not causes and status == 128 + signal.SIGILL:
        causes = ["this build uses instructions that the CPU lacks"]
    if plan.device_backend.install.engine == "llamacpp" and len(plan.devices) > 1:
        causes.append(
            f"some drivers fail with several devices. Try one device: --device {plan.devices[0].id}"
        )
    return "; or ".join(causes) or None
