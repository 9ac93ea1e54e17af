"""One memory budget for a host, and the KV cache's share of it."""

from expertmesh.core.config import EngineConfig
from expertmesh.core.errors import HostError, format_bytes
from expertmesh.core.kv_layout import BLOCK_POSITIONS, KvLayout, blocks_for
from expertmesh.core.spec import ModelSpec

PROCESS_BYTES = 120 * 10**6  # an interpreter with its libraries and working buffers
FEWEST_KV_TOKENS = 256


def kv_capacity(
    config: EngineConfig, spec: ModelSpec, weight_bytes: int, processes: int, available: int
) -> int:
    """The number of blocks that the KV pool may grow to."""
    budget = available if config.memory_gb is None else min(available, int(config.memory_gb * 1e9))
    overhead = processes * PROCESS_BYTES
    # Weights are mapped from disk, so a model that does not fit still runs: it leaves the cache a quarter.
    room = max(budget - overhead - weight_bytes, (budget - overhead) // 4)
    block_bytes = KvLayout(spec, config).block_bytes
    needed = blocks_for(config.kv_cache_tokens or FEWEST_KV_TOKENS)
    if room < needed * block_bytes:
        least = overhead + needed * block_bytes + min(weight_bytes, 3 * needed * block_bytes)
        source = "is available" if budget == available else "is allowed by memory_gb"
        raise HostError(
            f"not enough memory: running with a KV cache of {needed * BLOCK_POSITIONS} tokens needs "
            f"{format_bytes(least)}, but {format_bytes(budget)} {source}"
        )
    if config.kv_cache_tokens:
        return needed
    # Cached prefixes fill whatever they are given, so unless told otherwise leave half to other programs.
    return max(needed, room // block_bytes // (2 if config.memory_gb is None else 1))


def context_length(spec: ModelSpec, kv_blocks: int) -> int:
    """The most tokens in a request, prompt and reply together."""
    return min(spec.context, kv_blocks * BLOCK_POSITIONS)
