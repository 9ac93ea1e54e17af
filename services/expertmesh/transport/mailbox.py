"""Calls through shared memory. Waiting is native, and the cores pass to the callee along with the call."""

import logging
import math
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from expertmesh import _native
from expertmesh.backends.cpu.ops import ALIGNMENT, CpuOps
from expertmesh.core.errors import WorkerError
from expertmesh.core.segment import Segment, touch_pages
from expertmesh.transport.wire import Wire, listen

Layout: TypeAlias = Sequence[tuple[DTypeLike, tuple[int, ...]]]  # the tensors that a mailbox holds
Tensors: TypeAlias = list[NDArray[Any]]
# Takes a mailbox's tensors, a subject and a size. It may return a graph that answers all such calls.
Handler: TypeAlias = Callable[[Tensors, int, int], _native.Graph | None]

log = logging.getLogger(__name__)


def open_mailbox(
    ops: CpuOps, address: Path, layout: Layout, timeout: float
) -> tuple[_native.Caller, Tensors]:
    segment = Segment.create("mailbox", _offsets(layout)[-1])
    wire = Wire.to(address)
    with wire.connection:
        wire.send_segment(segment)
        wire.send_segment(ops.doors)
        doors = wire.receive_segment()
    header, tensors = _views(segment, layout)
    return _native.Caller(ops, address.name, header, _doors(doors), timeout), tensors


class MailboxServer:
    """Answers any number of mailboxes, one call at a time."""

    def __init__(self, ops: CpuOps, address: Path, layout: Layout, handler: Handler, epoch: int = 0) -> None:
        self._ops = ops
        self._layout = layout
        self._handler = handler
        self._listener = _native.Listener(ops, epoch)
        self._socket = listen(address)
        self._arrivals: queue.SimpleQueue[tuple[Segment, Segment]] = queue.SimpleQueue()
        self._mailboxes: dict[int, Tensors] = {}
        threading.Thread(target=self._accept, name="accept", daemon=True).start()

    def run(self) -> None:
        with self._ops.pinned():
            while True:
                if call := self._listener.next():
                    self._listener.answer(call, self._handle(call))
                while not self._arrivals.empty():
                    mailbox, doors = self._arrivals.get()
                    header, tensors = _views(mailbox, self._layout)
                    self._mailboxes[self._listener.attach(header, _doors(doors))] = tensors

    def _handle(self, call: _native.Call) -> bool:
        try:
            if graph := self._handler(self._mailboxes[call.mailbox], call.subject, call.size):
                self._listener.remember(call, graph)
        except Exception:
            log.exception("a call failed")
            return False
        return True

    def _accept(self) -> None:
        while True:
            wire = Wire(self._socket.accept()[0], "a client")
            with wire.connection, suppress(WorkerError, OSError):
                self._arrivals.put((wire.receive_segment(), wire.receive_segment()))
                self._listener.interrupt()
                wire.send_segment(self._ops.doors)


def _offsets(layout: Layout) -> list[int]:
    offsets = [_native.MAILBOX_BYTES]
    for dtype, shape in layout:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        offsets.append(offsets[-1] + size + -size % ALIGNMENT)
    return offsets


def _views(segment: Segment, layout: Layout) -> tuple[NDArray[np.uint8], Tensors]:
    *starts, size = _offsets(layout)
    touch_pages(segment.array(np.uint8, (size,)))
    places = zip(layout, starts, strict=True)
    tensors = [segment.array(dtype, shape, offset) for (dtype, shape), offset in places]
    return segment.array(np.uint8, (_native.MAILBOX_BYTES,)), tensors


def _doors(segment: Segment) -> NDArray[np.uint8]:
    return segment.array(np.uint8, (_native.DOORS_BYTES,))
