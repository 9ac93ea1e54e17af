"""The shape of the KV pool, on which the cache and attention agree."""

from itertools import accumulate, pairwise

from expertmesh import _native
from expertmesh.core.config import EngineConfig
from expertmesh.core.spec import ModelSpec

BLOCK_POSITIONS = _native.BLOCK_POSITIONS
# Attention reads a head from several blocks at once. Whole pages apart, they would share their cache sets.
PAGE_SKEW = 17 * 64


def blocks_for(positions: int) -> int:
    return -(-positions // BLOCK_POSITIONS)


class KvLayout:
    """A block holds its positions for every layer in turn. Layers may differ in size."""

    def __init__(self, spec: ModelSpec, config: EngineConfig) -> None:
        self.bits = 8 if config.quantize_kv else 16
        sizes = (
            layer.attention.kv_heads * _native.cached_head_bytes(layer.attention.head_width, self.bits)
            for layer in spec.layers
        )
        bounds = list(accumulate(sizes, initial=0))
        self.layers = [slice(start, end) for start, end in pairwise(bounds)]
        self.block_bytes = bounds[-1] + (PAGE_SKEW - bounds[-1]) % 4096
