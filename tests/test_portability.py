"""The C kernels under Clang, which macOS has, and on 64-bit Arm under QEMU's emulation."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT

from mercury.kernels.native import Kernels, build
from mercury.kernels.native.check import check
from mercury.kernels.native.library import FIRST_ARGUMENT_FIELD, INSTRUCTION_FIELDS, Library
from mercury.kernels.paging import Paging

pytestmark = pytest.mark.slow


class Emulated:
    """Stands in for a `Library`, and makes each call in a program for another processor."""

    panel_rows = 8

    def __init__(self, *command):
        self.command, self.pool = command, None

    def encode(self, calls):
        return calls

    def run(self, calls):
        for call in calls:
            self._call(call.kernel, call.arguments)

    def _call(self, kernel, arguments):
        image, starts, pointers = bytearray(8 * INSTRUCTION_FIELDS), {}, []

        def place(tensor):
            storage = tensor.untyped_storage()
            if storage not in starts:
                starts[storage] = len(image)
                image.extend(bytes_of(storage).tobytes() + bytes(-storage.nbytes() % 64))
            return starts[storage] + tensor.storage_offset() * tensor.element_size()

        fields = {}
        for index, argument in enumerate(arguments, FIRST_ARGUMENT_FIELD):
            if isinstance(argument, torch.Tensor):
                fields[index] = place(argument)
                pointers.append(index)
            else:
                is_float = isinstance(argument, float)
                fields[index] = np.float64(argument).view(np.int64) if is_float else argument or 0
        if kernel == "attention":  # its fifth argument holds the address of the pool
            pointers.append(place(arguments[4]) // 8)
            fields[pointers[-1]] = place(self.pool)
        values = np.frombuffer(image, np.int64)
        values[list(fields)] = list(fields.values())
        given = np.concatenate([[len(values), len(pointers)], pointers, values]).tobytes()
        out = subprocess.run([*self.command, kernel], input=given, capture_output=True, check=True)
        for storage, start in starts.items():
            bytes_of(storage)[:] = np.frombuffer(out.stdout, np.uint8, storage.nbytes(), start)


def bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


def check_attention(kernels, dtype):
    """A causal prompt of 70 tokens, whose two pages lie in reverse order."""
    torch.manual_seed(0)
    query, key, value = torch.randn(1, 70, 10, 20).split([6, 2, 2], 2)
    pool, position = torch.zeros(2, 64, 4, 20, dtype=dtype), torch.arange(70)
    tables = torch.tensor([[0, 210, 0, 0]]), torch.tensor([1, 0]), torch.tensor([[pool.data_ptr()]])
    kernels.library.pool = pool
    paging = Paging((position + 64) % 128, position + 1, 0 * position, 0 * position, *tables)
    found = kernels.paged_attention(paging, dtype, 0, query, key, value)
    exact = (x.transpose(1, 2).float() for x in (query, key.to(dtype), value.to(dtype)))
    wanted = F.scaled_dot_product_attention(*exact, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(found, wanted.transpose(1, 2))


def check_everything(kernels):
    check(kernels)
    for dtype in torch.float32, torch.bfloat16:
        check_attention(kernels, dtype)
    x, weight = torch.randn(13, 40), torch.randn(20, 40)
    assert kernels.linear(x[-1:], weight).equal(kernels.linear(x, weight)[-1:])


def installed(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


@pytest.mark.parametrize("instruction_set", build.instruction_sets())
def test_clang_builds_them(instruction_set):
    installed("clang")
    check_everything(
        Kernels(Library(instruction_set, build.compile_library(instruction_set, "clang")))
    )


@pytest.mark.parametrize("compiler", ["aarch64-linux-gnu-gcc", "clang --target=aarch64-linux-gnu"])
def test_the_portable_build_runs_on_arm(tmp_path, compiler):
    installed("aarch64-linux-gnu-gcc", "qemu-aarch64", compiler.split()[0])
    files = [ROOT / "tests/run_kernel.c", *(x for x in build.SOURCES if x.suffix == ".c")]
    options = [*build.FLAGS, "-Wall", "-Werror", "-rdynamic", "-o", tmp_path / "run", "-lm"]
    subprocess.run([*compiler.split(), *files, *options], check=True)
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"
    check_everything(Kernels(Emulated(*emulator, tmp_path / "run")))
