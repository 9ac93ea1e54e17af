"""Anonymous shared memory. It has no name to leak, and goes when the last process that maps it does."""

import math
import mmap
import os
import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray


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

    def touch(self, offset: int, size: int) -> None:
        """Has the kernel zero and map a committed part now, and not page by page as it is first used."""
        self.array(np.uint8, (size,), offset)[:: mmap.PAGESIZE].max()

    def array(self, dtype: DTypeLike, shape: tuple[int, ...], offset: int = 0) -> NDArray[Any]:
        return np.frombuffer(self._memory, dtype, math.prod(shape), offset).reshape(shape)
