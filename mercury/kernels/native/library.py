"""A loaded build of the C kernels, and the programs that it runs.

A program is a list of calls to kernels. `program.c` runs all of them on one team of threads, so
Python is entered once for a whole list, whether that is one operation or a recorded pass.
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

# The layout of an `Instruction` in program.c, in 64-bit fields.
INSTRUCTION_FIELDS, NANOSECONDS_FIELD, FIRST_ARGUMENT_FIELD = 24, 2, 3

_KERNELS = """add attention lookup pack prepare_activations product rms_norm rope_table rotate
    sample swiglu""".split()


class RealRowCount(int):
    """An argument that counts rows. In a replay it shrinks to those that are not padding."""


class Call(NamedTuple):
    """One call of a kernel. The arguments are the fields of its C struct, in order."""

    kernel: str
    parallel: bool  # whether it is worth sharing among threads
    arguments: Sequence[Tensor | int | float | None]  # a tensor is passed by its address


class Library:
    """The kernels for one instruction set."""

    def __init__(self, instruction_set: str, path: Path) -> None:
        self.instruction_set, self.path = instruction_set, path
        self._code = ctypes.CDLL(str(path))
        pointer, number = ctypes.c_void_p, ctypes.c_long
        self._code.run_program.argtypes = [pointer, number, pointer, number, number]
        self._code.run_program.restype = None
        self._kernels = {name: _address_of(self._code, name) for name in _KERNELS}
        self._openmp = _torch_openmp()
        self._timed: dict[int, array.array] | None = None  # the programs of a profile, by address
        self.panel_rows = ctypes.c_long.in_dll(self._code, "panel_rows").value

    def encode(self, calls: Sequence[Call]) -> array.array:
        """The program that makes these calls. It holds their tensors' addresses alone."""
        fields = []
        for kernel, parallel, arguments in calls:
            fields += [self._kernels[kernel], parallel, 0]
            for argument in arguments:
                if isinstance(argument, int):
                    fields.append(argument)
                elif isinstance(argument, float):
                    fields += struct.unpack("q", struct.pack("d", argument))
                else:
                    fields.append(0 if argument is None else argument.data_ptr())
            fields += [0] * (INSTRUCTION_FIELDS - FIRST_ARGUMENT_FIELD - len(arguments))
        return array.array("q", fields)

    def run(self, program: array.array) -> None:
        """Other Python threads go on meanwhile."""
        (address, fields), timed = program.buffer_info(), self._timed
        length, threads = fields // INSTRUCTION_FIELDS, torch.get_num_threads()
        self._code.run_program(address, length, self._openmp, threads, timed is not None)
        if timed is not None:
            timed[address] = program

    @contextlib.contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        """Yield a dict that, after the block, has each kernel's seconds, waits included."""
        seconds: dict[str, float] = collections.defaultdict(float)
        names = {address: name for name, address in self._kernels.items()}
        self._timed = programs = dict[int, array.array]()
        try:
            yield seconds
        finally:
            self._timed = None
        for program in programs.values():
            for first in range(0, len(program), INSTRUCTION_FIELDS):
                seconds[names[program[first]]] += program[first + NANOSECONDS_FIELD] / 1e9
                program[first + NANOSECONDS_FIELD] = 0


def _address_of(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def _torch_openmp() -> ctypes.Array | None:
    """The `OpenMP` struct of program.c, or None if this build of PyTorch has no such runtime."""
    loaded = ctypes.CDLL(torch._C.__file__)  # a lookup searches the libraries that it links to
    names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
    if not all(hasattr(loaded, name) for name in names):
        return None
    return (ctypes.c_void_p * len(names))(*(_address_of(loaded, name) for name in names))
