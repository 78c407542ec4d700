"""A plan as people read it."""

import json
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from berth.config.settings import ENGINE_TITLES
from berth.hardware.inventory import Device
from berth.planner.plan import MemoryUsage, ModelPlan, Plan, ReplicaPlan
from berth.utils.text import format_table, sanitize_line, shell_quote
from berth.utils.units import format_ranges, format_size, pluralize

_WIDTH = 100
_BAR_WIDTH = 30
_MOST_ROWS = 16
_MARKS = {"weights": "#", "overhead": "+", "cache": "=", "others": "x", "free": "."}


def format_plan(plan: Plan) -> str:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for device, reason in plan.unused.items():
        by_reason[reason].append(device)
    unused = [f"{_listed(devices)}: {reason}." for reason, devices in by_reason.items()]
    blocks = [block for model in plan.models for block in _model(model)]
    blocks += [_memory(plan), _section("Unused", _bullets(unused))]
    blocks.append([f"WARNING: {sanitize_line(warning)}" for warning in plan.warnings])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _model(model: ModelPlan) -> Iterator[list[str]]:
    replicas = model.replicas
    yield [
        f"{sanitize_line(model.name)}: {pluralize(len(replicas), 'replica')} on "
        f"{ENGINE_TITLES[model.engine]}, with room for "
        f"{pluralize(model.full_contexts, 'full context')} of {model.context:,} tokens"
    ]
    rows = [
        [
            str(number),
            _where(replica),
            str(replica.parallel) if replica.parallel.size > 1 else "none",
            str(replica.threads),
            f"{replica.kv_tokens:,}",
            f"{int(replica.full_contexts * 10) / 10:g}",
        ]
        for number, replica in enumerate(replicas[:_MOST_ROWS], 1)
    ]
    header = ["Replica", "Devices", "Split", "Threads", "Cache tokens", "Contexts"]
    yield _section(
        "", format_table([header, *rows], right_aligned=(3, 4, 5)) + _more(len(replicas))
    )
    claims = Counter(
        json.dumps(replica.placement_group.bundles)
        for replica in replicas
        if replica.placement_group
    )
    bounds = "{} to {}".format(*model.replica_bounds) if model.replica_bounds else None
    yield _section(
        "Bundles", [f"{bounds or count} x {sanitize_line(b)}" for b, count in claims.items()]
    )
    yield _section("Why", _bullets(model.reasons))
    # What was typed just now needs no reminder, unless it has been merged with something.
    if any(not given.origin.startswith("--") for given in model.origins):
        rows = [[f"{g.setting} {g.value}".strip()[:70], f"from {g.origin}"] for g in model.origins]
        yield _section("Settings", format_table(rows))
    others = [
        f"{other.layout} would hold {pluralize(other.full_contexts, 'context')} of "
        f"{other.context:,} tokens, for {other.gain}: {other.options}"
        for other in model.alternatives
    ]
    yield _section("Other layouts", _bullets(others))
    commands = [format_command(replica) for replica in replicas[:_MOST_ROWS]] + _more(len(replicas))
    yield _section("Commands (each gets a private --port and key as it starts)", commands)


def _where(replica: ReplicaPlan) -> str:
    by_node: dict[str | None, list[str]] = defaultdict(list)
    for device in replica.devices:
        by_node[device.node].append(device.id)
    return " ".join((f"{node}/" if node else "") + ",".join(ids) for node, ids in by_node.items())


def format_command(replica: ReplicaPlan) -> str:
    variables = [f"{name}={shell_quote(value)}" for name, value in replica.env.items()]
    pinning = ["taskset", "-c", format_ranges(replica.cpus)] if replica.cpus else []
    return " ".join([*variables, *pinning, *map(shell_quote, replica.command)])


def _memory(plan: Plan) -> list[str]:
    shares: dict[Device, list[MemoryUsage]] = defaultdict(list)
    for replica in (r for model in plan.models if not model.on_demand for r in model.replicas):
        for device, share in zip(replica.devices, replica.device_memory, strict=True):
            shares[device].append(share)
    if not shares:
        return []
    order = {device.id: index for index, device in enumerate(plan.inventory.devices)}
    rows = [["", "", *(f"{mark} {part}" for part, mark in _MARKS.items()), ""]]
    for device in sorted(shares, key=lambda d: order.get(d.id, len(order)))[:_MOST_ROWS]:
        parts = [
            sum(share.weights_bytes for share in shares[device]),
            sum(share.overhead_bytes for share in shares[device]),
            sum(share.kv_bytes for share in shares[device]),
            device.memory_bytes - device.free_bytes,
        ]
        parts.append(device.memory_bytes - sum(parts))
        sizes = [format_size(part) if part else "-" for part in parts]
        rows.append([device.label, f"[{_bar(parts)}]", *sizes, device.name])
    return _section("Memory", format_table(rows, right_aligned=range(2, 7)) + _more(len(shares)))


def _bar(parts: Sequence[int]) -> str:
    bar = ""
    for mark, end in zip(_MARKS.values(), accumulate(parts), strict=True):
        bar = bar.ljust(round(_BAR_WIDTH * end / sum(parts)), mark)
    return bar


def _listed(devices: Sequence[str]) -> str:
    rest = len(devices[_MOST_ROWS:])
    return ", ".join(devices[:_MOST_ROWS]) + (f" and {rest} more" if rest else "")


def _more(count: int) -> list[str]:
    return [f"and {count - _MOST_ROWS} more, which --json lists"] if count > _MOST_ROWS else []


def _bullets(sentences: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        _WIDTH - 2, "- ", "  ", break_long_words=False, break_on_hyphens=False
    )
    return [line for sentence in sentences for line in wrapper.wrap(sanitize_line(sentence))]


def _section(title: str, lines: Sequence[str]) -> list[str]:
    return [*[title] * bool(title), *(f"  {line}" for line in lines)] if lines else []
