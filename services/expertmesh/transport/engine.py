"""Requests from the gateway to attention, and each step's outputs back, over a socket."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NoReturn, Self

import msgspec

from expertmesh.core.errors import WorkerError
from expertmesh.core.messages import Output, Request
from expertmesh.core.protocols import Engine
from expertmesh.transport.wire import LENGTH, Wire, dial, frame, listen

_commands = msgspec.msgpack.Decoder(list[Request] | int)  # requests to add, or the id of one to cancel
_outputs = msgspec.msgpack.Decoder(list[Output])


class EngineClient:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def connect(cls, address: Path) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=await asyncio.to_thread(dial, address)))

    def add(self, requests: list[Request]) -> None:
        self._send(requests)

    def cancel(self, request: int) -> None:
        self._send(request)

    async def steps(self) -> AsyncIterator[list[Output]]:
        """Raises WorkerError when the engine has gone."""
        try:
            while True:
                (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
                yield _outputs.decode(await self._reader.readexactly(length))
        except (EOFError, OSError):
            raise WorkerError("the attention service has gone") from None

    def _send(self, command: list[Request] | int) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(command))


class EngineServer:
    """Steps the engine while it has work, takes commands between steps, and sleeps otherwise."""

    def __init__(self, engine: Engine, address: Path) -> None:
        self._engine = engine
        self._socket = listen(address)

    def run(self) -> NoReturn:
        engine, wire = self._engine, Wire(self._socket.accept()[0], "the gateway")
        with wire.connection:
            while True:
                while not engine.busy or wire.has_message():
                    match wire.receive(_commands):
                        case int(request):
                            engine.cancel(request)
                        case requests:
                            for request in requests:
                                engine.add(request)
                if outputs := engine.step():
                    wire.send(outputs)
