"""Block allocation and the prefix index. It holds no tensors."""

from collections import OrderedDict
from collections.abc import Callable


class BlockAllocator:
    """A `BlockStore`. It takes free blocks first, then new memory, and only then evicts cached ones."""

    def __init__(self, grow: Callable[[], range]) -> None:
        """`grow` returns blocks that have just been given memory: none if there is no more."""
        self._grow = grow
        self._free: list[int] = []
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached but unreferenced, oldest first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._references)

    def match(self, hashes: list[bytes]) -> list[int]:
        blocks = []
        for digest in hashes:
            if (block := self._by_hash.get(digest)) is None:
                break
            self._idle.pop(block, None)
            self._references[block] = self._references.get(block, 0) + 1
            blocks.append(block)
        return blocks

    def grow_towards(self, free: int) -> bool:
        """Adds one slab if fewer blocks than that are free. Returns whether it did."""
        slab = self._grow() if len(self._free) < free else range(0)
        self._free.extend(reversed(slab))
        return bool(slab)

    def allocate(self, count: int) -> list[int]:
        while self.grow_towards(count):
            pass
        while len(self._free) < count and self._idle:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
            self._free.append(block)
        blocks = [self._free.pop() for _ in range(min(count, len(self._free)))]
        self._references.update(dict.fromkeys(blocks, 1))
        return blocks

    def publish(self, blocks: list[int], hashes: list[bytes]) -> None:
        for block, digest in zip(blocks, hashes, strict=True):
            if digest not in self._by_hash:
                self._by_hash[digest], self._hashes[block] = block, digest

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            del self._references[block]
            if block in self._hashes:
                self._idle[block] = None
            else:
                self._free.append(block)
