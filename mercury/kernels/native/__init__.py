"""C kernels for running a model on a CPU.

The machine's own compiler builds them on first use, for the best instruction set that the processor
has. Without a compiler, and wherever a gradient is wanted, PyTorch's operations serve.
"""

from mercury.kernels.native.loading import kernels, kernels_for
from mercury.kernels.native.operations import FLOAT_DTYPES, MAX_HEAD_WIDTH, Kernels
from mercury.kernels.native.packed import Packed, storage_of, unpacked

__all__ = [
    "FLOAT_DTYPES",
    "MAX_HEAD_WIDTH",
    "Kernels",
    "Packed",
    "kernels",
    "kernels_for",
    "storage_of",
    "unpacked",
]
