"""The in-process transport. Sampling and the KV cache need none: their workers are called directly."""

import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from expertmesh.core.errors import WorkerError
from expertmesh.core.messages import Output, Request
from expertmesh.core.ops import Buffer, Ops
from expertmesh.core.protocols import Engine, ExpertCompute, PendingPartials


class LocalExperts:
    """`Experts` over one worker that holds them all, and computes when it is waited for."""

    def __init__(self, worker: ExpertCompute, ops: Ops, tokens: int, width: int) -> None:
        self._worker = worker
        self._partial = ops.empty((tokens, width), np.float64)

    def submit(self, layer: int, hidden: Buffer, experts: Buffer, weights: Buffer) -> PendingPartials:
        def wait() -> list[Buffer]:
            partial = self._partial[: len(hidden)]
            self._worker.compute(layer, hidden, experts, weights, partial)
            return [partial]

        return wait


class SharedEngine:
    """An engine that the threads of one process share. Whichever of them needs an output runs a step."""

    def __init__(self, engine: Engine, around_step: Callable[[], AbstractContextManager[None]]) -> None:
        self._engine = engine
        self._around_step = around_step
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._entered = False
        self._inboxes: dict[int, list[Output]] = {}  # by unfinished request; a call's requests share one
        self._cancelled: list[int] = []
        # A daemon thread that returns from native code while Python exits would abort the process.
        weakref.finalize(self, self._lock.acquire, timeout=30)

    def outputs(self, requests: list[Request]) -> Generator[Output, None, None]:
        """Runs the requests. Closing the generator cancels them."""
        if os.getpid() != self._pid:
            raise WorkerError(
                "a forked process would share its parent's KV cache; create the LLM after the fork"
            )
        inbox: list[Output] = []
        unfinished = [request.id for request in requests]
        try:
            with self._exclusive():
                for request in requests:
                    self._inboxes[request.id] = inbox
                    self._engine.add(request)
            while unfinished:
                with self._exclusive():
                    while unfinished and unfinished[-1] not in self._inboxes:
                        unfinished.pop()
                    if unfinished and not inbox:
                        self._step()
                    arrived, inbox[:] = inbox[:], []
                yield from arrived
        finally:
            for id in unfinished:
                self.cancel(id)

    def cancel(self, request: int) -> None:
        with self._lock:
            self._cancelled.append(request)
            # The garbage collector can close a generator, and so call this, in the middle of a step.
            if not self._entered:
                with self._exclusive():
                    pass

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            self._entered = True
            try:
                yield
            finally:
                while self._cancelled:
                    if self._inboxes.pop(request := self._cancelled.pop(), None) is not None:
                        self._engine.cancel(request)
                self._entered = False

    def _step(self) -> None:
        with self._around_step():
            outputs = self._engine.step()
        for output in outputs:
            self._inboxes[output.request].append(output)
            if output.is_last:
                del self._inboxes[output.request]
