"""`Ops` on the CPU. Buffers are NumPy arrays, and the operations are those of the native device."""

import hashlib
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from expertmesh import _native
from expertmesh.core.errors import ConfigError
from expertmesh.core.messages import Draw, Sample
from expertmesh.core.ops import PackedMatrix
from expertmesh.core.segment import Segment

SPIN_SECONDS = 200e-6
ALIGNMENT = 64


def runnable_tiers() -> list[str]:
    """The default first."""
    return _native.tiers() + _native.inexact_tiers()


def kernel_tier() -> str:
    """The best tier that this CPU runs, unless EXPERTMESH_KERNELS names another."""
    tiers = runnable_tiers()
    tier = os.environ.get("EXPERTMESH_KERNELS") or tiers[0]
    if tier not in tiers:
        raise ConfigError(f"EXPERTMESH_KERNELS is {tier!r}, but this CPU runs only {' and '.join(tiers)}")
    return tier


class CpuOps(_native.Device):
    """One thread at a time may use it, and that thread computes too: see `pinned`."""

    def __init__(self, cpus: Sequence[int], spins: bool = True, tier: str | None = None) -> None:
        self.cpus = cpus
        self.tier = tier or kernel_tier()
        self.doors = Segment.create("doors", _native.DOORS_BYTES)
        doors = self.doors.array(np.uint8, (_native.DOORS_BYTES,))
        super().__init__(cpus, self.tier, doors, SPIN_SECONDS if spins else 0.0)

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keeps the calling thread on the one core that has no helper."""
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self.cpus[:1])
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory = np.empty(size + ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % ALIGNMENT
        return memory[start : start + size].view(dtype).reshape(shape)

    def constant(self, values: NDArray[Any]) -> NDArray[Any]:
        return values

    def upload(self, values: Sequence[int], out: NDArray[Any]) -> None:
        out[: len(values)] = values

    def matrix(self, packed: PackedMatrix) -> _native.Matrix:
        return _native.Matrix(packed.data, _native.Format[packed.format], packed.rows, packed.columns)

    def expert_bank(self, experts: Sequence[tuple[PackedMatrix, PackedMatrix] | None]) -> _native.ExpertBank:
        return _native.ExpertBank([pair and (self.matrix(pair[0]), self.matrix(pair[1])) for pair in experts])

    def draw(self, logits: NDArray[np.float32], draws: Sequence[Draw]) -> list[Sample]:
        samples = self.sample(logits, [_native_draw(draw) for draw in draws])
        return [
            Sample(
                sample.token,
                sample.logprob,
                sample.alternatives,
                logits[row].tobytes() if draw.rule.keep_logits else b"",
            )
            for row, (draw, sample) in enumerate(zip(draws, samples, strict=True))
        ]


def _native_draw(draw: Draw) -> _native.Draw:
    rule = draw.rule
    return _native.Draw(
        rule.temperature,
        rule.top_k,
        rule.top_p,
        _uniform(rule.seed, rule.choice, draw.position) if rule.temperature else 0.0,
        -1 if draw.known is None else draw.known,
        -1 if rule.logprobs is None else rule.logprobs,
    )


def _uniform(seed: int, choice: int, position: int) -> float:
    """A number strictly between 0 and 1 that depends on the arguments alone."""
    digest = hashlib.blake2b(struct.pack("<QII", seed, choice, position), digest_size=6).digest()
    return (int.from_bytes(digest, "little") + 0.5) / 2**48
