"""From the last layer's output to tokens. It keeps nothing between calls."""

from collections.abc import Sequence

import numpy as np

from expertmesh.core.messages import Draw, Sample
from expertmesh.core.ops import Buffer, Ops
from expertmesh.models.store import PackedModel

ROWS_AT_ONCE = 48  # bounds the memory for logits when a whole prompt is scored


class SamplingWorker:
    """A `Sampler`."""

    def __init__(self, model: PackedModel, ops: Ops) -> None:
        spec = model.spec
        self._ops = ops
        self._epsilon = spec.norm.epsilon
        self._norm = ops.constant(model.vector("final_norm") * np.float32(spec.logit_scale))
        self._head = ops.matrix(model.matrix("embedding" if spec.tied_head else "head"))
        self._normed = ops.empty((ROWS_AT_ONCE, spec.width))
        self._logits = ops.empty((ROWS_AT_ONCE, spec.vocabulary))

    def sample(self, hidden: Buffer, draws: Sequence[Draw]) -> list[Sample]:
        samples = []
        for start in range(0, len(draws), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            count = len(draws[rows])
            normed, logits = self._normed[:count], self._logits[:count]
            self._ops.rms_norm(hidden[rows], self._norm, self._epsilon, normed)
            self._ops.linear(normed, [self._head], logits)
            samples += self._ops.draw(logits, draws[rows])
        return samples
