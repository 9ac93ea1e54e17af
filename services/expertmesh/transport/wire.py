"""Typed messages and shared segments over a Unix socket. A frame is a 32-bit length and then MessagePack."""

import select
import socket
import struct
import time
from pathlib import Path
from typing import Any, Self

import msgspec

from expertmesh.core.errors import WorkerError
from expertmesh.core.segment import Segment

LENGTH = struct.Struct("<I")
START_SECONDS = 600  # how long a peer may take to load its weights


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def listen(address: Path) -> socket.socket:
    return socket.create_server(str(address), family=socket.AF_UNIX)


def dial(address: Path) -> socket.socket:
    """Waits for the peer to listen: workers start in any order."""
    give_up = time.monotonic() + START_SECONDS
    connection = socket.socket(socket.AF_UNIX)
    while connection.connect_ex(str(address)):
        if time.monotonic() > give_up:
            connection.close()
            raise WorkerError(f"{address.name} did not start within {START_SECONDS} s")
        time.sleep(0.02)
    return connection


class Wire:
    def __init__(self, connection: socket.socket, peer: str) -> None:
        self.connection = connection
        self._peer = peer
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    @classmethod
    def to(cls, address: Path) -> Self:
        return cls(dial(address), address.name)

    def has_message(self) -> bool:
        return bool(self._poller.poll(0))

    def send(self, message: object) -> None:
        try:
            self.connection.sendall(frame(message))
        except OSError as error:
            raise self._lost(error) from None

    def receive(self, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
        (length,) = LENGTH.unpack(self._read(LENGTH.size))
        return decoder.decode(self._read(length))

    def send_segment(self, segment: Segment) -> None:
        socket.send_fds(self.connection, [b"\0"], [segment.descriptor])

    def receive_segment(self) -> Segment:
        _, descriptors, _, _ = socket.recv_fds(self.connection, 1, 1)
        if not descriptors:
            raise self._lost(EOFError())
        return Segment(descriptors[0])

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        try:
            while rest:
                if not (count := self.connection.recv_into(rest)):
                    raise EOFError
                rest = rest[count:]
        except (OSError, EOFError) as error:
            raise self._lost(error) from None
        return data

    def _lost(self, error: Exception) -> WorkerError:
        return WorkerError(
            f"{self._peer} {'stopped responding' if isinstance(error, TimeoutError) else 'has gone'}"
        )
