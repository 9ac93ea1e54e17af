"""The shape of the KV pool, on which the cache and attention agree."""

from itertools import accumulate, pairwise

from expertmesh import _native
from expertmesh.core.spec import ModelSpec

BLOCK_POSITIONS = _native.BLOCK_POSITIONS


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_POSITIONS)


class KvLayout:
    """A block holds its positions for every layer in turn, as 16-bit floats. Layers may differ in size."""

    def __init__(self, spec: ModelSpec) -> None:
        sizes = (
            layer.attention.kv_heads * _native.cached_head_size(layer.attention.head_width)
            for layer in spec.layers
        )
        bounds = list(accumulate(sizes, initial=0))
        self.layers = [slice(start, end) for start, end in pairwise(bounds)]
        self.block_elements = bounds[-1]
        self.block_bytes = 2 * self.block_elements
