"""Scheduling and block allocation, with a model whose "KV cache" is the tokens themselves."""

import random
import zlib

import pytest

from expertmesh.attention.worker import AttentionWorker
from expertmesh.core.config import EngineConfig
from expertmesh.core.kv_layout import BLOCK_POSITIONS
from expertmesh.core.messages import Request, Sample
from expertmesh.kv_cache.allocator import BlockAllocator


def following(tokens):
    return zlib.crc32(bytes(tokens)) % 3


def continuation(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(following(tokens))
    return tokens[len(request.prompt) :]


class Toy:
    """Its next token is a checksum of what it reads through the block table, so a wrong block shows."""

    def __init__(self, blocks, **options):
        slabs = iter([range(blocks)])
        self.store = BlockAllocator(lambda: next(slabs, range(0)))
        self.engine = AttentionWorker(EngineConfig(**options), self.forward, self.store, self)
        self.cache, self.batches, self.replies, self.last = {}, [], {}, {}

    def forward(self, batch):
        def slot(row, position):
            return batch.tables[
                batch.table_starts[row] + position // BLOCK_POSITIONS
            ], position % BLOCK_POSITIONS

        self.batches.append(batch)
        for row, position in enumerate(batch.positions):
            self.cache[slot(row, position)] = batch.tokens[row]
        return [[self.cache[slot(row, at)] for at in range(batch.positions[row] + 1)] for row in batch.wanted]

    def sample(self, hidden, draws):
        return [Sample(following(tokens)) for tokens in hidden]

    def step(self):
        for output in self.engine.step():
            self.replies.setdefault(output.request, []).extend(sample.token for sample in output.samples)
            self.last[output.request] = output

    def run(self, *requests):
        for request in requests:
            self.engine.add(request)
        while self.engine.busy:
            self.step()


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_gets_the_right_tokens_and_returns_every_block(seed):
    rng = random.Random(seed)
    options = {"max_sequences": rng.randint(1, 8), "prefill_chunk": rng.choice([1, 17, 64, 512])}
    toy = Toy(rng.randint(6, 14), prefix_cache=seed % 4 > 0, shared_prefill_chunk=40, **options)
    stems = [rng.choices(range(3), k=130) for _ in range(2)]
    requests, cancelled = [], set()
    for id in range(20):
        prompt = rng.choice(stems)[: rng.randint(1, 130)] + rng.choices(range(3), k=rng.randint(0, 2))
        requests.append(Request(id, prompt, rng.randint(0, 60), score_prompt=rng.random() < 0.2))
        toy.engine.add(requests[-1])
        for _ in range(rng.randint(0, 12)):
            toy.step()
        if rng.random() < 0.2:
            cancelled.add(victim := rng.randint(0, id))
            toy.engine.cancel(victim)
    toy.run()
    for request in requests:
        reply, expected = toy.replies.get(request.id, []), continuation(request)
        assert reply == (expected[: len(reply)] if request.id in cancelled else expected)
    assert toy.store.in_use == 0
    assert max(len(batch.tokens) for batch in toy.batches) <= EngineConfig(**options).step_tokens


def test_preemption_takes_only_the_tail_that_it_needs_from_the_youngest():
    toy = Toy(blocks=7, prefix_cache=False)
    for id, length in enumerate([32, 40, 100]):
        toy.engine.add(Request(id, [1] * length, max_tokens=5))
    toy.step()
    toy.step()
    assert [len(one.blocks) for one in toy.engine.scheduler.running.values()] == [2, 2, 3]
    toy.run()
    recomputed = next(batch for batch in toy.batches[1:] if batch.positions[-1] > 90)
    assert recomputed.positions == list(range(96, 101))


def test_a_long_prompt_comes_in_small_chunks_while_others_decode():
    toy = Toy(blocks=100, prefill_chunk=300, shared_prefill_chunk=50)
    toy.engine.add(Request(0, [1], max_tokens=4))
    toy.step()
    toy.run(Request(1, [2] * 700, max_tokens=1))
    assert [len(batch.tokens) for batch in toy.batches] == [1, 51, 51, 51, 300, 250]


def test_shared_chunks_shrink_as_the_prompt_gets_long():
    toy = Toy(blocks=200, shared_prefill_chunk=512)
    toy.engine.add(Request(0, [1], max_tokens=50))
    toy.step()
    toy.run(Request(1, [2] * 4300, max_tokens=1))
    assert [len(batch.tokens) - 1 for batch in toy.batches[1:15]] == [512] * 4 + [256] * 8 + [171, 33]


def test_a_prefix_is_shared_only_under_the_same_salt():
    toy = Toy(blocks=20)
    for id, salt in enumerate([b"a", b"b", b"a"]):
        toy.run(Request(id, [1] * 100, max_tokens=1, salt=salt))
    assert [toy.last[id].cached_tokens for id in range(3)] == [0, 0, 96]


def test_eviction_takes_the_oldest_prefix_from_its_tail():
    toy = Toy(blocks=7)
    for id, (token, length) in enumerate([(0, 97), (1, 97), (2, 33), (0, 97)]):
        toy.run(Request(id, [token] * length, max_tokens=1))
    assert toy.last[3].cached_tokens == 64


def test_a_pool_that_cannot_grow_fails_that_request_only():
    toy = Toy(blocks=2)
    small = Request(1, [2] * 10, max_tokens=3)
    toy.run(Request(0, [1] * 60, max_tokens=20), small)
    assert "no memory left to grow the KV cache past 64 tokens" in toy.last[0].error
    assert toy.replies[1] == continuation(small)
