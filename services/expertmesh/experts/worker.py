"""The routed experts placed on one worker. It keeps nothing between calls."""

from collections.abc import Collection, Mapping

from expertmesh.core.ops import Buffer, Ops
from expertmesh.models.store import PackedModel


class ExpertWorker:
    """An `ExpertCompute`."""

    def __init__(
        self, model: PackedModel, ops: Ops, held: Mapping[int, Collection[int]] | None = None
    ) -> None:
        """`held` gives its experts by layer; by default it has them all."""
        self._ops = ops
        self._banks = {
            layer: ops.expert_bank(
                [
                    model.feed_forward(layer, expert)
                    if held is None or expert in held.get(layer, ())
                    else None
                    for expert in range(routed.count)
                ]
            )
            for layer, routed in model.spec.routed_layers.items()
        }

    def compute(self, layer: int, hidden: Buffer, experts: Buffer, weights: Buffer, out: Buffer) -> None:
        self._ops.mix_experts(self._banks[layer], hidden, experts, weights, out)
