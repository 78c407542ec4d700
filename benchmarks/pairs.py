"""Times two servers in alternation, so that drift in the machine's speed affects both."""

import statistics
import time

_SETTLE_SECONDS = 0.15  # lets the other server's threads stop spinning

HEADING = (
    "| Workload | Peer at its best | Berth | Peer | Speed-up (range) | Target |\n"
    "|---|---|---|---|---|---|"
)


def alternate(ours, theirs, inputs):
    """Calls both functions on each input, swapping their order. Returns each one's results."""
    return alternate_all([ours, theirs], inputs)


def alternate_all(functions, inputs):
    """Calls every function on each input, and reverses their order from one input to the next."""
    results = [[] for _ in functions]
    for index, item in enumerate(inputs):
        for side in range(len(functions))[:: 1 if index % 2 else -1]:
            time.sleep(_SETTLE_SECONDS)
            results[side].append(functions[side](item))
    return results


def format_spread(values, style=".2f", unit=""):
    """Formats the median of the values, with their range."""
    median = statistics.median(values)
    return f"{median:{style}}{unit} ({min(values):{style}} to {max(values):{style}})"


def format_cells(title, peer, times, format_result):
    ratios = [theirs / ours for ours, theirs in zip(*times, strict=True)]
    medians = [format_result(statistics.median(each)) for each in times]
    return [title, peer, *medians, format_spread(ratios, unit="x")]


def format_row(title, peer, times, format_result, target):
    return f"| {' | '.join(format_cells(title, peer, times, format_result))} | {target}x |"
