"""The two halves of a layer. Each adds its result to the residual stream in place."""

from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from expertmesh.core.ops import Buffer, Ops
from expertmesh.core.protocols import Experts
from expertmesh.core.spec import GatedFeedForward, RoutedExperts
from expertmesh.models.store import PackedModel


class Workspace:
    """Buffers for a step's tokens, which the layers share by name and which never move."""

    def __init__(self, ops: Ops, capacity: int) -> None:
        self.capacity = capacity
        self._ops = ops
        self._buffers: dict[tuple[str, int], Buffer] = {}

    def get(self, name: str, width: int, dtype: DTypeLike = np.float32) -> Buffer:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = self._ops.empty((self.capacity, width), dtype)
        return self._buffers[name, width]


class Positions:
    """Where some of a step's tokens are, in their sequences and in the cache."""

    def __init__(self, ops: Ops, capacity: int, frequencies: Buffer, tables: Buffer) -> None:
        self._ops = ops
        self._frequencies = frequencies
        self.positions = ops.empty((capacity,), np.int32)
        self.table_starts = ops.empty((capacity,), np.int32)
        self.rotation = ops.empty((capacity, 2 * len(frequencies)))
        self.tables = tables

    def upload(self, positions: list[int], table_starts: list[int]) -> None:
        self._ops.upload(positions, self.positions)
        self._ops.upload(table_starts, self.table_starts)

    def rotate(self, tokens: int) -> None:
        self._ops.rotary(self.positions[:tokens], self._frequencies, self.rotation[:tokens])


class Norm:
    def __init__(self, model: PackedModel, role: str, layer: int, ops: Ops, workspace: Workspace) -> None:
        self._ops = ops
        self._weight = ops.constant(model.vector(role, layer))
        self._epsilon = model.spec.norm.epsilon
        self._normed = workspace.get("normed", model.spec.width)

    def __call__(self, hidden: Buffer) -> Buffer:
        normed = self._normed[: len(hidden)]
        self._ops.rms_norm(hidden, self._weight, self._epsilon, normed)
        return normed


class SelfAttention:
    def __init__(
        self, model: PackedModel, layer: int, ops: Ops, workspace: Workspace, cache: Buffer, cache_bits: int
    ) -> None:
        self._ops = ops
        self._cache = (cache, cache_bits)
        self._spec = spec = model.spec.layers[layer].attention
        self._residual_scale = model.spec.residual_scale
        self._norm = Norm(model, "attention_norm", layer, ops, workspace)
        self._projections = [ops.matrix(model.matrix(role, layer)) for role in ("query", "key", "value")]
        self._output = ops.matrix(model.matrix("output", layer))
        self._qkv = workspace.get("qkv", (spec.heads + 2 * spec.kv_heads) * spec.head_width)
        self._kv = workspace.get("kv", 2 * spec.kv_heads * spec.head_width)
        self._attended = workspace.get("attended", spec.heads * spec.head_width)

    def add(self, hidden: Buffer, at: Positions) -> None:
        qkv, attended = self._qkv[: len(hidden)], self._attended[: len(hidden)]
        self._ops.linear(self._norm(hidden), self._projections, qkv)
        self._attend(qkv, at, self._spec.heads, attended)
        self._ops.linear(attended, [self._output], hidden, self._residual_scale)

    def cache(self, hidden: Buffer, at: Positions) -> None:
        """Stores the tokens' keys and values, and nothing more."""
        kv = self._kv[: len(hidden)]
        self._ops.linear(self._norm(hidden), self._projections[1:], kv)
        self._attend(kv, at, 0, None)

    def _attend(self, qkv: Buffer, at: Positions, heads: int, out: Buffer | None) -> None:
        tokens = len(qkv)
        place = (at.rotation[:tokens], at.positions[:tokens], at.table_starts[:tokens], at.tables)
        self._ops.attend(qkv, *place, *self._cache, heads, self._spec.kv_heads, self._spec.scale, out)


class FeedForward(Protocol):
    def add(self, hidden: Buffer) -> None: ...


class DenseFeedForward:
    """A mixture of one expert, which every token chooses."""

    def __init__(self, model: PackedModel, layer: int, ops: Ops, workspace: Workspace) -> None:
        self._ops = ops
        self._residual_scale = model.spec.residual_scale
        self._norm = Norm(model, "feed_forward_norm", layer, ops, workspace)
        self._bank = ops.expert_bank([model.feed_forward(layer)])
        self._experts = ops.constant(np.zeros((workspace.capacity, 1), np.int32))
        self._weights = ops.constant(np.ones((workspace.capacity, 1), np.float32))
        self._partial = workspace.get("partial", model.spec.width, np.float64)

    def add(self, hidden: Buffer) -> None:
        tokens = len(hidden)
        partial = self._partial[:tokens]
        self._ops.mix_experts(
            self._bank, self._norm(hidden), self._experts[:tokens], self._weights[:tokens], partial
        )
        self._ops.add_partials([partial], self._residual_scale, hidden)


class RoutedFeedForward:
    def __init__(
        self, model: PackedModel, layer: int, ops: Ops, workspace: Workspace, experts: Experts
    ) -> None:
        spec = model.spec.routed_layers[layer]
        self._ops = ops
        self._layer = layer
        self._experts = experts
        self._residual_scale = model.spec.residual_scale
        self._norm = Norm(model, "feed_forward_norm", layer, ops, workspace)
        self._router = ops.matrix(model.matrix("router", layer))
        self._logits = workspace.get("router_logits", spec.count)
        self._chosen = workspace.get("chosen", spec.router.chosen, np.int32)
        self._weights = workspace.get("weights", spec.router.chosen)

    def add(self, hidden: Buffer) -> None:
        tokens = len(hidden)
        logits, chosen, weights = self._logits[:tokens], self._chosen[:tokens], self._weights[:tokens]
        normed = self._norm(hidden)
        self._ops.linear(normed, [self._router], logits)
        self._ops.route(logits, chosen, weights)
        wait = self._experts.submit(self._layer, normed, chosen, weights)
        self._ops.add_partials(wait(), self._residual_scale, hidden)


def feed_forward(
    model: PackedModel, layer: int, ops: Ops, workspace: Workspace, experts: Experts
) -> FeedForward:
    match model.spec.layers[layer].feed_forward:
        case GatedFeedForward():
            return DenseFeedForward(model, layer, ops, workspace)
        case RoutedExperts():
            return RoutedFeedForward(model, layer, ops, workspace, experts)
