"""Times two servers in alternation, so that drift in the machine's speed affects both."""

import statistics
import time

_SETTLE_SECONDS = 0.3  # lets the other server's threads stop spinning

HEADING = (
    "| Workload | Peer at its best | Berth | Peer | Speed-up (range) | Target |\n"
    "|---|---|---|---|---|---|"
)


def alternate(ours, theirs, inputs):
    """Calls both functions on each input, swapping their order. Returns each one's results."""
    results = [], []
    for index, item in enumerate(inputs):
        for side in (0, 1) if index % 2 else (1, 0):
            time.sleep(_SETTLE_SECONDS)
            results[side].append((ours, theirs)[side](item))
    return results


def format_spread(values, style=".2f", unit=""):
    """Formats the median of the values, with their range."""
    median = statistics.median(values)
    return f"{median:{style}}{unit} ({min(values):{style}} to {max(values):{style}})"


def format_row(title, peer, times, format_result, target):
    ratios = [theirs / ours for ours, theirs in zip(*times, strict=True)]
    medians = [format_result(statistics.median(each)) for each in times]
    cells = [title, peer, *medians, format_spread(ratios, unit="x"), f"{target}x"]
    return f"| {' | '.join(cells)} |"
