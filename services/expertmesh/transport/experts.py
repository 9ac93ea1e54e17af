"""Expert calls through shared memory: one mailbox for each worker and each call in flight."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from expertmesh import _native
from expertmesh.backends.cpu.ops import CpuOps
from expertmesh.core.errors import WorkerError
from expertmesh.core.ops import MOST_RECORDED_TOKENS, Buffer
from expertmesh.core.placement import Placement
from expertmesh.core.protocols import ExpertCompute, PendingPartials
from expertmesh.core.spec import ModelSpec
from expertmesh.transport.mailbox import Layout, MailboxServer, Tensors, open_mailbox


class RemoteExperts:
    """`Experts` over the workers at `addresses`, which are in the order of the placement."""

    def __init__(
        self,
        ops: CpuOps,
        spec: ModelSpec,
        tokens: int,
        placement: Placement,
        addresses: Sequence[Path],
        timeout: float,
        in_flight: int = 1,
    ) -> None:
        self._ops = ops
        self._epoch = placement.epoch
        self._free_lanes = [
            [open_mailbox(ops, address, _layout(spec, tokens), timeout) for address in addresses]
            for _ in range(in_flight)
        ]
        self._served = {}  # by layer: [workers, experts]
        for layer, routed in spec.routed_layers.items():
            serving = placement.serving_worker(layer)
            workers = np.array([serving[expert] for expert in range(routed.count)])
            self._served[layer] = workers == np.arange(len(addresses))[:, None]

    def submit(self, layer: int, hidden: Buffer, experts: Buffer, weights: Buffer) -> PendingPartials:
        if not self._free_lanes:
            raise WorkerError("too many expert calls are in flight")
        ops, tokens, lane = self._ops, len(hidden), self._free_lanes.pop()
        callers, partials = [], []
        for (caller, tensors), served in zip(lane, self._served[layer], strict=True):
            their_hidden, their_experts, their_weights, partial = (tensor[:tokens] for tensor in tensors)
            ops.copy(hidden, their_hidden)
            ops.select_experts(experts, served, their_experts)
            ops.copy(weights, their_weights)
            callers.append(caller)
            partials.append(partial)
        ops.submit(callers, layer, tokens, self._epoch)

        def wait() -> list[Buffer]:
            self._free_lanes.append(lane)
            ops.wait(callers)
            return partials

        return wait


def expert_server(
    worker: ExpertCompute, ops: CpuOps, spec: ModelSpec, tokens: int, epoch: int, address: Path
) -> MailboxServer:
    def handle(tensors: Tensors, layer: int, size: int) -> _native.Graph | None:
        graph = ops.record(lambda: worker.compute(layer, *(tensor[:size] for tensor in tensors)))
        graph()
        return graph if size <= MOST_RECORDED_TOKENS else None

    return MailboxServer(ops, address, _layout(spec, tokens), handle, epoch)


def _layout(spec: ModelSpec, tokens: int) -> Layout:
    (chosen,) = {routed.router.chosen for routed in spec.routed_layers.values()}
    return [
        (np.float32, (tokens, spec.width)),  # hidden
        (np.int32, (tokens, chosen)),  # experts
        (np.float32, (tokens, chosen)),  # weights
        (np.float64, (tokens, spec.width)),  # the partial, in reply
    ]
