"""The KV cache over a socket. A client maps the pool once, and from then on asks only for blocks."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import msgspec

from expertmesh.core.protocols import BlockStore
from expertmesh.core.segment import Segment
from expertmesh.transport.wire import Wire, listen


class Match(msgspec.Struct, tag=True, array_like=True):
    hashes: list[bytes]


class Allocate(msgspec.Struct, tag=True, array_like=True):
    count: int


class Publish(msgspec.Struct, tag=True, array_like=True):
    blocks: list[int]
    hashes: list[bytes]


class Release(msgspec.Struct, tag=True, array_like=True):
    blocks: list[int]


_calls = msgspec.msgpack.Decoder(Match | Allocate | Publish | Release)
_blocks = msgspec.msgpack.Decoder(list[int])


class RemoteBlockStore:
    """Calls are served in order, so those without a result are not waited for."""

    def __init__(self, address: Path, timeout: float) -> None:
        self._wire = Wire.to(address)
        self.pool = self._wire.receive_segment()
        self._wire.connection.settimeout(timeout)

    def match(self, hashes: list[bytes]) -> list[int]:
        return self._ask(Match(hashes))

    def allocate(self, count: int) -> list[int]:
        return self._ask(Allocate(count))

    def publish(self, blocks: list[int], hashes: list[bytes]) -> None:
        self._wire.send(Publish(blocks, hashes))

    def release(self, blocks: list[int]) -> None:
        self._wire.send(Release(blocks))

    def _ask(self, call: Match | Allocate) -> list[int]:
        self._wire.send(call)
        blocks: list[int] = self._wire.receive(_blocks)
        return blocks


class BlockStoreServer:
    """Serves the one attention worker that the cache belongs to."""

    def __init__(
        self, store: BlockStore, pool: Segment, address: Path, when_idle: Callable[[], bool]
    ) -> None:
        """`when_idle` does a little spare work, and returns whether there may be more."""
        self._store = store
        self._when_idle = when_idle
        self._pool = pool
        self._socket = listen(address)

    def run(self) -> NoReturn:
        wire = Wire(self._socket.accept()[0], "attention")
        wire.send_segment(self._pool)
        while True:
            while not wire.has_message() and self._when_idle():
                pass
            match wire.receive(_calls):
                case Match(hashes):
                    wire.send(self._store.match(hashes))
                case Allocate(count):
                    wire.send(self._store.allocate(count))
                case Publish(blocks, hashes):
                    self._store.publish(blocks, hashes)
                case Release(blocks):
                    self._store.release(blocks)
