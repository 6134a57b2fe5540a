"""The C kernels as operations on tensors.

Activations are float32, whatever the weights are stored as. Every result for a row has the same
bits in any batch and on any number of threads.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from mercury.kernels.native.library import Call, Library, RealRowCount
from mercury.kernels.native.packed import Packed, storage_of
from mercury.kernels.paging import Paging

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.int8: 2}  # as in vectors.h
FLOAT_DTYPES = (torch.float32, torch.bfloat16)  # of norms, biases and the cache
MAX_HEAD_WIDTH = 512  # attention keeps a page on each thread's stack

# Below these amounts of work, one thread is done sooner than a team has met at a barrier.
_PARALLEL_WEIGHT_BYTES = 2**17
_PARALLEL_VALUES = 2**12
_SMALL_MATRIX = 2**18  # values; for fewer, calling the BLAS costs more than it can gain
_ATTENTION_PARTIALS = 2**19  # floats of room for attention that is shared out by pages

Interceptor = Callable[[Sequence[Call]], Sequence[Call]]


class _Intercepting(threading.local):
    interceptor: Interceptor | None = None


_THREAD = _Intercepting()


@contextlib.contextmanager
def intercepted(interceptor: Interceptor) -> Iterator[None]:
    """Within the block, this thread's kernel calls pass through `interceptor` before they run."""
    _THREAD.interceptor = interceptor
    try:
        yield
    finally:
        _THREAD.interceptor = None


