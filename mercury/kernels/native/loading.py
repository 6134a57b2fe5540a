"""Compile one build of the C kernels, load it and check it."""

import torch

from mercury.kernels.checks import passes_check
from mercury.kernels.native import build
from mercury.kernels.native.blas import faster_in_blas
from mercury.kernels.native.check import check
from mercury.kernels.native.library import Library
from mercury.kernels.native.operations import Kernels


def load(instruction_set: str, compiler: str, allow_blas: bool) -> Kernels | None:
    """Return the kernels for `instruction_set`. If any step fails, warn and return None.

    With `allow_blas`, large matrices are left to PyTorch's BLAS if it is measured to be faster.
    """
    kernels = None

    def build_and_check() -> None:
        nonlocal kernels
        path = build.compile_library(instruction_set, compiler)
        kernels = Kernels(Library(instruction_set, path))
        # The first use may come while another default device is set, such as "meta".
        with torch.inference_mode(), torch.device("cpu"):
            check(kernels)
            if allow_blas:
                kernels.left_to_blas = faster_in_blas(kernels)

    if not passes_check("the C library", torch.device("cpu"), build_and_check):
        return None
    return kernels
