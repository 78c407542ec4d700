"""A plan as `berth plan` prints it."""

import json
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from berth.engines.base import CachePool, MemoryUsage, ReplicaPlan
from berth.hardware.inventory import Device
from berth.planner.plan import ChatAbilities, ModelPlan, Plan, join_names
from berth.utils.text import format_table, sanitize_line, shell_quote
from berth.utils.units import format_file_size, format_ranges, format_size, pluralize

_LINE_WIDTH = 100
_BAR_WIDTH = 30
_MAX_SETTING_WIDTH = 70
_MAX_ROWS = 16
_BAR_MARKS = {"weights": "#", "overhead": "+", "KV cache": "=", "other use": "x", "free": "."}


def format_plan(plan: Plan) -> str:
    devices_by_reason: dict[str, list[str]] = defaultdict(list)
    for device_id, reason in plan.unused.items():
        devices_by_reason[reason].append(device_id)
    unused = [f"{join_names(ids, _MAX_ROWS)}: {why}." for why, ids in devices_by_reason.items()]
    blocks = [block for model in plan.models for block in _format_model(model)]
    blocks += [_format_memory(plan), _section("Unused devices", _bullets(unused))]
    blocks.append([f"WARNING: {sanitize_line(warning)}" for warning in plan.warnings])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def format_command(replica: ReplicaPlan) -> str:
    """Writes a replica's command, with its variables and core pinning, as one line of shell."""
    variables = [f"{name}={shell_quote(value)}" for name, value in replica.env.items()]
    pinning = ["taskset", "-c", format_ranges(replica.cpus)] if replica.cpus else []
    return " ".join([*variables, *pinning, *map(shell_quote, replica.command)])


def _format_model(model: ModelPlan) -> Iterator[list[str]]:
    """Yields the blocks of lines for one model. An empty block is not printed."""
    replicas = model.replicas
    yield [
        f"{sanitize_line(model.name)}: {pluralize(len(replicas), 'replica')} on "
        f"{model.engine_title}, with KV cache for "
        f"{pluralize(model.full_contexts, 'full context')} of {model.context:,} tokens"
    ]
    rows = [["Replica", "Devices", "Parallelism", "Threads", "KV cache tokens", "Full contexts"]]
    for number, replica in enumerate(replicas[:_MAX_ROWS], 1):
        parallel = str(replica.parallel) if replica.parallel.size > 1 else "none"
        contexts = f"{int(replica.full_contexts * 10) / 10:g}"  # rounded down, never up
        counts = [str(replica.threads), f"{replica.kv_tokens:,}", contexts]
        rows.append([str(number), _format_devices(replica), parallel, *counts])
    yield _indent(format_table(rows, right_aligned=(3, 4, 5)) + _count_omitted(len(replicas)))

    yield _section("Cache pools", _format_pools(replicas[:_MAX_ROWS]))
    groups = Counter(json.dumps(r.placement_group.bundles) for r in replicas if r.placement_group)
    bounds = "{} to {}".format(*model.replica_bounds) if model.replica_bounds else None
    lines = [f"{bounds or count} x {sanitize_line(bundles)}" for bundles, count in groups.items()]
    yield _section("Placement group bundles", lines)
    yield _section("Chat", _format_chat(model.chat) if model.chat else [])
    yield _section("Why", _bullets(model.reasons))

    # Options from the command line need no reminder, unless they were merged with other settings.
    if any(not given.origin.startswith("--") for given in model.origins):
        rows = [
            [f"{given.setting} {given.value}".strip()[:_MAX_SETTING_WIDTH], f"from {given.origin}"]
            for given in model.origins
        ]
        yield _section("Settings", format_table(rows))
    alternatives = [
        f"Use {other.options} to get {other.gain}. That layout, {other.layout}, holds "
        f"{pluralize(other.full_contexts, 'full context')} of {other.context:,} tokens."
        for other in model.alternatives
    ]
    yield _section("Other layouts", _bullets(alternatives))
    commands = [*map(format_command, replicas[:_MAX_ROWS]), *_count_omitted(len(replicas))]
    yield _section("Commands (Berth adds a private --port and API key to each at launch)", commands)


