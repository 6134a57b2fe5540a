"""Time the C matmul against PyTorch's BLAS, once for each kind of machine.

The BLAS can win where it uses matrix hardware that the C kernels do not, such as AMX. The result
holds for a dtype, and never for a number of rows, since a row's result would then depend on its
batch.
"""

import functools
import hashlib
import json
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.atomic import made_once
from mercury.kernels.native.operations import Kernels

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_ROW_COUNTS = (1, 8, 64)  # These stand for one token, a draft, and a prompt or a batch.
_WIDTH = 1024
_NUM_MATRICES = 8  # They are used in turn, so that none is in a core's cache when it is needed.
# The BLAS must win clearly, since it gives up the replay of whole passes and batch invariance.
_NEEDED_SPEED_UP = 1.3


def faster_in_blas(kernels: Kernels) -> frozenset[torch.dtype]:
    """Return the dtypes in which the BLAS wins. The timings are cached beside the library."""

    def measure(path: Path) -> None:
        speed_ups = {name: blas_speed_up(kernels, dtype) for name, dtype in _DTYPES.items()}
        path.write_text(json.dumps(speed_ups))

    machine = (sorted(torch.cpu.get_capabilities().items()), torch.__version__)
    digest = hashlib.sha256(repr(machine).encode()).hexdigest()[:16]
    path = made_once(kernels.library.path.with_suffix(f".blas-{digest}.json"), measure)
    speed_ups = json.loads(path.read_text())
    return frozenset(dtype for name, dtype in _DTYPES.items() if speed_ups[name] > _NEEDED_SPEED_UP)


def blas_speed_up(kernels: Kernels, dtype: torch.dtype) -> float:
    """Return the C matmul's time divided by the BLAS's, as a geometric mean over `_ROW_COUNTS`."""
    plain = [torch.ones(_WIDTH, _WIDTH, dtype=dtype) for _ in range(_NUM_MATRICES)]
    packed = [kernels.pack(weight.clone()) for weight in plain]
    ratios = []
    for rows in _ROW_COUNTS:
        x = torch.ones(rows, _WIDTH, dtype=torch.float32)
        c_seconds = _best_seconds(functools.partial(kernels.linear, x), packed)
        blas_seconds = _best_seconds(functools.partial(F.linear, x.to(dtype)), plain)
        ratios.append(c_seconds / blas_seconds)
    return statistics.geometric_mean(ratios)


def _best_seconds(multiply: Callable[[Tensor], object], weights: Sequence[Tensor]) -> float:
    """Return the shortest time of a product, since other work on the machine only adds to one."""
    best = math.inf
    for weight in weights:
        start = time.perf_counter()
        multiply(weight)
        best = min(best, time.perf_counter() - start)
    return best
