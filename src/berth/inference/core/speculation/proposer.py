"""The interface between the engine and a source of draft tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from berth.inference.core.scheduler_request import ScheduledRequest, SchedulerRequest
from berth.inference.executor_interface import ForwardBatch, SamplingMetadata

MAX_DRAFT_LEN = 15


@dataclass(eq=False, slots=True)
class Draft:
    """The tokens proposed so far for one request's next step. Proposers only read it.

    Attributes:
        request: A request with one sequence, which has finished its prefill.
        token_ids: The draft tokens, which follow that sequence's `token_ids`.
        metadata: How the target model will sample the token after them. A proposer that samples
            with the same filters and the same random number agrees with the target most often.
    """

    request: SchedulerRequest
    token_ids: list[int]
    metadata: SamplingMetadata


class DraftToken(NamedTuple):
    """One proposed token.

    Attributes:
        confidence: A number from 0 to 1 that rises with the chance of acceptance, such as the
            proposer's own probability. The speculator measures what each value is worth.
    """

    token_id: int
    confidence: float


class Proposer(ABC):
    """Proposes draft tokens for a batch of requests, one position at a time.

    Before a step, the speculator calls `propose` for as long as another token is worth its cost,
    each time with some of the drafts of the call before. It may skip any request in any step.
    After the step, it calls `observe`, and then `remove_request` for the requests that have ended.

    Attributes:
        runs_model: Whether a call of `propose` is slow enough to be weighed against its gain.
    """

    runs_model = True

    @abstractmethod
    def propose(self, drafts: Sequence[Draft]) -> list[DraftToken | None]:
        """Return the next token of each draft, or None where there is nothing to propose."""

    def count_backlog(self, request: SchedulerRequest) -> int | None:
        """Count the tokens to compute before a request's draft, or return None to decline it."""
        return 0

    def observe(self, batch: ForwardBatch, scheduled: Sequence[ScheduledRequest]) -> None:  # noqa: B027
        """See a step that has run, with or without drafts, and the requests in the batch's order.

        Each unfinished request's sequences already hold its accepted and sampled tokens. The target
        executor still holds the step's hidden states, and no block has been allocated again.
        """

    def remove_request(self, request_id: int) -> None:  # noqa: B027
        """Free what is kept for a finished or aborted request. An unknown id is ignored."""
