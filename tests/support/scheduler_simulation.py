"""A random workload for the scheduler, which checks every batch that it builds."""

import random
from collections import Counter, defaultdict

from hypothesis import strategies as st

from berth.inference.core.capacity import Capacity
from berth.inference.core.scheduler import Scheduler, SchedulerRequest
from berth.inference.executor_interface import NO_BLOCK, NO_STATE, KVCacheSpec
from berth.inference.sampling.strategy import Branch
from berth.protocol.engine_limits import BLOCK_SIZE
from tests.support.step_times import Machine


class Simulation:
    """Drives a scheduler at random, acting as both the executor and the search strategies.

    Each simulated cache slot and recurrent state holds a hash of everything that it depends on, so
    any read of a wrong or stale one is detected. `pools` maps each sliding window, or None, to the
    size of its pool. With `is_timed`, steps report times by which most prompts count as long.
    """

    def __init__(self, seed, pools, token_budget, num_state_slots=None, is_timed=False):
        self.rng = rng = random.Random(seed)
        num_blocks = {KVCacheSpec(window): size for window, size in pools.items()}
        self.capacity = Capacity(
            num_blocks, token_budget, num_state_slots=num_state_slots, num_cross_attn_blocks=6
        )
        self.scheduler = Scheduler(self.capacity, max_num_scored_tokens=8)
        self.cache = self.scheduler.kv_cache
        self.memory = {spec: defaultdict(dict) for spec in num_blocks}
        self.cross_memory = {}  # Maps a block to (request id, number of encoder stages run).
        self.states = {}  # Maps a slot to the hash of the tokens that led to its state.
        self.expected = {}  # Maps an unfinished request to the tokens of each of its sequences.
        # New prompts start with these. Finished sequences replace them, as in a conversation.
        self.prefixes = [[rng.randrange(3) for _ in range(100)] for _ in range(3)]
        self.last_finished = None
        self.events = Counter()
        self.machine = Machine(weights=1e-4, pair=1e-4) if is_timed else None
        self.num_skipped_steps = Counter()  # For each request, in a row and as the oldest one.

    def run(self, num_actions):
        actions = {self._add: 10, self._repeat: 2, self._abort: 1, self._preempt: 2, self._step: 50}
        for _ in range(num_actions):
            self.rng.choices(list(actions), actions.values())[0]()
            self._check_ref_counts()
        while self.expected:
            self._step()
            self._check_ref_counts()
        assert not self.scheduler.running and not self.scheduler.waiting
        assert self.scheduler.make_stats().num_used_blocks == 0

    def _add(self):
        rng = self.rng
        prompt = rng.choice(self.prefixes)[: rng.randint(1, 130)] + [7] * rng.choice([0, 0, 1, 20])
        num_seqs = min(rng.choice([1, 1, 1, 2, 3, 8]), self.capacity.max_running_seqs)
        if room := self.capacity.find_tightest_pool(len(prompt), num_seqs)[1]:
            self.events["added"] += 1
            max_tokens, salt = min(room, rng.choice([1, 5, 40, 90])), rng.choice([b"", b"", b"x"])
            request = SchedulerRequest(self.events["added"], prompt, max_tokens, num_seqs, salt)
            request.continues_turn = rng.random() < 0.3
            if rng.random() < 0.2:
                request.num_encoder_stages = rng.randint(1, 3)
                request.num_cross_attn_blocks = rng.randint(1, 6)
            elif rng.random() < 0.1:
                request.unscored_positions = range(rng.randrange(len(prompt)), len(prompt) - 1)
            self.scheduler.add_request(request)
            self.expected[request] = [prompt]

    def _repeat(self):
        """Send the last finished prompt twice, so that two requests start from the same state."""
        for _ in range(2 if self.last_finished else 0):
            self.events["added"] += 1
            prompt, salt = self.last_finished.prompt_token_ids, self.last_finished.cache_salt
            request = SchedulerRequest(self.events["added"], prompt, 1, cache_salt=salt)
            self.scheduler.add_request(request)
            self.expected[request] = [prompt]

    def _preempt(self):
        """Preempt at any point, and not only when a pool runs out."""
        if self.scheduler.running:
            self.scheduler.preempt_youngest()
            self.events["forced"] += 1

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
        assert len(batch.input_ids) <= self.capacity.max_num_batched_tokens
        if oldest:
            is_encoding = batch.encoder_stage and batch.encoder_stage.request_id == oldest.id
            if is_encoding or (scheduled_requests and scheduled_requests[0].request is oldest):
                self.num_skipped_steps[oldest] = 0
            else:
                self._check_skipped_step(oldest)
        if self.machine:
            spans = [span for scheduled in scheduled_requests for span in scheduled.spans]
            seconds = self.machine.time_step(spans, len(batch.logits_indices))
            self.scheduler.record_step_time(batch, scheduled_requests, seconds)
        tokens = self._check_inputs(batch, scheduled_requests)
        self._check_self_attention(batch, [hashes for _, hashes in tokens])
        self._check_cross_attention(batch, [request for request, _ in tokens])
        if self.cache.states:
            self._check_states(batch, tokens)
        if rng.random() < 0.005:
            self._run_out_of_memory(batch, scheduled_requests)
            return
        for scheduled in scheduled_requests:
            request = scheduled.request
            request.unscored_positions = request.unscored_positions[scheduled.num_scored_tokens :]
            self.events["preempted"] += request.num_preemptions > 0
            self.events["cached"] += request.num_cached_tokens > 0
            self.scheduler.update_from_output(
                scheduled, self._branch(request) if scheduled.needs_logits else []
            )

    def _check_skipped_step(self, oldest):
        """Only a long prompt may miss a step, while it earns the time for its next chunk."""
        self.events["skipped"] += 1
        self.num_skipped_steps[oldest] += 1
        is_long = self.machine and oldest.is_prefilling
        assert is_long and self.num_skipped_steps[oldest] < 200, "The oldest one starved."

    def _run_out_of_memory(self, batch, scheduled_requests):
        """Spoil all that the step wrote, and drop its requests as the engine does."""
        self.events["failed"] += 1
        for run in batch.state_runs:
            self.states[run.target_slot] = None
        for spec, metadata in batch.kv_metadata.items():
            for slot in metadata.slot_mapping:
                self.memory[spec][slot // BLOCK_SIZE][slot % BLOCK_SIZE] = None
            for target in metadata.blocks_to_copy[1::2]:
                self.memory[spec][target] = {}
        for scheduled in scheduled_requests:
            self.scheduler.remove_request(scheduled.request)
            del self.expected[scheduled.request]

    def _check_inputs(self, batch, scheduled_requests):
        """Return each token's request, and the hashes of its sequence up to that token."""
        tokens, logits_indices = [], []
        for scheduled in scheduled_requests:
            request, draft = scheduled.request, scheduled.request.draft_token_ids
            first_row = len(logits_indices) + scheduled.num_scored_tokens
            assert not scheduled.needs_logits or scheduled.first_logits_row == first_row
            for sequence, num_tokens in scheduled.chunks:
                token_ids = self.expected[request][request.sequences.index(sequence)] + draft
                unscored = request.unscored_positions
                assert not unscored or sequence.num_computed <= unscored.start
                hashes = [hash(request.cache_salt)]
                for token_id in token_ids:
                    hashes.append(hash((hashes[-1], token_id)))
                for position in range(sequence.num_computed, sequence.num_computed + num_tokens):
                    assert batch.input_ids[len(tokens)] == token_ids[position]
                    assert batch.positions[len(tokens)] == position
                    is_last = position >= len(token_ids) - len(draft) - 1
                    if position in unscored or (scheduled.needs_logits and is_last):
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

    def _check_states(self, batch, tokens):
        """Execute the runs in order. They must cover the tokens, and obey `StateRun`'s rule."""
        writers, users, next_token = {}, defaultdict(set), 0
        for first, num_tokens, source, target in batch.state_runs:
            assert first == next_token and num_tokens > 0
            assert 0 <= target < self.capacity.num_state_slots
            next_token += num_tokens
            request, hashes = tokens[next_token - 1]
            # The run stays in one sequence, and starts from the state just before its tokens.
            start = len(hashes) - num_tokens
            assert tokens[first] == (request, hashes[: start + 1])
            assert self.states[source] == hashes[start - 1] if start else source == NO_STATE
            self.events["split"] += writers.get(source) is request
            self.states[target], writers[target] = hashes[-1], request
            users[source].add(request)
            users[target].add(request)
        assert next_token == len(tokens)
        assert all(users[slot] == {request} for slot, request in writers.items())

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
            self.prefixes[rng.randrange(3)] = self.expected.pop(request)[0]
            self.last_finished = request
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
        references = {self.cache.cross_attention.pool: Counter(cross_attn_blocks)}
        for spec, cache in self.cache.paged.items():
            blocks = (block for sequence in sequences for block in sequence.block_tables[spec])
            references[cache.pool] = Counter(block for block in blocks if block != NO_BLOCK)
        if self.cache.states:
            slots = (sequence.state_slot for sequence in sequences)
            references[self.cache.states.pool] = Counter(s for s in slots if s != NO_STATE)
        points = list(self.cache.resume_points)
        for pool, counts in references.items():
            assert pool.ref_counts == [counts.get(block, 0) for block in range(pool.num_blocks)]
            assert pool.num_free_blocks == pool.num_blocks - len(counts)
            pins = Counter(block for point in points for block in point.blocks.get(pool, ()))
            assert pool.pin_counts == [pins.get(block, 0) for block in range(pool.num_blocks)]
            assert pool.num_unpinned_free_blocks == pool.num_blocks - len(counts.keys() | pins)
        for point in points:
            earlier = [p for p in points if p is not point and p.is_prefix_of(point.block_hashes)]
            earlier = [p for p in earlier if p.position < point.position]
            assert point.parent is max(earlier, key=lambda p: p.position, default=None)


SIMULATIONS = st.builds(
    Simulation,
    seed=st.integers(),
    pools=st.dictionaries(
        st.sampled_from([None, None, 1, 17, 40]), st.integers(1, 60), min_size=1, max_size=2
    ),
    token_budget=st.sampled_from([2, 9, 33, 256]),
    num_state_slots=st.sampled_from([None, None, 1, 2, 3, 5, 9, 24]),
    is_timed=st.booleans(),
)
