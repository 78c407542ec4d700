"""Sizes each pool of a text model's cache: full attention, sliding windows and recurrent states.

Every pool starts at the least that the requested contexts need. Spare memory is then shared out in
equal bytes, and a pool stops growing when more would be of no use.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from berth.config.flags import Flags
from berth.config.settings import DeploymentConfig
from berth.engines.base import CachePool, CapacityRequest, find_largest
from berth.engines.base.memory import DEFAULT_HOST_KV_TOKENS
from berth.models.layers import AttentionSpec
from berth.models.recurrent import CausalConvSpec, RecurrentSpec
from berth.models.tracing import ModelSizes
from berth.protocol import engine_limits
from berth.protocol.engine_limits import BLOCK_SIZE, MAX_NUM_SEQS, NUM_SAVED_STATES_PER_CONVERSATION
from berth.utils.units import GIB, format_file_size, pluralize, round_up

# The share of the remaining memory that a cache may take. A host's is also for other programs.
HOST_SHARE, GPU_SHARE = 0.5, 0.9
_STATE_VALUE_BYTES = 4  # Recurrent states are float32 in every precision.
# The running sequences and saved states that a model gets before any memory counts as spare.
_RESERVED_SEQS, _RESERVED_STATES = 16, 2 * NUM_SAVED_STATES_PER_CONVERSATION
_RESERVED_BEAMS = 4  # A request this wide gets its windows, however much context that costs.
# In host memory, each of the two stops growing at this many slots or bytes, whichever is more.
_HOST_SLOTS, _HOST_SLOTS_BYTES = 32, GIB // 2


@dataclass(frozen=True)
class PoolSizes:
    """The capacity of each pool. A pool that the model lacks has a capacity, but takes no memory.

    Attributes:
        kv_tokens: The pool of the full-attention and latent layers.
        window_tokens: Each pool of sliding-window layers.
        num_running: The sequences that run at once, each with a slot for its recurrent state.
        num_saved: The further slots, for the states that the prefix cache keeps.
    """

    kv_tokens: int
    window_tokens: int
    num_running: int
    num_saved: int

    @property
    def num_slots(self) -> int:
        return engine_limits.count_state_slots(self.num_running) + self.num_saved


def count_token_bytes(spec: AttentionSpec, kv_precision: str, head_padding: int) -> int:
    """Return what one token adds to a layer's cache. A latent layer caches only its key."""
    width, is_latent = round_up(spec.head_size, head_padding), bool(spec.latent_size)
    head_bytes = engine_limits.count_cached_head_bytes(width, kv_precision, is_latent=is_latent)
    return (1 if is_latent else 2) * spec.num_kv_heads * head_bytes


def count_state_values(spec: RecurrentSpec, head_padding: int) -> int:
    *others, last = spec.state_shape
    padding = 1 if isinstance(spec, CausalConvSpec) else head_padding
    return max(1, math.prod(others) * round_up(last, padding))


