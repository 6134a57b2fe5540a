"""The C kernels as operations on tensors.

Activations are float32, whatever the dtype of the weights. A row's result has the same bits in any
batch and on any number of threads.

Each method lists a kernel's arguments in the order of a C struct, which a comment names.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mercury.kernels.native.library import Call, Library, RealRowCount
from mercury.kernels.native.packed import Packed, storage_of
from mercury.kernels.paging import Paging

# The dtypes in which a norm's weight, a bias or the KV cache may be stored.
FLOAT_DTYPES = (torch.float32, torch.bfloat16)
# Attention keeps one head of a page on each thread's stack, which limits the width of a head.
MAX_HEAD_WIDTH = 512

_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.int8: 2}  # vectors.h has this enum.
_WORD_BYTES = 4  # The matmul reads a weight as 32-bit words.
_WORDS_PER_CACHE_LINE = 16
_VOCAB_TILE = 128  # sampling.c has this constant.

# Below these amounts of work, one thread is done before a team could meet at a barrier.
_PARALLEL_WEIGHT_BYTES = 2**17
_PARALLEL_VALUES = 2**12
_PARALLEL_LOGITS = 2**15
# For a matrix with fewer values than this, calling the BLAS costs more than it can gain.
_SMALL_MATRIX = 2**18
# The floats of scratch memory in which attention keeps partial softmaxes, if threads split pages.
_ATTENTION_PARTIALS = 2**19

Interceptor = Callable[[Sequence[Call]], Sequence[Call]]


class _ThreadState(threading.local):
    interceptor: Interceptor | None = None


_THREAD = _ThreadState()


@contextlib.contextmanager
def intercepted(interceptor: Interceptor) -> Iterator[None]:
    """Within the block, this thread's kernel calls pass through `interceptor` before they run."""
    _THREAD.interceptor = interceptor
    try:
        yield
    finally:
        _THREAD.interceptor = None


