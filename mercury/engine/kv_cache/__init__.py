"""The paged KV cache: how a page is stored, who holds which, and attention over them."""
