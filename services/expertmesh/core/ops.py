"""The operations that the forward pass is written over. A back end implements them for one device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from expertmesh.core.messages import Draw, Sample

# These belong to the back end. A caller may take a buffer's `len` and slice its rows, and nothing else.
Buffer: TypeAlias = Any
Matrix: TypeAlias = Any
ExpertBank: TypeAlias = Any

MOST_RECORDED_TOKENS = 64  # beyond this, issuing the operations is a negligible part of a step


@dataclass(frozen=True)
class PackedMatrix:
    """Weights as the packed store holds them; see docs/packed-format.md."""

    data: NDArray[np.uint8]
    format: str
    rows: int
    columns: int


class Ops(Protocol):
    """Each row of a result depends on the same row of the inputs alone, to the last bit."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Buffer: ...

    def constant(self, values: NDArray[Any]) -> Buffer: ...

    def upload(self, values: Sequence[int], out: Buffer) -> None:
        """Writes the start of `out`."""

    def matrix(self, packed: PackedMatrix) -> Matrix: ...

    def expert_bank(self, experts: Sequence[tuple[PackedMatrix, PackedMatrix] | None]) -> ExpertBank:
        """Takes (gate_up, down) by expert, and None for those that are placed elsewhere."""

    def record(self, body: Callable[[], object]) -> Callable[[], None]:
        """Returns a function that runs the operations below which `body` issues, on the same buffers."""

    def embed(self, table: Matrix, tokens: Buffer, scale: float, out: Buffer) -> None: ...

    def rms_norm(self, values: Buffer, weight: Buffer, epsilon: float, out: Buffer) -> None: ...

    def linear(
        self, values: Buffer, matrices: Sequence[Matrix], out: Buffer, add_scaled: float | None = None
    ) -> None:
        """Writes the products side by side or, with `add_scaled`, adds that multiple of them to `out`."""

    def take_rows(self, values: Buffer, rows: Buffer, out: Buffer) -> None: ...

    def rotary(self, positions: Buffer, frequencies: Buffer, out: Buffer) -> None:
        """Writes each position's cosines, then its sines."""

    def attend(
        self,
        qkv: Buffer,
        rotation: Buffer,
        positions: Buffer,
        table_starts: Buffer,
        tables: Buffer,
        cache: Buffer,
        cache_bits: int,
        heads: int,
        kv_heads: int,
        scale: float,
        out: Buffer | None,
    ) -> None:
        """Rotates queries and keys, caches keys and values, and, given `out`, attends causally.

        Without `out`, there need be no query heads.
        """

    def route(self, logits: Buffer, experts: Buffer, weights: Buffer) -> None:
        """Writes each token's best experts, and the softmax of their logits."""

    def mix_experts(
        self, bank: ExpertBank, values: Buffer, experts: Buffer, weights: Buffer, out: Buffer
    ) -> None:
        """Writes a partial: the weighted sum of the experts that are not negative, in float64 fixed point."""

    def add_partials(self, partials: Sequence[Buffer], scale: float, hidden: Buffer) -> None:
        """Adds partials to `hidden`. How the experts were split among them makes no difference."""

    def draw(self, logits: Buffer, draws: Sequence[Draw]) -> list[Sample]:
        """Cannot be recorded."""