def _format_pools(replicas: Sequence[ReplicaPlan]) -> list[str]:
    """Lists the parts of each cache that has several. Replicas with equal caches share rows."""
    numbers: dict[tuple[CachePool, ...], list[int]] = defaultdict(list)
    for number, replica in enumerate(replicas, 1):
        if len(replica.cache_pools) > 1:
            numbers[replica.cache_pools].append(number)
    rows = [["Replica", "Pool", "Capacity", "Size"]]
    for pools, owners in numbers.items():
        for pool in pools:
            capacity = pluralize(pool.capacity, pool.unit.removesuffix("s"))
            size = format_file_size(pool.size_bytes)
            rows.append([format_ranges(owners), pool.kind.replace("_", " "), capacity, size])
    return format_table(rows, right_aligned=(2, 3)) if numbers else []


def _format_chat(chat: ChatAbilities) -> list[str]:
    reasoning, images = chat.reasoning_format or "none", "yes" if chat.images else "no"
    if chat.opens_reasoning:
        reasoning += " (the prompt opens it)"
    if chat.template_images and not chat.images:
        images += " (the chat template has them, but the model as served does not)"
    tools = chat.tool_format or "none (Berth describes the tools, and asks for hermes)"
    rows = [["Tool format", tools], ["Reasoning format", reasoning], ["Images", images]]
    return format_table(rows)


def _format_devices(replica: ReplicaPlan) -> str:
    by_node: dict[str | None, list[str]] = defaultdict(list)
    for device in replica.devices:
        by_node[device.node].append(device.id)
    return " ".join((f"{node}/" if node else "") + ",".join(ids) for node, ids in by_node.items())


def _format_memory(plan: Plan) -> list[str]:
    """Draws a bar for each device that is used by the models that load at the start."""
    usages: dict[Device, list[MemoryUsage]] = defaultdict(list)
    for replica in (r for model in plan.models if not model.on_demand for r in model.replicas):
        for device, usage in zip(replica.devices, replica.device_memory, strict=True):
            usages[device].append(usage)
    if not usages:
        return []
    order = {device.id: index for index, device in enumerate(plan.inventory.devices)}
    rows = [["", "", *(f"{mark} {part}" for part, mark in _BAR_MARKS.items()), ""]]
    for device in sorted(usages, key=lambda d: order.get(d.id, len(order)))[:_MAX_ROWS]:
        parts = [
            sum(usage.weights_bytes for usage in usages[device]),
            sum(usage.overhead_bytes for usage in usages[device]),
            sum(usage.kv_bytes for usage in usages[device]),
            device.memory_bytes - device.free_bytes,
        ]
        parts.append(device.memory_bytes - sum(parts))
        bar = ""
        for mark, end_bytes in zip(_BAR_MARKS.values(), accumulate(parts), strict=True):
            bar = bar.ljust(round(_BAR_WIDTH * end_bytes / device.memory_bytes), mark)
        sizes = [format_size(part) if part else "-" for part in parts]
        rows.append([device.label, f"[{bar}]", *sizes, device.name])
    table = format_table(rows, right_aligned=range(2, 7))
    return _section("Memory", table + _count_omitted(len(usages)))


def _count_omitted(rows: int) -> list[str]:
    return [f"and {rows - _MAX_ROWS} more, which --json lists"] if rows > _MAX_ROWS else []


def _bullets(sentences: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        _LINE_WIDTH - 2, "- ", "  ", break_long_words=False, break_on_hyphens=False
    )
    return [line for sentence in sentences for line in wrapper.wrap(sanitize_line(sentence))]


def _section(title: str, lines: Sequence[str]) -> list[str]:
    return [title, *_indent(lines)] if lines else []


def _indent(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]
