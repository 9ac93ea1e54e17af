"""What each service offers the others. A worker implements its protocol, and so does its remote stand-in."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from expertmesh.core.messages import Draw, Output, Request, Sample
from expertmesh.core.ops import Buffer


class Engine(Protocol):
    @property
    def busy(self) -> bool:
        """Whether a request is unfinished."""

    def add(self, request: Request) -> None: ...

    def cancel(self, request: int) -> None:
        """Does nothing to a request that has finished."""

    def step(self) -> list[Output]: ...


class ExpertCompute(Protocol):
    def compute(self, layer: int, hidden: Buffer, experts: Buffer, weights: Buffer, out: Buffer) -> None:
        """Writes the partial of the given experts. It only issues `Ops`, so it can be recorded."""


# Waits for an expert call, whose inputs must not change until then. Its partials last until the next
# submission or wait.
PendingPartials: TypeAlias = Callable[[], Sequence[Buffer]]


class Experts(Protocol):
    def submit(self, layer: int, hidden: Buffer, experts: Buffer, weights: Buffer) -> PendingPartials:
        """Starts a layer's experts, wherever they are placed. Submitting and waiting can be recorded."""


class Sampler(Protocol):
    def sample(self, hidden: Buffer, draws: Sequence[Draw]) -> list[Sample]:
        """Takes one row of the last layer's output for each draw."""


class BlockStore(Protocol):
    """Reference-counted KV blocks. A block that was published can be matched until it is evicted."""

    def match(self, hashes: list[bytes]) -> list[int]:
        """Takes a reference to the blocks of the longest cached run of `hashes` from the first."""

    def allocate(self, count: int) -> list[int]:
        """Returns fewer than `count` if memory is short."""

    def publish(self, blocks: list[int], hashes: list[bytes]) -> None:
        """Names blocks that are full, and will not be written again."""

    def release(self, blocks: list[int]) -> None:
        """Of one call's blocks, the last is evicted first."""
