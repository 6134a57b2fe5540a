"""Choose between our products and PyTorch's BLAS by timing both, once for each kind of machine.

The BLAS can win where it has matrix hardware that we do not use, such as AMX. The choice is made
for a dtype and never for a count of rows, since a row's result would then depend on its batch.
"""

import functools
import hashlib
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

from mercury.atomic import made_once
from mercury.kernels.native.operations import Kernels

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_ROWS = (1, 8, 64)  # one token, a draft, a prompt or a batch
_WIDTH = 1024
_MATRICES = 8  # taken in turn, so that none is in a core's cache when it is needed
# The BLAS must win clearly, since it gives up the replay of whole passes and batch invariance.
_NEEDED_SPEED_UP = 1.3


def faster_in_blas(kernels: Kernels) -> frozenset[torch.dtype]:
    """The dtypes to leave to the BLAS. The timings are kept beside the library."""

    def measure(path: Path) -> None:
        path.write_text(
            json.dumps({name: blas_speed_up(kernels, x) for name, x in _DTYPES.items()})
        )

    machine = sorted(torch.cpu.get_capabilities().items()), torch.__version__
    digest = hashlib.sha256(repr(machine).encode()).hexdigest()[:16]
    stored = made_once(kernels.library.path.with_suffix(f".blas-{digest}.json"), measure)
    speed_ups = json.loads(stored.read_text())
    return frozenset(x for name, x in _DTYPES.items() if speed_ups[name] > _NEEDED_SPEED_UP)


def blas_speed_up(kernels: Kernels, dtype: torch.dtype) -> float:
    """Our time over the BLAS's, as a geometric mean over the counts of rows."""
    plain = [torch.ones(_WIDTH, _WIDTH, dtype=dtype) for _ in range(_MATRICES)]
    packed = [kernels.pack(weight.clone()) for weight in plain]
    ratios = []
    for rows in _ROWS:
        x = torch.ones(rows, _WIDTH, dtype=torch.float32)
        ours = _least_seconds(functools.partial(kernels.linear, x), packed)
        ratios.append(ours / _least_seconds(functools.partial(F.linear, x.to(dtype)), plain))
    return statistics.geometric_mean(ratios)


def _least_seconds(multiply: Callable[[torch.Tensor], object], weights: list) -> float:
    """The best of the products, since other work on the machine can only slow one down."""
    least = math.inf
    for weight in weights:
        began = time.perf_counter()
        multiply(weight)
        least = min(least, time.perf_counter() - began)
    return least
