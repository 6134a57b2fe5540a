"""C kernels for decoding in float32 on x86 CPUs with AVX2.

The machine's own compiler builds them on first use, into the user's cache folder. Without one, on
any other CPU and wherever a gradient is wanted, PyTorch's operations serve. Each function here
returns None where it does not apply.
"""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.atomic import made_once
from mercury.kernels.dispatch import choice, passes, require_close
from mercury.kernels.paging import Paging

_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_FLAGS = "-O3 -mavx2 -mfma -fno-math-errno -ffp-contract=fast -fopenmp -shared -fPIC".split()
_POINTERS_AND_SIZES = {"matmul": (3, 4), "matmul_int8": (5, 4), "sample": (6, 3), "rotate": (4, 4)}
_POINTERS_AND_SIZES |= {"swiglu": (2, 3), "attention": (9, 7)}
# Beyond these rows the BLAS is as fast. With AVX-512 it has twice our width, and that is a guess.
_MOST_ROWS = {"AVX2": 256, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability(), 0)
_INT8_ROWS = 192  # at a time, so that they stay in the cache
_WORTH_THREADS = 2**19  # multiplications

_library: Any = None  # False once it has turned out to be unavailable
_settled, _loading, _CPU = False, threading.RLock(), torch.device("cpu")


def serves(*tensors: Tensor) -> bool:
    """Only in inference mode, where no gradient can be wanted."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return False
    for tensor in tensors:
        if tensor.dtype != torch.float32 or not tensor.is_cpu:
            return False
    if choice() == "off" or torch.is_autocast_enabled("cpu"):
        return False
    return bool(_library) if _settled else _load()


def linear(x: Tensor, weight: Tensor) -> Tensor | None:
    if not serves(x, weight):
        return None
    outputs, width = weight.shape
    rows = x.numel() // width
    if width % 16 or not 0 < rows <= _MOST_ROWS or not weight.is_contiguous():
        return None
    assert x.shape[-1] == width
    x, out = x.contiguous(), x.new_empty((*x.shape[:-1], outputs))
    threads = torch.get_num_threads() if rows * outputs * width > _WORTH_THREADS else 1
    _library.matmul(x.data_ptr(), weight.data_ptr(), out.data_ptr(), rows, outputs, width, threads)
    return out


def linear_int8(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor | None:
    outputs, width = codes.shape
    if not serves(x, scale) or width % 16 or not (codes.is_contiguous() and scale.is_contiguous()):
        return None
    assert x.shape[-1] == width
    x, out, rows = x.contiguous(), x.new_empty((*x.shape[:-1], outputs)), x.numel() // width
    scratch = x.new_empty(min(rows, _INT8_ROWS) * (1 + width // 2) + 16)
    for first in range(0, rows, _INT8_ROWS):
        _library.matmul_int8(
            *(x.data_ptr() + 4 * first * width, codes.data_ptr(), scale.data_ptr()),
            *(out.data_ptr() + 4 * first * outputs, scratch.data_ptr()),
            *(min(rows - first, _INT8_ROWS), outputs, width, torch.get_num_threads()),
        )
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    if not serves(x, weight):
        return None
    x, out, width = x.contiguous(), x.new_empty(x.shape), weight.numel()
    _library.rms_norm(
        x.data_ptr(), weight.data_ptr(), out.data_ptr(), x.numel() // width, width, eps
    )
    return out


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    """`x * cos + x.roll(width // 2, -1) * sin` for one row of tokens."""
    rows, tokens, heads, width = x.shape
    if not serves(x, cos) or rows != 1 or x.stride()[2:] != (width, 1):
        return None
    out = x.new_empty(x.shape)
    pointers = x.data_ptr(), cos.data_ptr(), sin.data_ptr(), out.data_ptr()
    _library.rotate(*pointers, tokens, heads, width, x.stride(1))
    return out


def swiglu(x: Tensor) -> Tensor | None:
    if not serves(x) or x.shape[-1] % 16:
        return None
    x, out = x.contiguous(), x.new_empty((*x.shape[:-1], width := x.shape[-1] // 2))
    _library.swiglu(
        x.data_ptr(), out.data_ptr(), out.numel() // width, width, torch.get_num_threads()
    )
    return out


def paged_attention(paging: Paging) -> Callable[[int, Tensor, Tensor, Tensor], Tensor]:
    """An `Attend` over a full-precision cache. The caller has asked `serves`."""
    target, limit, _, tiles, pages, addresses = paging

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, (_, tokens, heads, width) = query.contiguous(), key.contiguous(), key.shape
        assert tokens == len(target) and value.stride()[2:] == (width, 1)
        assert query.dtype == key.dtype == value.dtype == torch.float32
        out = torch.empty_like(query)
        _library.attention(
            *(query.data_ptr(), key.data_ptr(), value.data_ptr(), out.data_ptr()),
            addresses.data_ptr() + 8 * layer * addresses.shape[1],
            *(target.data_ptr(), limit.data_ptr(), tiles.data_ptr(), pages.data_ptr()),
            *(tokens, len(tiles), heads, query.shape[2] // heads, width, value.stride(1)),
            torch.get_num_threads(),
        )
        return out

    return attend


def sample(tiles: Tensor, temperature: Tensor, top_p: Tensor, seed: Tensor) -> list[Tensor] | None:
    """The fields of a `Draw`, from logits [N, tiles, 128], which are overwritten."""
    if not serves(tiles, temperature, top_p):
        return None
    given = [x.contiguous() for x in (tiles, temperature, top_p, seed)]
    token, figures = seed.new_empty(len(tiles)), tiles.new_empty(3, len(tiles))
    pointers = (x.data_ptr() for x in (*given, token, figures))
    _library.sample(*pointers, *tiles.shape[:2], torch.get_num_threads())
    return [token, *figures]


def _load() -> bool:
    """Other threads wait here until it is checked. The check's own calls pass."""
    global _library, _settled
    with _loading:
        if _library is None:
            _library, compiler = False, shutil.which(os.environ.get("CC") or "cc")
            usable = compiler and _MOST_ROWS and sys.platform == "linux"
            if usable and not passes(
                "the C library", _CPU, lambda: _build_and_check(str(compiler))
            ):
                _library = False
            _settled = True
        return bool(_library)


