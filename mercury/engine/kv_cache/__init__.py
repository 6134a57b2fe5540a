"""The paged KV cache.

A page is what vLLM calls a block: the keys and values of 64 consecutive tokens, in every layer.
Here "block" always means a block of diffusion, except in vLLM's terms "block table" and "block
manager", which are about pages.
"""
