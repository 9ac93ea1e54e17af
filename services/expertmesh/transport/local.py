"""The in-process transport. The other protocols need none: their workers are called directly."""

import numpy as np

from expertmesh.core.ops import Buffer, Ops
from expertmesh.core.protocols import ExpertCompute, PendingPartials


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