def _build_and_check(compiler: str) -> None:
    global _library

    def write(path: Path) -> None:
        command = [
            compiler,
            *_FLAGS,
            *(str(x) for x in _SOURCES if x.suffix == ".c"),
            "-o",
            str(path),
            "-lm",
        ]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise OSError(done.stderr.strip() or f"{compiler} failed")

    made_by = compiler, _FLAGS, platform.libc_ver()  # a home folder may serve several machines
    digest = hashlib.sha256(repr([*made_by, *map(Path.read_bytes, _SOURCES)]).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mercury")
    library = ctypes.CDLL(str(made_once(folder / f"kernels-{digest[:16]}.so", write)))
    for name, (pointers, sizes) in _POINTERS_AND_SIZES.items():
        getattr(library, name).argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_long] * sizes
    library.rms_norm.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_long] * 2, ctypes.c_double]
    _library = library

    x, weight = torch.randn(135, 32, generator=torch.Generator().manual_seed(0)).split([7, 128])
    codes, ones, logits = (20 * weight).to(torch.int8), torch.ones(128), x @ weight.T
    drawn = sample(logits[:, None].clone(), ones[:7], ones[:7] / 1e9, torch.arange(7))
    assert drawn is not None
    for found, wanted in (
        (linear(x, weight), logits),
        (linear_int8(x, codes, ones), x @ codes.float().T),
        (rms_norm(x, x[0], 0.1), F.rms_norm(x, [32], x[0], 0.1)),
        (rotate(x[None, :, None], x, x), (x * x + x.roll(16, 1) * x)[None, :, None]),
        (swiglu(x), F.silu(x[:, :16]) * x[:, 16:]),
        (drawn[0], logits.argmax(1)),
        (drawn[3], logits.logsumexp(1)),
    ):
        assert found is not None
        require_close(found, wanted, torch.float32)
