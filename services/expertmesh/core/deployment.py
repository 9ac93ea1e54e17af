"""What a worker is told about the deployment that it joins, and what is reported back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from msgspec import Struct

from expertmesh.core.config import ServeConfig
from expertmesh.core.placement import Placement

ServiceName: TypeAlias = Literal["gateway", "attention", "experts", "kv_cache", "sampling"]


class WorkerPlan(Struct, frozen=True):
    service: ServiceName
    index: int
    cpus: list[int]
    spins: bool = True  # false where a worker that runs at the same time needs the same cores

    @property
    def id(self) -> str:
        return f"{self.service}-{self.index}"


class Deployment(Struct, frozen=True):
    config: ServeConfig
    model_name: str
    precision: str
    model_folder: str  # packed
    run_folder: str  # open to its owner alone, which is what keeps strangers from the workers' sockets
    kv_blocks: int
    placement: Placement
    workers: list[WorkerPlan]

    def address(self, service: ServiceName, index: int = 0) -> Path:
        return Path(self.run_folder) / f"{service}-{index}"


class WorkerStatus(Struct, frozen=True):
    service: str
    id: str
    pid: int
    node: str
    cpus: list[int]
    version: str
    details: dict[str, str] = {}


class Status(Struct, frozen=True):
    model: str
    precision: str
    placement_epoch: int
    workers: list[WorkerStatus]


@dataclass(frozen=True)
class Service:
    """What `expertmesh.<service>.service.start(deployment, plan)` returns, once it is ready for work."""

    run: Callable[[], None]
    """Serves, on the thread that started it. If it returns or raises, the deployment ends."""
    details: dict[str, str] = field(default_factory=dict)
    publish: Callable[[Status], None] = lambda _: None
    """Tells it the state of the whole deployment, from any thread."""
    drain: Callable[[str | None], None] = lambda _: None
    """From any thread: refuses new requests, and makes `run` return once the running ones are done.
    Given a failure, it ends those with that error."""
