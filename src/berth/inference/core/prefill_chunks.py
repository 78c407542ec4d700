"""Cuts prefills into chunks that fit a number of tokens and of scored prompt tokens."""

from collections.abc import Iterable

from berth.inference.core.scheduler_request import ScheduledRequest, SchedulerRequest


def chunk_prefills(
    requests: Iterable[SchedulerRequest],
    max_tokens: int,
    max_scored_tokens: int,
    protected: SchedulerRequest | None = None,
) -> list[ScheduledRequest]:
    """Give each request in turn as much of both limits as it can use.

    Up to half of each limit is reserved for the `protected` request, wherever it is in the order.
    """
    reserved = reserved_scored = 0
    if protected:
        reserved = min(protected.num_uncomputed, -(-max_tokens // 2))
        reserved_scored = min(len(protected.unscored_positions), -(-max_scored_tokens // 2))
    planned = []
    for request in requests:
        if not max_tokens:
            break
        if request is protected:
            reserved = reserved_scored = 0
        if request.unscored_positions:
            max_rows = max_scored_tokens - reserved_scored
            scheduled = _chunk_scoring(request, max_tokens - reserved, max_rows)
        else:
            scheduled = _chunk_prefill(request, max_tokens - reserved)
        if scheduled.chunks:
            planned.append(scheduled)
            max_tokens -= scheduled.num_tokens
            max_scored_tokens -= scheduled.num_scored_tokens
    return planned


def _chunk_scoring(request: SchedulerRequest, budget: int, max_rows: int) -> ScheduledRequest:
    """Schedule a prefill chunk that reaches at most `max_rows` of the unscored positions."""
    (seq,), unscored = request.sequences, request.unscored_positions
    num_tokens_before = unscored.start - seq.num_computed
    if len(unscored) > max_rows:
        budget = min(budget, num_tokens_before + max_rows)
    scheduled = _chunk_prefill(request, budget)
    num_reached = max(0, scheduled.num_tokens - num_tokens_before)
    scheduled.num_scored_tokens = min(num_reached, len(unscored))
    return scheduled


def _chunk_prefill(request: SchedulerRequest, budget: int) -> ScheduledRequest:
    """Schedule as much of a request's prefill as fits in `budget` tokens."""
    seqs = request.sequences
    if request.shared_prefix_len is not None:
        remaining = [(seqs[0], request.shared_prefix_len - seqs[0].num_computed)]
    elif sum(seq.num_uncomputed for seq in seqs) <= budget:
        chunks = [(seq, seq.num_uncomputed) for seq in seqs]
        return ScheduledRequest(request, chunks, needs_logits=True)
    else:
        # Hold back each last token, since a search needs all of its logits in the same step.
        remaining = [(seq, seq.num_uncomputed - 1) for seq in seqs]
    chunks = []
    for seq, num_remaining in remaining:
        if num_tokens := min(num_remaining, budget):
            chunks.append((seq, num_tokens))
            budget -= num_tokens
    return ScheduledRequest(request, chunks, needs_logits=False)
