"""Anonymous shared memory. It has no name to leak, and goes when the last process that maps it does."""

import math
import mmap
import os
import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray


def touch_pages(data: NDArray[np.uint8]) -> None:
    """Takes the page faults of mapped bytes now, and not in the first request that needs them."""
    data[:: mmap.PAGESIZE].max()


class Segment:
    def __init__(self, descriptor: int) -> None:
        """Maps a segment, and takes over its descriptor."""
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._memory = mmap.mmap(descriptor, 0)

    @classmethod
    def reserve(cls, name: str, size: int) -> Self:
        """Address space only: `commit` each part before touching it."""
        descriptor = os.memfd_create(f"expertmesh-{name}")
        os.ftruncate(descriptor, size)
        return cls(descriptor)

    @classmethod
    def create(cls, name: str, size: int) -> Self:
        segment = cls.reserve(name, size)
        segment.commit(0, size)
        return segment

    def commit(self, offset: int, size: int) -> None:
        """Takes the memory now, where failing is an OSError and not a SIGBUS."""
        os.posix_fallocate(self.descriptor, offset, size)

    def array(self, dtype: DTypeLike, shape: tuple[int, ...], offset: int = 0) -> NDArray[Any]:
        return np.frombuffer(self._memory, dtype, math.prod(shape), offset).reshape(shape)
