"""The KV pool: address space for all of it at once, and memory a slab at a time."""

import numpy as np

from expertmesh.core.host import available_memory
from expertmesh.core.kv_layout import KvLayout
from expertmesh.core.segment import Segment, touch_pages
from expertmesh.kv_cache.allocator import BlockAllocator

SLAB_BYTES = 8 * 2**20
RESERVE_BYTES = 64 * 2**20
HEADROOM_BYTES = 64 * 2**20


class KvCacheWorker(BlockAllocator):
    def __init__(self, layout: KvLayout, capacity: int) -> None:
        super().__init__(self._commit_slab)
        self.pool = Segment.reserve("kv", capacity * layout.block_bytes)
        self._block_bytes = layout.block_bytes
        self._capacity = capacity
        self._committed = 0

    def prepare(self) -> bool:
        """While no request runs, readies a slab that the next would wait for. Returns whether it did."""
        start = self._committed * self._block_bytes
        if self.in_use or not self.grow_towards(RESERVE_BYTES // self._block_bytes):
            return False
        touch_pages(self.pool.array(np.uint8, (self._committed * self._block_bytes,))[start:])
        return True

    def _commit_slab(self) -> range:
        blocks = min(max(1, SLAB_BYTES // self._block_bytes), self._capacity - self._committed)
        size = blocks * self._block_bytes
        # Past a cgroup's limit the kernel kills rather than refuses, so look before committing.
        if not blocks or available_memory() < size + HEADROOM_BYTES:
            return range(0)
        try:
            self.pool.commit(self._committed * self._block_bytes, size)
        except OSError:
            return range(0)
        self._committed += blocks
        return range(self._committed - blocks, self._committed)
