"""The KV cache service: the paged pool, its allocation and its prefix index."""
