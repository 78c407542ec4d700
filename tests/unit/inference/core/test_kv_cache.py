"""The block pool and the KV cache manager, one mechanism at a time."""

from berth.inference.core.block_pool import BlockPool
from berth.inference.core.capacity import Capacity
from berth.inference.core.kv_cache_manager import KVCacheManager
from berth.inference.core.scheduler_request import ScheduledRequest, SchedulerRequest
from berth.inference.executor_interface import KVCacheSpec

FULL = KVCacheSpec()


def allocate(cache, sequence, num_tokens):
    batch, request = cache.begin_step([]), SchedulerRequest(0, sequence.token_ids, 1)
    cache.allocate(ScheduledRequest(request, [(sequence, num_tokens)], needs_logits=True), batch)
    return batch.kv_metadata[FULL]


def compute(cache, sequence, num_tokens):
    metadata = allocate(cache, sequence, num_tokens)
    cache.commit(sequence, sequence.num_computed + num_tokens)
    return metadata


def prefill(cache, token_ids, cache_salt=b""):
    sequence = cache.create_sequence(token_ids, cache_salt)
    compute(cache, sequence, len(token_ids))
    return sequence


def test_empty_blocks_are_used_before_the_oldest_cached_block_is_evicted():
    pool = BlockPool(3)
    old, new = (pool.cache_full_block(pool.allocate(), key) for key in (b"old", b"new"))
    pool.release(old)
    pool.release(new)
    assert pool.allocate() not in (old, new)
    assert pool.allocate() == old
    assert (pool.get_cached_block(b"old"), pool.get_cached_block(b"new")) == (None, new)


def test_equal_full_blocks_are_merged():
    cache = KVCacheManager(Capacity({FULL: 4}))
    first, second = prefill(cache, [1] * 16), prefill(cache, [1] * 16)
    assert first.block_tables == second.block_tables
    assert cache.num_free_blocks == 3


def test_only_the_first_writer_of_a_block_shared_by_two_copies_it():
    cache = KVCacheManager(Capacity({FULL: 3}))
    parent = prefill(cache, [1] * 20)
    child, shared_block = cache.fork(parent), parent.block_tables[FULL][-1]
    assert cache.can_allocate([(parent, 1), (child, 1)])
    assert not cache.can_allocate([(parent, 13), (child, 1)])
    assert compute(cache, child, 1).blocks_to_copy == [shared_block, child.block_tables[FULL][-1]]
    assert compute(cache, parent, 1).blocks_to_copy == []


def test_a_freed_prefix_is_reused_in_whole_blocks_and_only_with_the_same_salt():
    cache = KVCacheManager(Capacity({FULL: 8}))
    cache.free(prefill(cache, list(range(40)), b"a"))
    skipped = [
        cache.reuse_prefix(cache.create_sequence(range(50), salt), 49)
        for salt in (b"a", b"b", None)
    ]
    assert skipped == [32, 0, 0]


def test_commit_frees_the_blocks_of_rejected_draft_tokens():
    cache = KVCacheManager(Capacity({FULL: 4}))
    sequence = prefill(cache, [1] * 15)
    sequence.token_ids.append(2)
    allocate(cache, sequence, 5)
    assert cache.num_free_blocks == 2
    cache.commit(sequence, 16)
    assert cache.num_free_blocks == 3
