"""Two sides, timed in turn."""

import statistics
import time

_SETTLE_SECONDS = 0.3  # lets the other side's threads stop spinning


def alternate(ours, theirs, errands):
    """Each side is a function from an errand to its seconds. Returns a list for each."""
    times = [], []
    for turn, errand in enumerate(errands):
        for side in (0, 1) if turn % 2 else (1, 0):
            time.sleep(_SETTLE_SECONDS)
            times[side].append((ours, theirs)[side](errand))
    return times


def row(title, peer, times, figure, target):
    ratios = [theirs / ours for ours, theirs in zip(*times, strict=True)]
    spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    cells = [
        title,
        peer,
        *(figure(statistics.median(each)) for each in times),
        spread,
        f"{target}x",
    ]
    return f"| {' | '.join(cells)} |"


HEADING = "| Work | Peer at its best | Berth | Peer | Ratio (range) | Target |\n" + "|---" * 6 + "|"
