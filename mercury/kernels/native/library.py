"""A loaded build of the C kernels, and the programs that it runs.

A program is a list of kernel calls, encoded as an array of 64-bit fields. `program.c` runs all of
them on one team of threads. So there is one call from Python to C for a whole program, whether that
is a single operation or a recorded pass.
"""

import array
import collections
import contextlib
import ctypes
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

# The layout of an `Instruction` in program.c, in 64-bit fields. Field 0 is the kernel's address,
# and field 1 says whether it runs in parallel.
NANOSECONDS_FIELD = 2
FIRST_ARGUMENT_FIELD = 3
INSTRUCTION_FIELDS = 24

_KERNEL_NAMES = (
    "add",
    "attention",
    "lookup",
    "pack",
    "prepare_activations",
    "product",
    "rms_norm",
    "rope_table",
    "rotate",
    "sample",
    "swiglu",
    "write_cache",
)


class RealRowCount(int):
    """An argument that counts rows. A replay replaces it with the count that leaves out padding."""


class Call(NamedTuple):
    """One call of a kernel.

    Attributes:
        kernel: The name of the C function.
        parallel: Whether there is enough work to share among threads.
        arguments: The fields of the kernel's C struct, in order. A tensor is passed as its address,
            None as a null pointer, an int as a long, and a float as a double.
    """

    kernel: str
    parallel: bool
    arguments: Sequence[Tensor | int | float | None]


class Library:
    """The shared library for one instruction set. `panel_rows` is its `PANEL` (see `panels.h`)."""

    def __init__(self, instruction_set: str, path: Path) -> None:
        self.instruction_set = instruction_set
        self.path = path
        self._dll = ctypes.CDLL(str(path))
        self._dll.run_program.argtypes = [
            ctypes.c_void_p,  # instructions
            ctypes.c_long,  # length
            ctypes.c_void_p,  # openmp
            ctypes.c_long,  # threads
            ctypes.c_long,  # timed
        ]
        self._dll.run_program.restype = None
        self.panel_rows = ctypes.c_long.in_dll(self._dll, "panel_rows").value
        self._kernel_addresses = {name: _address_of(self._dll, name) for name in _KERNEL_NAMES}
        self._openmp = _torch_openmp()
        # Inside `profile`, this holds the programs that have run, by their addresses.
        self._profiled: dict[int, array.array] | None = None

    def encode(self, calls: Sequence[Call]) -> array.array:
        """Return the program that makes these calls. It does not keep their tensors alive."""
        fields = []
        for call in calls:
            fields += [self._kernel_addresses[call.kernel], call.parallel, 0]
            for argument in call.arguments:
                if isinstance(argument, int):
                    fields.append(argument)
                elif isinstance(argument, float):
                    fields += struct.unpack("q", struct.pack("d", argument))
                elif argument is None:
                    fields.append(0)
                else:
                    fields.append(argument.data_ptr())
            fields += [0] * (INSTRUCTION_FIELDS - FIRST_ARGUMENT_FIELD - len(call.arguments))
        return array.array("q", fields)

    def run(self, program: array.array) -> None:
        """Run a program on PyTorch's threads. ctypes releases the GIL meanwhile."""
        address, num_fields = program.buffer_info()
        length = num_fields // INSTRUCTION_FIELDS
        profiled = self._profiled
        threads = torch.get_num_threads()
        self._dll.run_program(address, length, self._openmp, threads, profiled is not None)
        if profiled is not None:
            profiled[address] = program

    @contextlib.contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        """Yield a dict that, after the block, has each kernel's seconds, barriers included."""
        seconds: dict[str, float] = collections.defaultdict(float)
        programs: dict[int, array.array] = {}
        self._profiled = programs
        try:
            yield seconds
        finally:
            self._profiled = None
        names = {address: name for name, address in self._kernel_addresses.items()}
        for program in programs.values():
            for start in range(0, len(program), INSTRUCTION_FIELDS):
                seconds[names[program[start]]] += program[start + NANOSECONDS_FIELD] / 1e9
                program[start + NANOSECONDS_FIELD] = 0


def _address_of(dll: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(dll, name), ctypes.c_void_p).value or 0


def _torch_openmp() -> ctypes.Array | None:
    """Return the `OpenMP` struct of program.c, or None if this PyTorch has no such runtime."""
    # Looking up a symbol in PyTorch's extension also searches the libraries that it links to.
    torch_dll = ctypes.CDLL(torch._C.__file__)
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    if not all(hasattr(torch_dll, name) for name in names):
        return None
    addresses = [_address_of(torch_dll, name) for name in names]
    return (ctypes.c_void_p * len(addresses))(*addresses)
