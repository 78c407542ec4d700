"""A random workload for the scheduler, which checks every batch that it builds."""

import random
from collections import Counter, defaultdict

from hypothesis import strategies as st

from berth.inference.core.kv_cache_manager import KVCacheManager
from berth.inference.core.scheduler import Scheduler, SchedulerRequest, max_new_tokens_in_cache
from berth.inference.executor_interface import NO_BLOCK, KVCacheSpec
from berth.inference.sampling.strategy import Branch
from berth.protocol.engine_limits import BLOCK_SIZE


class Simulation:
    """Drives a scheduler at random, acting as both the executor and the search strategies.

    Each simulated cache slot holds a hash of everything that its token depends on, so any read of
    a wrong or stale block is detected.
    """

    def __init__(self, seed, windows, num_blocks, token_budget):
        self.rng = rng = random.Random(seed)
        self.token_budget, specs = token_budget, [KVCacheSpec(window) for window in windows]
        self.cache = KVCacheManager(dict.fromkeys(specs, num_blocks))
        self.scheduler = Scheduler(
            self.cache, token_budget, token_budget - 1, num_cross_attn_blocks=6
        )
        self.memory = {spec: defaultdict(dict) for spec in specs}
        self.cross_memory = {}  # Maps a block to (request id, number of encoder stages run).
        self.expected = {}  # Maps an unfinished request to the tokens of each of its sequences.
        self.prefixes = [[rng.randrange(3) for _ in range(100)] for _ in range(2)]
        self.events = Counter()

    def run(self, num_actions):
        for _ in range(num_actions):
            self.rng.choices([self._add, self._abort, self._step], [12, 1, 50])[0]()
            self._check_ref_counts()
        while self.expected:
            self._step()
            self._check_ref_counts()
        assert not self.scheduler.running and not self.scheduler.waiting

    def _add(self):
        rng = self.rng
        prompt = rng.choice(self.prefixes)[: rng.randint(1, 100)] + [7] * rng.choice([0, 0, 1, 20])
        num_seqs = min(rng.choice([1, 1, 2, 3, 8]), self.token_budget - 1)
        if room := max_new_tokens_in_cache(self.cache.num_blocks, len(prompt), num_seqs):
            self.events["added"] += 1
            max_tokens, salt = min(room, rng.choice([1, 5, 40, 90])), rng.choice([b"", b"x"])
            request = SchedulerRequest(self.events["added"], prompt, max_tokens, num_seqs, salt)
            if rng.random() < 0.2:
                request.num_encoder_stages = rng.randint(1, 3)
                request.num_cross_attn_blocks = rng.randint(1, 6)
            self.scheduler.add_request(request)
            self.expected[request] = [prompt]

    def _abort(self):
        if self.expected:
            request = self.rng.choice(list(self.expected))
            self.scheduler.remove_request(request)
            del self.expected[request]

    def _step(self):
        rng, oldest = self.rng, next(iter(self.expected), None)
        for request, sequences in self.expected.items():
            if request.num_seqs == 1 and len(sequences) == 1 and rng.random() < 0.2:
                request.draft_token_ids = [rng.randrange(3) for _ in range(rng.randint(1, 20))]
        batch, scheduled_requests = self.scheduler.schedule()
        assert len(batch.input_ids) <= self.token_budget
        if oldest:
            is_encoding = batch.encoder_stage and batch.encoder_stage.request_id == oldest.id
            assert is_encoding or scheduled_requests[0].request is oldest, "The oldest one starved."
        tokens = self._check_inputs(batch, scheduled_requests)
        self._check_self_attention(batch, [hashes for _, hashes in tokens])
        self._check_cross_attention(batch, [request for request, _ in tokens])
        for scheduled in scheduled_requests:
            request = scheduled.request
            self.events["preempted"] += request.num_preemptions > 0
            self.events["cached"] += request.num_cached_tokens > 0
            self.scheduler.update_from_output(
                scheduled, self._branch(request) if scheduled.needs_logits else []
            )

    def _check_inputs(self, batch, scheduled_requests):
        """Return each token's request, and the hashes of its sequence up to that token."""
        tokens, logits_indices = [], []
        for scheduled in scheduled_requests:
            request, draft = scheduled.request, scheduled.request.draft_token_ids
            assert not scheduled.needs_logits or scheduled.first_logits_row == len(logits_indices)
            for sequence, num_tokens in scheduled.chunks:
                token_ids = self.expected[request][request.sequences.index(sequence)] + draft
                hashes = [hash(request.cache_salt)]
                for token_id in token_ids:
                    hashes.append(hash((hashes[-1], token_id)))
                for position in range(sequence.num_computed, sequence.num_computed + num_tokens):
                    assert batch.input_ids[len(tokens)] == token_ids[position]
                    assert batch.positions[len(tokens)] == position
                    if scheduled.needs_logits and position >= len(token_ids) - len(draft) - 1:
                        logits_indices.append(len(tokens))
                    tokens.append((request, hashes[1 : position + 2]))
        assert logits_indices == batch.logits_indices and len(tokens) == len(batch.input_ids)
        return tokens

    def _check_self_attention(self, batch, hashes_by_token):
        for spec, metadata in batch.kv_metadata.items():
            memory, copies = self.memory[spec], metadata.blocks_to_copy
            for source, target in zip(copies[::2], copies[1::2], strict=True):
                memory[target] = memory[source].copy()
                self.events["copied"] += 1
            assert len(set(metadata.slot_mapping)) == len(hashes_by_token)
            for slot, hashes in zip(metadata.slot_mapping, hashes_by_token, strict=True):
                memory[slot // BLOCK_SIZE][slot % BLOCK_SIZE] = hashes[-1]
            for start, hashes in zip(metadata.table_starts, hashes_by_token, strict=True):
                for position in range(len(hashes))[-(spec.sliding_window or 0) :]:
                    block = metadata.block_tables[start + position // BLOCK_SIZE]
                    assert memory[block][position % BLOCK_SIZE] == hashes[position]

    def _check_cross_attention(self, batch, request_by_token):
        metadata = batch.cross_kv_metadata
        for start, request in zip(metadata.table_starts, request_by_token, strict=True):
            for offset in range(request.num_cross_attn_blocks):
                block = metadata.block_tables[start + offset]
                assert self.cross_memory[block] == (request.id, request.num_encoder_stages)
        if batch.encoder_stage:
            request_id, stage_index, block_ids, _ = batch.encoder_stage
            for block in block_ids:
                assert not stage_index or self.cross_memory[block] == (request_id, stage_index)
                self.cross_memory[block] = (request_id, stage_index + 1)

    def _branch(self, request):
        rng, parents, draft = self.rng, self.expected[request], request.draft_token_ids
        accepted = draft[: rng.randint(0, len(draft))]
        self.events["speculated"] += len(accepted)
        num_generated = len(parents[0]) + len(accepted) + 1 - len(request.prompt_token_ids)
        assert num_generated <= request.max_tokens
        if num_generated == request.max_tokens or rng.random() < 0.01:
            del self.expected[request]
            return []
        # Requests with odd ids never merge their sequences, which takes the most blocks.
        parent_indices = [
            i % len(parents) if request.id % 2 else rng.randrange(len(parents))
            for i in range(request.num_seqs - (request.num_seqs > 1 and rng.random() < 0.1))
        ]
        branches = [Branch(parent, [*accepted, rng.randrange(3)]) for parent in parent_indices]
        self.expected[request] = [[*parents[b.parent], *b.token_ids] for b in branches]
        return branches

    def _check_ref_counts(self):
        sequences = [sequence for request in self.expected for sequence in request.sequences]
        cross_attn_blocks = [
            block for request in self.expected for block in request.cross_attn_blocks
        ]
        references = {self.scheduler.cross_attention_pool: Counter(cross_attn_blocks)}
        for spec, pool in self.cache.pools.items():
            blocks = (block for sequence in sequences for block in sequence.block_tables[spec])
            references[pool] = Counter(block for block in blocks if block != NO_BLOCK)
        for pool, counts in references.items():
            assert pool.ref_counts == [counts.get(block, 0) for block in range(pool.num_blocks)]
            assert pool.num_free_blocks == pool.num_blocks - len(counts)


SIMULATIONS = st.builds(
    Simulation,
    seed=st.integers(),
    windows=st.sets(st.sampled_from([None, None, 1, 17, 40]), min_size=1, max_size=2),
    num_blocks=st.integers(1, 60),
    token_budget=st.sampled_from([2, 9, 33, 256]),
)
