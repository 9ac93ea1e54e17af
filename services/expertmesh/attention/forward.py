"""The forward pass, from tokens to the last layer's output, for every family and back end."""

from collections.abc import Callable

import numpy as np

from expertmesh.attention.layers import FeedForward, Positions, SelfAttention, Workspace, feed_forward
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
        layout = KvLayout(spec, config)
        cache = pool.array(np.uint8, (kv_blocks, layout.block_bytes))
        self._embedding = ops.matrix(model.matrix("embedding"))
        self._layers = [
            (
                SelfAttention(model, layer, ops, workspace, ops.constant(cache[:, part]), layout.bits),
                feed_forward(model, layer, ops, workspace, experts),
            )
            for layer, part in enumerate(layout.layers)
        ]
        longest_table = min(kv_blocks, blocks_for(spec.context))
        self._tables = ops.empty((config.max_sequences * longest_table,), np.int32)
        frequencies = ops.constant(np.array(spec.position.frequencies, np.float32))
        self._all_at = Positions(ops, config.step_tokens, frequencies, self._tables)
        self._wanted_at = Positions(ops, config.step_tokens, frequencies, self._tables)
        self._tokens = ops.empty((config.step_tokens,), np.int32)
        self._wanted = ops.empty((config.step_tokens,), np.int32)
        self._hidden = workspace.get("hidden", spec.width)
        self._wanted_hidden = workspace.get("wanted_hidden", spec.width)
        self._graphs: dict[int, Callable[[], None]] = {}

    def __call__(self, batch: Batch) -> Buffer:  # [wanted, width], until the next call
        ops, tokens = self._ops, len(batch.tokens)
        ops.upload(batch.tokens, self._tokens)
        ops.upload(batch.tables, self._tables)
        self._all_at.upload(batch.positions, batch.table_starts)
        if len(batch.wanted) < tokens:
            return self._run_for_some(batch)
        if tokens > MOST_RECORDED_TOKENS:
            self._run(tokens, self._layers)
        else:
            if tokens not in self._graphs:
                self._graphs[tokens] = ops.record(lambda: self._run(tokens, self._layers))
            self._graphs[tokens]()
        return self._hidden[:tokens]

    def _run(self, tokens: int, layers: list[tuple[SelfAttention, FeedForward]]) -> None:
        hidden = self._hidden[:tokens]  # [tokens, width]
        self._ops.embed(self._embedding, self._tokens[:tokens], self._spec.embedding_scale, hidden)
        self._all_at.rotate(tokens)
        for attention, feed in layers:
            attention.add(hidden, self._all_at)
            feed.add(hidden)

    def _run_for_some(self, batch: Batch) -> Buffer:
        """Of a token whose logits are not wanted, the last layer needs only the key and the value."""
        tokens, rows = len(batch.tokens), batch.wanted
        *earlier, (attention, feed) = self._layers
        self._run(tokens, earlier)
        attention.cache(self._hidden[:tokens], self._all_at)
        hidden = self._wanted_hidden[: len(rows)]
        if rows:
            self._ops.upload(rows, self._wanted)
            self._ops.take_rows(self._hidden[:tokens], self._wanted[: len(rows)], hidden)
            self._wanted_at.upload(
                [batch.positions[row] for row in rows], [batch.table_starts[row] for row in rows]
            )
            self._wanted_at.rotate(len(rows))
            attention.add(hidden, self._wanted_at)
            feed.add(hidden)
        return hidden
