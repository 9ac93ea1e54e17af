"""Sampling calls through shared memory: hidden rows and draws one way, samples the other."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from expertmesh.backends.cpu.ops import CpuOps
from expertmesh.core.messages import Draw, Sample
from expertmesh.core.ops import Buffer
from expertmesh.core.params import MOST_LOGPROBS
from expertmesh.core.protocols import Sampler
from expertmesh.transport.mailbox import Layout, MailboxServer, Tensors, open_mailbox
from expertmesh.transport.wire import LENGTH, frame

MESSAGE_BYTES_PER_ROW = 128 + 16 * MOST_LOGPROBS  # room for a draw, or for a sample without its logits

_draws = msgspec.msgpack.Decoder(list[Draw])
_samples = msgspec.msgpack.Decoder(list[Sample])


class RemoteSampler:
    def __init__(self, ops: CpuOps, width: int, rows: int, address: Path, timeout: float) -> None:
        self._ops = ops
        caller, (self._hidden, self._question, self._answer) = open_mailbox(
            ops, address, _layout(width, rows), timeout
        )
        self._callers = [caller]

    def sample(self, hidden: Buffer, draws: Sequence[Draw]) -> list[Sample]:
        self._ops.copy(hidden, self._hidden[: len(draws)])
        _write(draws, self._question)
        self._ops.submit(self._callers, subject=0, size=len(draws), epoch=0)
        self._ops.wait(self._callers)
        return _samples.decode(_body(self._answer))


def sampling_server(worker: Sampler, ops: CpuOps, width: int, rows: int, address: Path) -> MailboxServer:
    def handle(tensors: Tensors, _subject: int, size: int) -> None:
        hidden, question, answer = tensors
        _write(worker.sample(hidden[:size], _draws.decode(_body(question))), answer)

    return MailboxServer(ops, address, _layout(width, rows), handle)


def _layout(width: int, rows: int) -> Layout:
    message = (np.uint8, (rows * MESSAGE_BYTES_PER_ROW,))
    return [(np.float32, (rows, width)), message, message]


def _write(message: object, area: NDArray[np.uint8]) -> None:
    framed = frame(message)
    area.data[: len(framed)] = framed


def _body(area: NDArray[np.uint8]) -> memoryview:
    (length,) = LENGTH.unpack_from(area.data)
    return area.data[LENGTH.size : LENGTH.size + length]