class Kernels:
    """The operations of one build of the C library."""

    def __init__(self, library: Library) -> None:
        self.library = library
        # The dtypes in which PyTorch's BLAS is the faster at large matrices. See `blas.py`.
        self.left_to_blas: frozenset[torch.dtype] = frozenset()

    def reads(self, weight: Tensor) -> bool:
        """Whether `lookup` takes this weight: its rows must be whole 32-bit words."""
        if isinstance(weight, Packed):
            return weight.panel_rows == self.library.panel_rows
        whole_words = weight.shape[-1] * weight.element_size() % 4 == 0
        return weight.dtype in DTYPES and whole_words and weight.is_contiguous()

    def multiplies(self, weight: Tensor) -> bool:
        """Whether `linear` and `pack` take this weight, and are the faster choice for it."""
        if weight.dtype in self.left_to_blas and weight.shape[-2:].numel() >= _SMALL_MATRIX:
            return isinstance(weight, Packed) and self.reads(weight)
        return self.reads(weight)

    def pack(self, weight: Tensor) -> Packed:
        """Reorder `weight` [..., outputs, inputs] in place. Only the result is then meaningful."""
        self._launch(Call("pack", True, (weight.shape[:-2].numel(), *_fields(weight, None))))
        return Packed(weight, self.library.panel_rows)

    def linear(
        self, x: Tensor, weight: Tensor, scale: Tensor | None = None, counts: Tensor | None = None
    ) -> Tensor:
        """`x @ weight.T`, where an int8 `weight` [outputs, inputs] has a `scale` [outputs].

        With `counts` [experts], weight and scale have a first dimension of experts, and the first
        `counts[0]` rows of `x` go to the first.
        """
        *experts, outputs, inputs = weight.shape
        assert x.shape[-1] == inputs and experts == ([] if counts is None else [len(counts)])
        x, rows = x.contiguous(), x.numel() // inputs
        out, real_rows = (
            x.new_empty((*x.shape[:-1], outputs)),
            rows if experts else RealRowCount(rows),
        )
        calls, stride, dtype = [], inputs, weight.dtype
        if dtype != torch.float32:
            # Rows start on cache lines, and an int8 product's have room for their scale.
            stride = (inputs // 2 if dtype == torch.int8 else inputs) // 16 * 16 + 16
            given, x = x, x.new_empty(rows, stride)
            arguments = given, x, DTYPES[dtype], real_rows, inputs, stride
            calls.append(Call("prepare_activations", given.numel() > _PARALLEL_VALUES, arguments))
        sizes = rows, real_rows, stride, sum(experts) or 1
        parallel = rows * outputs * inputs * weight.element_size() > _PARALLEL_WEIGHT_BYTES
        product = Call("product", parallel, (x, out, counts, *sizes, *_fields(weight, scale)))
        self._launch(*calls, product)
        return out

    def lookup(self, weight: Tensor, scale: Tensor | None, ids: Tensor) -> Tensor:
        """`weight[ids]` as float32, for int64 `ids`."""
        ids = ids.contiguous()
        out = ids.new_empty((*ids.shape, weight.shape[1]), dtype=torch.float32)
        arguments = ids, out, ids.numel(), *_fields(weight, scale)
        self._launch(Call("lookup", out.numel() > _PARALLEL_VALUES, arguments))
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """`x + y`, where `y` is float32 or bfloat16, and has the shape of `x` or of one row."""
        x, y, width = x.contiguous(), y.contiguous(), x.shape[-1]
        assert y.shape in (x.shape, (width,))
        out, stride = x.new_empty(x.shape), width if y.shape == x.shape else 0
        arguments = x, y, out, DTYPES[y.dtype], x.numel() // width, width, stride
        self._launch(Call("add", x.numel() > _PARALLEL_VALUES, arguments))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalise the last dimension of `x`. `weight` is float32 or bfloat16."""
        x, layout = _as_heads(x)
        assert weight.shape == x.shape[-1:]
        out = x.new_empty(x.shape)
        arguments = x, weight.contiguous(), out, DTYPES[weight.dtype], *layout, float(eps)
        self._launch(Call("rms_norm", x.numel() > _PARALLEL_VALUES, arguments))
        return out

    def rope_table(self, position: Tensor, frequency: Tensor, gain: float) -> Tensor:
        """[..., 2, pairs]: the cosine and the sine of int64 `position` [...] at each frequency."""
        position, pairs = position.contiguous(), len(frequency)
        out = frequency.new_empty((*position.shape, 2, pairs))
        arguments = position, frequency, out, position.numel(), pairs, float(gain)
        self._launch(Call("rope_table", position.numel() > 1, arguments))
        return out

    def rotate(self, x: Tensor, table: Tensor) -> Tensor:
        """RoPE on `x` [B, T, heads, width], by a `rope_table` [B, T, 2, pairs]."""
        assert x.ndim == 4 and x.shape[:2] == table.shape[:2]
        x, layout = _as_heads(x)
        out = x.new_empty(x.shape)
        arguments = x, table, out, *layout, table.shape[-1]
        self._launch(Call("rotate", x.numel() > _PARALLEL_VALUES, arguments))
        return out

    def swiglu(self, x: Tensor) -> Tensor:
        """`silu(gate) * value`, where a row of `x` is the gates and then the values."""
        x, width = x.contiguous(), x.shape[-1] // 2
        out = x.new_empty((*x.shape[:-1], width))
        arguments = x, out, out.numel() // width, width
        self._launch(Call("swiglu", x.numel() > _PARALLEL_VALUES, arguments))
        return out

    def paged_attention(
        self,
        paging: Paging,
        dtype: torch.dtype,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        """Store `key` and `value` [1, T, kv_heads, D] in pages of `dtype`, and attend to the pages.

        `paging.tiles` must have one tile for each sequence.
        """
        query, key = query.contiguous(), key.contiguous()
        value, (tokens, heads, width, value_stride) = _as_heads(value)
        assert tokens == len(paging.slot_mapping) and width <= MAX_HEAD_WIDTH
        assert query.dtype == key.dtype == value.dtype == torch.float32
        out, partials = query.new_empty(query.shape), query.new_empty(_ATTENTION_PARTIALS)
        tables = (
            paging.addresses[layer],
            paging.slot_mapping,
            paging.visible_end,
            paging.pages,
            paging.tiles,
        )
        sizes = len(partials), tokens, len(paging.tiles), heads, query.shape[2] // heads, width
        arguments = query, key, value, out, *tables, partials, *sizes, value_stride, DTYPES[dtype]
        self._launch(Call("attention", True, arguments))
        return out

    def sample(
        self, logits: Tensor, temperature: Tensor, top_p: Tensor, seed: Tensor, banned: int | None
    ) -> list[Tensor]:
        """The fields of a `Draw` from `logits` [N, V], which are overwritten. 128 divides V."""
        rows, size = logits.shape
        given = [x.contiguous() for x in (logits, temperature, top_p, seed)]
        found = [seed.new_empty(rows), *(logits.new_empty(rows) for _ in range(3))]
        sizes = [rows, size // 128, -1 if banned is None else banned]
        arguments: list[Tensor | int] = [*given, *found, *sizes]
        self._launch(Call("sample", rows > 1 and rows * size > 8 * _PARALLEL_VALUES, arguments))
        return found

    def _launch(self, *calls: Call) -> None:
        interceptor = _THREAD.interceptor
        self.library.run(self.library.encode(interceptor(calls) if interceptor else calls))


def _fields(weight: Tensor, scale: Tensor | None) -> tuple[Tensor | int | None, ...]:
    """The arguments that describe a weight to C: the fields of `Weight` in matmul.c."""
    if scale is not None and not (scale.dtype == torch.float32 and scale.is_contiguous()):
        scale = scale.float().contiguous()
    outputs, inputs = weight.shape[-2:]
    layout = isinstance(weight, Packed), outputs, inputs * weight.element_size() // 4
    return storage_of(weight), scale, DTYPES[weight.dtype], *layout


def _as_heads(x: Tensor) -> tuple[Tensor, tuple[int, int, int, int]]:
    """`x`, with its count of tokens, its heads, their width, and the stride between its tokens.

    Heads [1, T, heads, width] that are cut from a fused projection are read where they lie.
    """
    width = x.shape[-1]
    if x.ndim != 4:
        return x.contiguous(), (x.numel() // width, 1, width, width)
    rows, tokens, heads, _ = x.shape
    if rows == 1 and x.stride()[2:] == (width, 1):
        return x, (tokens, heads, width, x.stride(1))
    return x.contiguous(), (rows * tokens, heads, width, heads * width)
