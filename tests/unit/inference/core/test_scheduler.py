"""Random lives of the scheduler and cache, against a model of the memory they manage."""

import random
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.inference.core.kv_cache_manager import KVCacheManager
from berth.inference.core.scheduler import Request, Scheduler, max_new_tokens_in_cache
from berth.inference.executor_interface import BLOCK_SIZE, NO_BLOCK, Branch, KVCacheSpec

FULL = KVCacheSpec()


class World:
    """Plays both executor and decoder. A slot holds a hash of everything its token depends on."""

    def __init__(self, rng, kinds, blocks, step_rows):
        self.rng, self.step_rows = rng, step_rows
        self.cache = KVCacheManager(dict.fromkeys(kinds, blocks))
        self.scheduler = Scheduler(self.cache, step_rows, step_rows - 1, cross_blocks=6)
        self.memory = {kind: defaultdict(dict) for kind in kinds}
        self.encoded = {}  # cross block -> (request id, stages done)
        self.expected = {}  # request -> each sequence's tokens
        self.stems = [[rng.randrange(3) for _ in range(100)] for _ in range(2)]
        self.count = Counter()

    def add(self):
        rng = self.rng
        prompt = rng.choice(self.stems)[: rng.randint(1, 100)] + [7] * rng.choice([0, 0, 1, 20])
        width = min(rng.choice([1, 1, 2, 3, 8]), self.step_rows - 1)
        if room := max_new_tokens_in_cache(self.cache.size, len(prompt), width):
            self.count["added"] += 1
            max_tokens = min(room, rng.choice([1, 5, 40, 90]))
            request = Request(
                self.count["added"], prompt, max_tokens, width, rng.choice([b"", b"x"])
            )
            if rng.random() < 0.2:
                request.stages, request.cross_tokens = rng.randint(1, 3), rng.randint(1, 90)
            self.scheduler.add(request)
            self.expected[request] = [prompt]

    def cancel(self):
        if self.expected:
            request = self.rng.choice(list(self.expected))
            self.scheduler.remove(request)
            del self.expected[request]

    def step(self):
        oldest = next(iter(self.expected), None)
        for request, sequences in self.expected.items():
            if request.width == 1 and len(sequences) == 1 and self.rng.random() < 0.2:
                request.draft = [self.rng.randrange(3) for _ in range(self.rng.randint(1, 20))]
        step, scheduled = self.scheduler.schedule()
        assert len(step.input_ids) <= self.step_rows
        if oldest:
            staged = step.encoder_stage and step.encoder_stage.request_id == oldest.id
            assert staged or scheduled[0].request is oldest, "the oldest request stood still"
        self._execute(step, scheduled)
        for work in scheduled:
            self.count["preempted"] += work.request.num_preemptions > 0
            self.count["cached"] += work.request.cached_tokens > 0
            self.scheduler.complete(work, self._decode(work.request) if work.decodes else [])

    def _execute(self, step, scheduled):
        rows, outputs = [], []  # for each row: its request, and what each position should hold
        for work in scheduled:
            request = work.request
            assert not work.decodes or work.first_output == len(outputs)
            for sequence, count in work.growth:
                tokens = self.expected[request][request.sequences.index(sequence)] + request.draft
                marks = [hash(request.salt)]
                for token in tokens:
                    marks.append(hash((marks[-1], token)))
                for position in range(sequence.computed, sequence.computed + count):
                    assert step.input_ids[len(rows)] == tokens[position]
                    assert step.positions[len(rows)] == position
                    if work.decodes and position >= len(tokens) - len(request.draft) - 1:
                        outputs.append(len(rows))
                    rows.append((request, marks[1 : position + 2]))
        assert outputs == step.logits_indices and len(rows) == len(step.input_ids)

        for kind, tables in step.kv_metadata.items():
            memory = self.memory[kind]
            for source, target in zip(
                tables.blocks_to_copy[::2], tables.blocks_to_copy[1::2], strict=True
            ):
                memory[target] = memory[source].copy()
                self.count["copied"] += 1
            assert len(set(tables.slot_mapping)) == len(rows)
            for slot, (_, marks) in zip(tables.slot_mapping, rows, strict=True):
                memory[slot // BLOCK_SIZE][slot % BLOCK_SIZE] = marks[-1]
            for start, (_, marks) in zip(tables.table_starts, rows, strict=True):
                for position in range(len(marks))[-(kind.sliding_window or 0) :]:
                    block = tables.block_tables[start + position // BLOCK_SIZE]
                    assert memory[block][position % BLOCK_SIZE] == marks[position]

        for start, (request, _) in zip(step.cross_kv_metadata.table_starts, rows, strict=True):
            for offset in range(-(-request.cross_tokens // BLOCK_SIZE)):
                block = step.cross_kv_metadata.block_tables[start + offset]
                assert self.encoded[block] == (request.id, request.stages)
        if stage := step.encoder_stage:
            for block in stage.block_ids:
                assert not stage.stage_index or self.encoded[block] == (
                    stage.request_id,
                    stage.stage_index,
                )
                self.encoded[block] = (stage.request_id, stage.stage_index + 1)

    def _decode(self, request):
        rng, parents = self.rng, self.expected[request]
        accepted = request.draft[: rng.randint(0, len(request.draft))]
        self.count["speculated"] += len(accepted)
        produced = len(parents[0]) + len(accepted) + 1 - len(request.prompt)
        assert produced <= request.max_tokens
        if produced == request.max_tokens or rng.random() < 0.01:
            del self.expected[request]
            return []
        # Odd requests keep their sequences apart, which is the most that a width can cost.
        picks = [
            i % len(parents) if request.id % 2 else rng.randrange(len(parents))
            for i in range(request.width - (request.width > 1 and rng.random() < 0.1))
        ]
        branches = [Branch(parent, [*accepted, rng.randrange(3)]) for parent in picks]
        self.expected[request] = [[*parents[b.parent], *b.tokens] for b in branches]
        return branches

    def check_accounts(self):
        sequences = [sequence for request in self.expected for sequence in request.sequences]
        cross = [block for request in self.expected for block in request.cross_blocks]
        holdings = [(self.scheduler.cross_pool, Counter(cross))]
        for kind, pool in self.cache.pools.items():
            held = Counter(b for s in sequences for b in s.tables[kind] if b != NO_BLOCK)
            holdings.append((pool, held))
        for pool, held in holdings:
            assert all(pool.references(block) == held[block] for block in range(pool.size))
            assert pool.available == pool.size - len(held)

    def live(self, turns):
        for _ in range(turns):
            self.rng.choices([self.add, self.cancel, self.step], [12, 1, 50])[0]()
            self.check_accounts()
        while self.expected:
            self.step()
            self.check_accounts()
        assert not self.scheduler.running and not self.scheduler.waiting


@settings(max_examples=150)
@given(
    seed=st.integers(),
    windows=st.sets(st.sampled_from([None, None, 1, 17, 40]), min_size=1, max_size=2),
    blocks=st.integers(1, 60),
    step_rows=st.sampled_from([2, 9, 33, 256]),
)
def test_no_block_is_lost_or_misread_and_no_request_starves(seed, windows, blocks, step_rows):
    World(random.Random(seed), [KVCacheSpec(w) for w in windows], blocks, step_rows).live(120)


def test_those_lives_reach_every_mechanism():
    world = World(random.Random(0), [FULL, KVCacheSpec(17)], 30, 33)
    world.live(300)
    assert all(world.count[event] for event in ("preempted", "cached", "copied", "speculated"))


def scheduler_with(*requests, kind=FULL, blocks=100):
    scheduler = Scheduler(KVCacheManager({kind: blocks}), 64, 32)
    for request in requests:
        scheduler.add(request)
    return scheduler


def run_step(scheduler):
    step, scheduled = scheduler.schedule()
    for work in scheduled:
        scheduler.complete(work, [Branch(0, [1])] * work.request.width if work.decodes else [])
    return step, {work.request.id: work.num_tokens for work in scheduled}


def test_a_long_prompt_shares_steps_with_short_ones_and_with_decoding():
    scheduler = scheduler_with(Request(0, [2] * 250, 9), Request(1, [3] * 20, 9, num_seqs=4))
    assert run_step(scheduler)[1] == {0: 44, 1: 20}
    assert run_step(scheduler)[1] == {0: 60, 1: 4}


def test_a_huge_prompt_keeps_steps_short_only_while_others_run():
    huge, small = Request(0, [2] * 1000, 9), Request(1, [3] * 6, 9, num_seqs=2)
    scheduler = scheduler_with(huge)
    assert run_step(scheduler)[1] == {0: 64}
    scheduler.add(small)
    assert run_step(scheduler)[1] == {0: 8, 1: 6}
    assert run_step(scheduler)[1] == {0: 8, 1: 2}
    scheduler.add(wide := Request(2, [4], 9, num_seqs=20))
    run_step(scheduler)
    assert run_step(scheduler)[1] == {0: 22, 1: 2, 2: 20}
    scheduler.remove(small)
    scheduler.remove(wide)
    assert run_step(scheduler)[1] == {0: 64}


def test_beams_share_their_prompt_and_a_fork_copies_one_block():
    scheduler = scheduler_with(Request(0, [2] * 40, 9, num_seqs=5))
    run_step(scheduler)
    step, _ = scheduler.schedule()
    assert len(step.kv_metadata[FULL].copies) == 2 * 4
    assert scheduler.kv_cache.num_free_blocks == 100 - 2 - 5


def test_requests_that_arrive_together_share_a_prefix_unless_salted_apart():
    requests = [Request(i, [2] * 300, 99, salt=salt) for i, salt in enumerate([b"", b"", b"other"])]
    scheduler = scheduler_with(*requests)
    for _ in range(20):
        run_step(scheduler)
    # The second takes 18 full blocks, less the 20 rows that were spare as the first ended.
    assert [request.cached_tokens for request in requests] == [0, 288 - 20, 0]


def test_a_sliding_window_gives_back_what_it_has_passed():
    scheduler = scheduler_with(Request(0, list(range(640)), 9), kind=KVCacheSpec(32))
    for _ in range(10):
        run_step(scheduler)
    assert scheduler.kv_cache.num_free_blocks == 100 - 2


def test_a_request_that_could_never_fit_is_refused():
    assert max_new_tokens_in_cache(10, 40, 4) == 25
    scheduler_with(Request(0, [2] * 40, 25, num_seqs=4), blocks=10)
    with pytest.raises(ValueError, match="never"):
        scheduler_with(Request(0, [2] * 40, 26, num_seqs=4), blocks=10)
