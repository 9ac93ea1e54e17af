"""From a checkpoint to a packed, memory-mapped model."""
