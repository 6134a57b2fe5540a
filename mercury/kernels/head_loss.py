"""A loss on the head's logits, a chunk of tokens at a time.

Logits are by far the largest activations of a small model. Each chunk's are made, used and dropped,
and made again for its gradient, which costs a third more time in the head.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}  # a GPU needs more to keep busy


def head_loss(loss: Callable[..., Tensor], hidden: Tensor, head: Tensor, *known: Tensor) -> Tensor:
    """`loss(hidden @ head.T, *known)` for `hidden` [N, width], with `known` and the result [N]."""

    def of_chunk(hidden: Tensor, head: Tensor, *known: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(hidden, head)
        return loss(logits.to(torch.promote_types(logits.dtype, torch.float32)), *known)

    size = max(CHUNK_LOGITS[hidden.device.type] // len(head), 1)
    if len(hidden) <= size:
        return of_chunk(hidden, head, *known)
    chunks = zip(*(x.split(size) for x in (hidden, *known)), strict=True)
    return torch.cat(
        [
            checkpoint(of_chunk, rows, head, *rest, use_reentrant=False, preserve_rng_state=False)
            for rows, *rest in chunks
        ]
    )
