"""Decides what each step computes. It holds no tensors.

Requests are served oldest first. One that needs a block when none is left takes it from the tail of the
youngest, which keeps the rest of its cache and recomputes only what it lost.
"""

import math
from collections import OrderedDict
from typing import NamedTuple

from expertmesh.attention.sequence import Sequence
from expertmesh.core.config import EngineConfig
from expertmesh.core.kv_layout import BLOCK_POSITIONS, blocks_for
from expertmesh.core.messages import Request
from expertmesh.core.protocols import BlockStore

POSITIONS_PER_COST = 2048  # attending over this many costs about as much as the rest of a token


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


class Scheduler:
    def __init__(self, config: EngineConfig, store: BlockStore) -> None:
        self._config = config
        self._store = store
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.preemptions = 0

    def add(self, request: Request) -> None:
        self.waiting[request.id] = Sequence(request)

    def remove(self, request: int) -> None:
        self.waiting.pop(request, None)
        if sequence := self.running.pop(request, None):
            self._truncate(sequence, 0)

    def schedule(self) -> list[Chunk]:
        """Nothing is scheduled only if no request is left, or if even the oldest cannot get a block."""
        config = self._config
        while self.waiting and len(self.running) < config.max_sequences:
            request, sequence = self.waiting.popitem(last=False)
            self.running[request] = sequence
        running = list(self.running.values())
        shared = any(sequence.pending == 1 and sequence.computed for sequence in running)
        budget = min(config.prefill_chunk, config.shared_prefill_chunk) if shared else config.prefill_chunk

        chunks = []
        for rank, sequence in enumerate(running):
            if sequence.pending > 1 and budget:
                self._reuse_prefix(sequence)
            # Late in a long prompt a token takes longer, so fewer of them fit between the others' tokens.
            cost = 1 + sequence.computed // POSITIONS_PER_COST if shared else 1
            decoding = sequence.pending == 1
            end = sequence.computed + (1 if decoding else min(sequence.pending, math.ceil(budget / cost)))
            if end > len(sequence.blocks) * BLOCK_POSITIONS:
                self._extend(sequence, blocks_for(end), younger=running[rank + 1 :])
            reached = min(end, len(sequence.blocks) * BLOCK_POSITIONS)
            if reached > sequence.computed:
                chunks.append(Chunk(sequence, sequence.computed, reached))
                budget -= 0 if decoding else min(budget, cost * (reached - sequence.computed))
            if reached < end:
                break  # the younger ones have given up every block
        return chunks

    def complete(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        sequence.computed = chunk.end
        start, full = sequence.published, chunk.end // BLOCK_POSITIONS
        if self._config.prefix_cache and full > start:
            self._store.publish(sequence.blocks[start:full], sequence.hashes(start, full))
            sequence.published = full

    def _reuse_prefix(self, sequence: Sequence) -> None:
        held, usable = len(sequence.blocks), sequence.scored // BLOCK_POSITIONS
        if not self._config.prefix_cache or sequence.computed != held * BLOCK_POSITIONS or usable <= held:
            return
        found = self._store.match(sequence.hashes(held, usable))
        sequence.blocks += found
        sequence.published = len(sequence.blocks)
        sequence.computed = len(sequence.blocks) * BLOCK_POSITIONS
        if not sequence.preempted:
            sequence.cached_tokens += len(found) * BLOCK_POSITIONS

    def _extend(self, sequence: Sequence, blocks: int, younger: list[Sequence]) -> None:
        sequence.blocks += self._store.allocate(blocks - len(sequence.blocks))
        for victim in reversed(younger):
            # A shared block is not freed by one holder, so it can take more than one try.
            while victim.blocks and (missing := blocks - len(sequence.blocks)):
                self._truncate(victim, max(0, len(victim.blocks) - missing))
                victim.preempted = True
                self.preemptions += 1
                sequence.blocks += self._store.allocate(missing)

    def _truncate(self, sequence: Sequence, blocks: int) -> None:
        if tail := sequence.blocks[blocks:]:
            self._store.release(tail)
        del sequence.blocks[blocks:]
        sequence.computed = min(sequence.computed, blocks * BLOCK_POSITIONS)
        sequence.published = min(sequence.published, blocks)
