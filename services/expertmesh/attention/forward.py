"""The forward pass, from tokens to the last layer's output, for every family and back end."""

from collections.abc import Callable

import numpy as np

from expertmesh.attention.layers import Positions, SelfAttention, Workspace, feed_forward
from expertmesh.core.batch import Batch
from expertmesh.core.config import EngineConfig
from expertmesh.core.kv_layout import KvLayout, blocks_for
from expertmesh.core.ops import MOST_RECORDED_TOKENS, Buffer, Ops
from expertmesh.core.protocols import Experts
from expertmesh.core.segment import Segment
from expertmesh.models.store import PackedModel


class Forward:
    def __init__(
        self,
        model: PackedModel,
        config: EngineConfig,
        ops: Ops,
        experts: Experts,
        pool: Segment,
        kv_blocks: int,
    ) -> None:
        spec = self._spec = model.spec
        self._ops = ops
        workspace = Workspace(ops, config.step_tokens)
        layout = KvLayout(spec)
        cache = pool.array(np.uint16, (kv_blocks, layout.block_elements))
        self._embedding = ops.matrix(model.matrix("embedding"))
        self._frequencies = ops.constant(np.array(spec.position.frequencies, np.float32))
        self._layers = [
            (
                SelfAttention(model, layer, ops, workspace, ops.constant(cache[:, part])),
                feed_forward(model, layer, ops, workspace, experts),
            )
            for layer, part in enumerate(layout.layers)
        ]
        self._tokens, self._positions, self._table_starts, self._wanted = (
            ops.empty((config.step_tokens,), np.int32) for _ in range(4)
        )
        longest_table = min(kv_blocks, blocks_for(spec.context))
        self._tables = ops.empty((config.max_sequences * longest_table,), np.int32)
        self._rotation = workspace.get("rotation", 2 * len(spec.position.frequencies))
        self._hidden = workspace.get("hidden", spec.width)
        self._wanted_attended = workspace.get("wanted_attended", self._layers[-1][0].width)
        self._result = workspace.get("result", spec.width)
        self._graphs: dict[int, Callable[[], None]] = {}

    def __call__(self, batch: Batch) -> Buffer:  # [wanted, width], until the next call
        ops = self._ops
        ops.upload(batch.tokens, self._tokens)
        ops.upload(batch.positions, self._positions)
        ops.upload(batch.table_starts, self._table_starts)
        ops.upload(batch.tables, self._tables)
        ops.upload(batch.wanted, self._wanted)
        tokens, wanted = len(batch.tokens), len(batch.wanted)
        if tokens == wanted <= MOST_RECORDED_TOKENS:
            if tokens not in self._graphs:
                self._graphs[tokens] = ops.record(lambda: self._run(tokens, wanted))
            self._graphs[tokens]()
        else:
            self._run(tokens, wanted)
        return self._result[:wanted]

    def _run(self, tokens: int, wanted: int) -> None:
        ops = self._ops
        at = Positions(
            self._positions[:tokens], self._rotation[:tokens], self._table_starts[:tokens], self._tables
        )
        hidden = self._hidden[:tokens]  # [tokens, width]
        ops.embed(self._embedding, self._tokens[:tokens], self._spec.embedding_scale, hidden)
        ops.rotary(at.positions, self._frequencies, at.rotation)
        for attention, feed in self._layers[:-1]:
            attention.add(attention.attend(hidden, at), hidden)
            feed.add(hidden)

        # Once the last layer has cached its keys and values, only the wanted tokens matter.
        attention, feed = self._layers[-1]
        attended = attention.attend(hidden, at)
        if wanted:
            rows, result, wanted_attended = (
                self._wanted[:wanted],
                self._result[:wanted],
                self._wanted_attended[:wanted],
            )
            ops.take_rows(hidden, rows, result)
            ops.take_rows(attended, rows, wanted_attended)
            attention.add(wanted_attended, result)
            feed.add(result)
