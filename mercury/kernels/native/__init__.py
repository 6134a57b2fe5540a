"""C kernels for running a model on a CPU.

The machine's compiler builds them on first use, for the best instruction set that the processor
has. `dispatch.c_kernels` returns them, or None where PyTorch's operations must serve.

    build, loading         compile the C sources, and load the result
    check, blas            compare a build with PyTorch: its results, and the speed of its matmul
    library                call the kernels through ctypes
    operations             the kernels as functions of tensors
    packed                 a weight in the layout that the C matmul reads
    recording, workspace   record a whole pass once, and replay it with no Python

To read the C, start with `vectors.h`, `team.h` and `panels.h`.
"""

from mercury.kernels.native.operations import FLOAT_DTYPES, MAX_HEAD_WIDTH, Kernels
from mercury.kernels.native.packed import Packed, storage_of, unpacked

__all__ = ["FLOAT_DTYPES", "MAX_HEAD_WIDTH", "Kernels", "Packed", "storage_of", "unpacked"]
