"""Collects the log probabilities of a prompt's own tokens, and caches them for later prompts."""

from collections import OrderedDict
from collections.abc import Sequence

from berth.inference.core.request import PromptLogprob
from berth.inference.core.scheduler_request import ScheduledRequest, SchedulerRequest
from berth.inference.executor_interface import SamplerOutput, SamplingMetadata, SamplingRow
from berth.protocol.engine_limits import BLOCK_SIZE

MAX_CACHED_LOGPROBS = 2**16  # Scored tokens and their alternatives, which take at most 12 MiB.
_MIN_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI's API gives in its place.

# A block's hash, the token after the block, and the number of alternatives for each token.
_BlockKey = tuple[bytes, int, int]


class ScoreCache:
    """The scores that recently used blocks of prompts gave to the tokens one position later.

    The KV cache holds no logits, so a scored prompt can skip a cached block only if the block's
    scores are here too. The hashes are the prefix cache's, and so include the cache salt.
    """

    def __init__(self) -> None:
        self._blocks: OrderedDict[_BlockKey, Sequence[PromptLogprob]] = OrderedDict()
        self._num_logprobs = 0

    def get(self, key: _BlockKey) -> Sequence[PromptLogprob] | None:
        if scores := self._blocks.get(key):
            self._blocks.move_to_end(key)
        return scores

    def add(self, key: _BlockKey, scores: Sequence[PromptLogprob]) -> None:
        """Add a block's scores, and evict the least recently used blocks to make room."""
        if self.get(key):
            return
        self._blocks[key] = scores
        self._num_logprobs += _count_logprobs(key)
        while self._num_logprobs > MAX_CACHED_LOGPROBS:
            evicted_key, _ = self._blocks.popitem(last=False)
            self._num_logprobs -= _count_logprobs(evicted_key)


def _count_logprobs(key: _BlockKey) -> int:
    return BLOCK_SIZE * (1 + key[-1])


class PromptScorer:
    """Scores one request's prompt as its prefill proceeds, and keeps `unscored_positions` current.

    The scores outlast a preemption, so no position is scored twice.

    Attributes:
        scores: Entry i is for token i + 1, since nothing predicts the first token.
    """

    def __init__(self, request: SchedulerRequest, num_top_logprobs: int, cache: ScoreCache) -> None:
        self._request, self._num_top_logprobs, self._cache = request, num_top_logprobs, cache
        self.scores: list[PromptLogprob] = []
        self._update_request()

    def reuse_cached_scores(self) -> None:
        """Take whatever other requests have scored of this prompt's next blocks."""
        if not self._request.unscored_positions:
            return
        num_full_blocks = self._request.unscored_positions.stop // BLOCK_SIZE
        for index in range(len(self.scores) // BLOCK_SIZE, num_full_blocks):
            if not (cached := self._cache.get(self._make_key(index))):
                break
            self.scores[index * BLOCK_SIZE :] = cached
        self._update_request()

    def make_sampling_rows(self, scheduled: ScheduledRequest) -> list[SamplingRow]:
        """Return what to score in this step, each with its row in the batch's logits."""
        start, count = len(self.scores) + 1, scheduled.num_scored_tokens
        metadata = (
            SamplingMetadata(num_top_logprobs=self._num_top_logprobs, scored_token_id=token_id)
            for token_id in self._request.prompt_token_ids[start : start + count]
        )
        return list(enumerate(metadata, scheduled.first_logits_row - count))

    def advance(self, outputs: Sequence[SamplerOutput]) -> None:
        """Consume one sampler output for each sampling row."""
        first_block = len(self.scores) // BLOCK_SIZE
        for output in outputs:
            logprob, top = max(output.logprobs[0], _MIN_LOGPROB), tuple(output.top_logprobs)
            self.scores.append(PromptLogprob(output.token_ids[0], logprob, output.rank, top))
        for index in range(first_block, len(self.scores) // BLOCK_SIZE):
            block_scores = self.scores[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]
            self._cache.add(self._make_key(index), block_scores)
        self._update_request()

    def _make_key(self, index: int) -> _BlockKey:
        next_token_id = self._request.prompt_token_ids[(index + 1) * BLOCK_SIZE]
        return self._request.sequences[0].hash_block(index), next_token_id, self._num_top_logprobs

    def _update_request(self) -> None:
        request = self._request
        request.unscored_positions = range(len(self.scores), len(request.prompt_token_ids) - 1)
