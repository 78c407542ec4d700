"""Triton's statistics for one model."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

_COMPUTING = ("compute_input", "compute_infer", "compute_output")


class Statistics:
    def __init__(self) -> None:
        self._last_ms = 0
        self._failures = Counter[str]()
        self._by_rows: dict[int, Counter[str]] = defaultdict(Counter)

    def succeeded(self, rows: int, phases_ns: Mapping[str, int]) -> None:
        """A zero would vanish from a client's JSON, which then fails on the missing key."""
        self._last_ms = time.time_ns() // 10**6
        self._by_rows[rows].update({phase: max(1, ns) for phase, ns in phases_ns.items()}, count=1)

    def failed(self, ns: int) -> None:
        self._failures.update(count=1, ns=ns)

    def report(self) -> dict[str, Any]:
        def durations(totals: Counter[str], *phases: str) -> dict[str, Any]:
            return {phase: {"count": totals["count"], "ns": totals[phase]} for phase in phases}

        totals = sum(self._by_rows.values(), Counter[str]())
        totals["success"] = sum(totals[phase] for phase in ("queue", *_COMPUTING))
        failures = {key: self._failures[key] for key in ("count", "ns")}
        batches = sorted(self._by_rows.items())
        return {
            "last_inference": self._last_ms,
            "inference_count": sum(rows * each["count"] for rows, each in batches),
            "execution_count": totals["count"],
            "inference_stats": durations(totals, "success", "queue", *_COMPUTING)
            | {"fail": failures},
            "batch_stats": [
                {"batch_size": n, **durations(each, *_COMPUTING)} for n, each in batches
            ],
        }
