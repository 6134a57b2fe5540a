"""The generation engine, which turns requests into replies by continuous batching.

`engine.py` is the loop, and is the place to start reading. `decoding/` holds the ways to decode,
and `kv_cache/` holds the paged KV cache and attention over it.
"""