@dataclass
class PoolSizer:
    """Sizes and describes the pools of one replica, for one request."""

    model: ModelSizes
    config: DeploymentConfig
    request: CapacityRequest
    kv_precision: str
    head_padding: int
    batch_tokens: int

    def __post_init__(self) -> None:
        self._context = round_up(self.request.context, BLOCK_SIZE)
        state_values = sum(count_state_values(s, self.head_padding) for s in self.model.states)
        self._slot_bytes = state_values * _STATE_VALUE_BYTES
        self._window = max((spec.sliding_window or 0 for spec in self.model.kv_caches), default=0)
        self._token_bytes = dict.fromkeys(("full_attention", "latent", "sliding_window"), 0)
        for spec in self.model.kv_caches:
            kind = "latent" if spec.latent_size else "full_attention"
            size_bytes = count_token_bytes(spec, self.kv_precision, self.head_padding)
            self._token_bytes["sliding_window" if spec.sliding_window else kind] += size_bytes
        self._window_bytes = self._token_bytes["sliding_window"]
        self._full_bytes = sum(self._token_bytes.values()) - self._window_bytes

    def choose_sizes(self, room_bytes: int, *, is_host: bool) -> PoolSizes:
        """Size the pools for the memory that the weights and overhead leave. They may exceed it."""
        sizes = self._add_reserve(self._find_least_sizes(), room_bytes)
        return self._fill(sizes, room_bytes, is_host=is_host) if self.request.fill else sizes

    def count_bytes(self, sizes: PoolSizes) -> int:
        kv_bytes = sizes.kv_tokens * self._full_bytes + sizes.window_tokens * self._window_bytes
        return kv_bytes + sizes.num_slots * self._slot_bytes

    def count_missing_bytes(self, sizes: PoolSizes) -> int:
        """Return what --kv-tokens, or the engine's limit on sequences, denies to the request."""
        num_tokens = max(0, self.request.contexts * self._context - sizes.kv_tokens)
        num_slots = max(0, self.request.contexts - sizes.num_running)
        return num_tokens * (self._full_bytes + self._window_bytes) + num_slots * self._slot_bytes

    def count_full_contexts(self, sizes: PoolSizes) -> float:
        limits = [sizes.kv_tokens / self._context]
        if self._window and sizes.window_tokens < sizes.kv_tokens:
            limits.append(self._count_windows(sizes.window_tokens))
        return min(*limits, sizes.num_running) if self._slot_bytes else min(limits)

    def write_flags(self, sizes: PoolSizes) -> Flags:
        flags = Flags().plus("--kv-tokens", sizes.kv_tokens)
        if self._window:
            flags = flags.plus("--window-tokens", sizes.window_tokens)
        if self._slot_bytes:
            flags = flags.plus("--max-num-seqs", sizes.num_running)
            flags = flags.plus("--state-slots", sizes.num_slots)
        return flags

    def list_pools(self, sizes: PoolSizes) -> Iterator[CachePool]:
        for kind, token_bytes in self._token_bytes.items():
            if token_bytes:
                tokens = sizes.window_tokens if kind == "sliding_window" else sizes.kv_tokens
                yield CachePool(kind, tokens, "tokens", tokens * token_bytes)
        if self._slot_bytes:
            slots = {
                "running_states": sizes.num_slots - sizes.num_saved,
                "saved_states": sizes.num_saved,
            }
            for kind, count in slots.items():
                yield CachePool(kind, count, "states", count * self._slot_bytes)

    def explain(self, sizes: PoolSizes) -> Iterator[str]:
        if self._window and sizes.window_tokens < sizes.kv_tokens:
            least = self._count_window_tokens(1)
            size_bytes = self._context * self._full_bytes + least * self._window_bytes
            yield (
                f"Sliding-window layers keep only a sequence's last {self._window:,} tokens, in a "
                f"pool of their own. So one full context needs {format_file_size(size_bytes)}."
            )
        if not self._slot_bytes:
            if self.config.saved_states is not None:
                yield "--saved-states does not apply, because the model has no recurrent layers."
            return
        more = " Raise --concurrency for more." if sizes.num_running < MAX_NUM_SEQS else ""
        yield (
            f"Each sequence has a recurrent state of {format_file_size(self._slot_bytes)}, however "
            f"short it is. There is room for {pluralize(sizes.num_running, 'running sequence')}, "
            f"and each beam counts as one.{more}"
        )
        yield (
            "A cached prefix can be reused only where its state was saved. Slots that no sequence "
            f"is using hold such states, as do {sizes.num_saved:,} more, which --saved-states sets."
        )

    def _find_least_sizes(self) -> PoolSizes:
        config, contexts = self.config, self.request.contexts
        kv_tokens = round_up(config.kv_tokens or contexts * self._context, BLOCK_SIZE)
        num_seqs = max(contexts, config.num_beams)
        window_tokens = min(kv_tokens, self._count_window_tokens(num_seqs)) if self._window else 0
        if config.kv_tokens and not self._full_bytes:  # The option then has no other pool to size.
            window_tokens = kv_tokens
        if not self._slot_bytes:
            return PoolSizes(kv_tokens, window_tokens, MAX_NUM_SEQS, 0)
        num_running = min(num_seqs, MAX_NUM_SEQS)
        return PoolSizes(kv_tokens, window_tokens, num_running, config.saved_states or 0)

    def _add_reserve(self, least: PoolSizes, room_bytes: int) -> PoolSizes:
        """Make room for a few clients. That may shorten a context, but never one that was given."""
        config, kv_bytes = self.config, least.kv_tokens * self._full_bytes
        is_given = config.context or config.own_context or config.kv_tokens
        beam_tokens = min(least.kv_tokens, self._count_window_tokens(_RESERVED_BEAMS))
        beam_bytes = (beam_tokens - least.window_tokens) * self._window_bytes if kv_bytes else 0
        extra_bytes = max(kv_bytes // 2, beam_bytes)
        limit_bytes = room_bytes if is_given else self.count_bytes(least) + extra_bytes
        cheap_tokens = kv_bytes // 8 // max(1, self._window_bytes)
        window_tokens = max(
            beam_tokens,
            self._count_window_tokens(2 * self.request.contexts),  # Each has one to resume from.
            min(cheap_tokens, self._count_window_tokens(_RESERVED_SEQS + _RESERVED_STATES)),
        )
        most = PoolSizes(least.kv_tokens, window_tokens, _RESERVED_SEQS, _RESERVED_STATES)
        return self._grow(least, most, limit_bytes)

    def _fill(self, sizes: PoolSizes, room_bytes: int, *, is_host: bool) -> PoolSizes:
        max_tokens, num_running, num_saved = (
            MAX_NUM_SEQS * self._context,
            MAX_NUM_SEQS,
            MAX_NUM_SEQS,
        )
        limit_bytes = int(GPU_SHARE * room_bytes)
        if is_host:
            share_tokens = int(HOST_SHARE * room_bytes) // max(1, self._full_bytes)
            max_tokens = min(DEFAULT_HOST_KV_TOKENS, share_tokens)
            num_slots = max(_HOST_SLOTS, _HOST_SLOTS_BYTES // max(1, self._slot_bytes))
            num_running = min(num_slots, MAX_NUM_SEQS)
            num_saved = max(num_running, self.request.contexts * NUM_SAVED_STATES_PER_CONVERSATION)
            # A long context takes more than the share, and must not starve the other pools.
            used_bytes = self.count_bytes(sizes)
            limit_bytes = used_bytes + int(HOST_SHARE * (room_bytes - used_bytes))
        max_tokens = sizes.kv_tokens if self.config.kv_tokens else max_tokens
        most = PoolSizes(max_tokens, max_tokens, num_running, num_saved)
        return self._grow(sizes, most, limit_bytes)

    def _count_window_tokens(self, num_seqs: int) -> int:
        limits = (self._window, self._context, self.batch_tokens)
        return engine_limits.count_window_blocks(*limits, num_seqs) * BLOCK_SIZE

    def _count_windows(self, window_tokens: int) -> int:
        """Return how many sequences of any length fit in a window's pool at once."""
        most = window_tokens // min(self._window, self._context)
        return find_largest(1, most, lambda n: self._count_window_tokens(n) <= window_tokens) or 0

    def _grow(self, least: PoolSizes, most: PoolSizes, limit_bytes: int) -> PoolSizes:
        """Raise the pools to the highest common size in bytes at which they stay in the limit."""
        if self.config.saved_states is not None:
            most = replace(most, num_saved=least.num_saved)

        def count(level_bytes: int, unit_bytes: int, low: int, high: int) -> int:
            return max(low, min(high, level_bytes // max(1, unit_bytes)))

        def count_tokens(level_bytes: int, token_bytes: int, low: int, high: int) -> int:
            return count(level_bytes, token_bytes, low, high) // BLOCK_SIZE * BLOCK_SIZE

        def raise_to(level: int) -> PoolSizes:
            kv_tokens = count_tokens(level, self._full_bytes, least.kv_tokens, most.kv_tokens)
            max_window = min(kv_tokens, most.window_tokens)
            window = count_tokens(level, self._window_bytes, least.window_tokens, max_window)
            # Running and saved states are one pool, so each gets half of its size.
            running = count(level // 2, self._slot_bytes, least.num_running, most.num_running)
            saved = count(level // 2, self._slot_bytes, least.num_saved, most.num_saved)
            if self._window and window < kv_tokens:  # Tokens without a window would be of no use.
                usable_tokens = max(window, self._count_windows(window) * self._context)
                kv_tokens = max(least.kv_tokens, min(kv_tokens, usable_tokens))
            return PoolSizes(kv_tokens, window, running, saved)

        # At twice the limit, any pool that can still grow exceeds it.
        level = find_largest(
            0, 2 * limit_bytes, lambda each: self.count_bytes(raise_to(each)) <= limit_bytes
        )
        return raise_to(level) if level else least