class Kernels:
    """The operations of one build of the C library.

    `left_to_blas` has the dtypes in which PyTorch's BLAS is faster for large matrices.
    """

    def __init__(self, library: Library) -> None:
        self.library = library
        self.left_to_blas: frozenset[torch.dtype] = frozenset()

    def reads(self, weight: Tensor) -> bool:
        """Return whether the kernels can read this weight, whose rows must be whole words."""
        if isinstance(weight, Packed):
            return weight.panel_rows == self.library.panel_rows
        has_whole_words = weight.shape[-1] * weight.element_size() % _WORD_BYTES == 0
        return weight.dtype in _DTYPE_CODES and has_whole_words and weight.is_contiguous()

    def multiplies(self, weight: Tensor) -> bool:
        """Return whether `linear` and `pack` take this weight, and are the faster choice for it."""
        if weight.dtype in self.left_to_blas and weight.shape[-2:].numel() >= _SMALL_MATRIX:
            # The BLAS would have to unpack a packed weight for every product.
            return isinstance(weight, Packed) and self.reads(weight)
        return self.reads(weight)

    def pack(self, weight: Tensor) -> Packed:
        """Pack `weight` [..., outputs, inputs] in place. From then on, use only the result."""
        num_experts = weight.shape[:-2].numel()
        arguments = (num_experts, *_weight_fields(weight, None))  # struct Pack
        self._launch(Call("pack", True, arguments))
        return Packed(weight, self.library.panel_rows)

    def linear(
        self, x: Tensor, weight: Tensor, scale: Tensor | None = None, counts: Tensor | None = None
    ) -> Tensor:
        """Return `x @ weight.T`. An int8 `weight` [outputs, inputs] has a `scale` [outputs].

        With `counts` [experts], `weight` and `scale` have a first dimension of experts. The rows of
        `x` are then sorted by expert, and `counts` says how many each expert has.
        """
        *expert_dims, outputs, inputs = weight.shape
        assert x.shape[-1] == inputs
        assert expert_dims == ([] if counts is None else [len(counts)])
        num_experts = expert_dims[0] if expert_dims else 1
        x = x.contiguous()
        rows = x.numel() // inputs
        # Sorting by expert mixes padding in with the real rows, so it cannot be skipped there.
        real_rows = rows if expert_dims else RealRowCount(rows)
        out = x.new_empty((*x.shape[:-1], outputs))

        calls = []
        dtype = weight.dtype
        prepared = x
        stride = inputs
        if dtype != torch.float32:
            # The activations are converted first: see `Prepare` in matmul.c. Each row starts on a
            # cache line, and has at least one spare word, in which int8 keeps the row's scale.
            words = inputs // 2 if dtype == torch.int8 else inputs
            stride = (words // _WORDS_PER_CACHE_LINE + 1) * _WORDS_PER_CACHE_LINE
            prepared = x.new_empty(rows, stride)
            prepare = (x, prepared, _DTYPE_CODES[dtype], real_rows, inputs, stride)
            calls.append(Call("prepare_activations", x.numel() > _PARALLEL_VALUES, prepare))
        sizes = (rows, real_rows, stride, num_experts)
        arguments = (
            prepared,
            out,
            counts,
            *sizes,
            *_weight_fields(weight, scale),
        )  # struct Product
        parallel = rows * outputs * inputs * weight.element_size() > _PARALLEL_WEIGHT_BYTES
        calls.append(Call("product", parallel, arguments))
        self._launch(*calls)
        return out

    def lookup(self, weight: Tensor, scale: Tensor | None, ids: Tensor) -> Tensor:
        """Return `weight[ids]` as float32, for int64 `ids`."""
        ids = ids.contiguous()
        out = ids.new_empty((*ids.shape, weight.shape[1]), dtype=torch.float32)
        arguments = (ids, out, ids.numel(), *_weight_fields(weight, scale))  # struct Lookup
        self._launch(Call("lookup", out.numel() > _PARALLEL_VALUES, arguments))
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Return `x + y`. `y` is float32 or bfloat16, and has the shape of `x` or of one row."""
        x = x.contiguous()
        y = y.contiguous()
        width = x.shape[-1]
        assert y.shape in (x.shape, (width,))
        rows = x.numel() // width
        y_stride = width if y.shape == x.shape else 0
        out = x.new_empty(x.shape)
        arguments = (x, y, out, _DTYPE_CODES[y.dtype], rows, width, y_stride)  # struct Sum
        self._launch(Call("add", x.numel() > _PARALLEL_VALUES, arguments))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalise the last dimension of `x`. `weight` is float32 or bfloat16."""
        x, layout = _head_layout(x)
        assert weight.shape == x.shape[-1:]
        out = x.new_empty(x.shape)
        weight_dtype = _DTYPE_CODES[weight.dtype]
        arguments = (x, weight.contiguous(), out, weight_dtype, *layout, float(eps))  # struct Norm
        self._launch(Call("rms_norm", x.numel() > _PARALLEL_VALUES, arguments))
        return out

    def rope_table(self, position: Tensor, frequency: Tensor, gain: float) -> Tensor:
        """Return `gain` times the cosine and the sine of each RoPE angle, as [..., 2, pairs].

        An angle is an int64 `position` [...] times a `frequency` [pairs].
        """
        position = position.contiguous()
        pairs = len(frequency)
        out = frequency.new_empty((*position.shape, 2, pairs))
        arguments = (
            position,
            frequency,
            out,
            position.numel(),
            pairs,
            float(gain),
        )  # struct Angles
        self._launch(Call("rope_table", position.numel() > 1, arguments))
        return out

    def rotate(self, x: Tensor, table: Tensor) -> Tensor:
        """Apply RoPE to `x` [B, T, heads, width], given a `rope_table` [B, T, 2, pairs]."""
        assert x.ndim == 4 and x.shape[:2] == table.shape[:2]
        x, layout = _head_layout(x)
        out = x.new_empty(x.shape)
        arguments = (x, table, out, *layout, table.shape[-1])  # struct Rotation
        self._launch(Call("rotate", x.numel() > _PARALLEL_VALUES, arguments))
        return out

    def swiglu(self, x: Tensor) -> Tensor:
        """Return `silu(gate) * value`, where a row of `x` holds the gates and then the values."""
        x = x.contiguous()
        width = x.shape[-1] // 2
        out = x.new_empty((*x.shape[:-1], width))
        arguments = (x, out, out.numel() // width, width)  # struct Gate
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
        """Store `key` and `value` in the KV cache, and return attention's output [1, T, heads, D].

        `query` is [1, T, heads, D], and `key` and `value` are [1, T, kv_heads, D]. The cache holds
        `dtype`, and has no quantised page. `paging.tiles` has one query tile for each sequence.
        """
        assert query.dtype == torch.float32
        out = query.new_empty(query.shape)
        partials = query.new_empty(_ATTENTION_PARTIALS)
        fields = _attention_fields(paging, dtype, layer, key, value, query, out, partials)
        self._launch(Call("attention", True, fields))
        return out

    def write_cache(
        self, paging: Paging, dtype: torch.dtype, layer: int, key: Tensor, value: Tensor
    ) -> None:
        """Store `key` and `value` as `paged_attention` does, and attend to nothing."""
        fields = _attention_fields(paging, dtype, layer, key, value)
        self._launch(Call("write_cache", key.numel() > _PARALLEL_VALUES, fields))

    def sample(
        self, logits: Tensor, temperature: Tensor, top_p: Tensor, seed: Tensor, banned: int | None
    ) -> dict[str, Tensor]:
        """Draw a token from each row of `logits` [N, V], and return the fields of a `Draw`.

        V must be a whole number of vocab tiles, and `logits` are overwritten.
        """
        rows, vocab_size = logits.shape
        token = seed.new_empty(rows)
        confidence = logits.new_empty(rows)
        entropy = logits.new_empty(rows)
        log_normaliser = logits.new_empty(rows)
        arguments = (  # struct Sampling
            logits.contiguous(),
            temperature.contiguous(),
            top_p.contiguous(),
            seed.contiguous(),
            token,
            confidence,
            entropy,
            log_normaliser,
            rows,
            vocab_size // _VOCAB_TILE,
            -1 if banned is None else banned,
        )
        self._launch(Call("sample", rows > 1 and rows * vocab_size > _PARALLEL_LOGITS, arguments))
        return {
            "token": token,
            "confidence": confidence,
            "entropy": entropy,
            "log_normaliser": log_normaliser,
        }

    def _launch(self, *calls: Call) -> None:
        interceptor = _THREAD.interceptor
        self.library.run(self.library.encode(interceptor(calls) if interceptor else calls))


def _attention_fields(
    paging: Paging,
    dtype: torch.dtype,
    layer: int,
    key: Tensor,
    value: Tensor,
    query: Tensor | None = None,
    out: Tensor | None = None,
    partials: Tensor | None = None,
) -> tuple[Tensor | int | None, ...]:
    """Return the fields of the struct `Attention` in attention.c."""
    value, layout = _head_layout(value)
    assert layout.tokens == len(paging.slot_mapping) and layout.width <= MAX_HEAD_WIDTH
    assert key.dtype == value.dtype == torch.float32
    return (
        None if query is None else query.contiguous(),
        key.contiguous(),
        value,
        out,
        paging.addresses[layer],
        paging.slot_mapping,
        paging.visible_end,
        paging.tree_mask,
        paging.pages,
        paging.tiles,
        partials,
        _ATTENTION_PARTIALS,
        layout.tokens,
        len(paging.tiles),
        layout.heads,
        1 if query is None else query.shape[2] // layout.heads,
        layout.width,
        layout.token_stride,
        _DTYPE_CODES[dtype],
    )


def _weight_fields(weight: Tensor, scale: Tensor | None) -> tuple[Tensor | int | None, ...]:
    """Return the fields of the struct `Weight` in matmul.c."""
    if scale is not None and not (scale.dtype == torch.float32 and scale.is_contiguous()):
        scale = scale.float().contiguous()
    outputs, inputs = weight.shape[-2:]
    words = inputs * weight.element_size() // _WORD_BYTES
    is_packed = isinstance(weight, Packed)
    return storage_of(weight), scale, _DTYPE_CODES[weight.dtype], is_packed, outputs, words


class _HeadLayout(NamedTuple):
    """How a tensor [tokens, heads, width] lies in memory, in the order of the C structs' fields."""

    tokens: int
    heads: int
    width: int
    token_stride: int


def _head_layout(x: Tensor) -> tuple[Tensor, _HeadLayout]:
    """Return `x` in memory that C can read, and its layout.

    `x` is [B, T, heads, width], or any other shape [..., width] that counts as one head. Heads that
    are a slice of a fused projection are not copied, if B is 1.
    """
    width = x.shape[-1]
    if x.ndim != 4:
        return x.contiguous(), _HeadLayout(x.numel() // width, 1, width, width)
    batch_size, tokens, heads, _ = x.shape
    if batch_size == 1 and x.stride()[2:] == (width, 1):
        return x, _HeadLayout(tokens, heads, width, x.stride(1))
    return x.contiguous(), _HeadLayout(batch_size * tokens, heads, width, heads * width)
