"""The paged KV cache, its prefix cache and its disk tier."""
