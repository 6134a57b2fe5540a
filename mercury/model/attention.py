"""Self-attention, and the rule that says which tokens attend to which.

A row of a batch holds two streams: clean tokens, and noisy copies of some of them. A `Layout` says
where each token belongs, and `sees` derives the attention mask from it. `docs/concepts.md` has a
picture.

`SelfAttention` computes queries, keys and values, and hands them to an `Attend` function, which
owns the mask and any KV cache. `uncached_attention` makes the one for training and scoring, and
the engine makes those for decoding. The engine's attention kernels never build a mask: they are
given the range of keys that each query sees, and are checked against the mask that `sees` gives.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mercury.kernels import flex
from mercury.kernels.attention import QUERY_TILE, tiled_attention, tiles_of
from mercury.kernels.checks import require_close
from mercury.kernels.dispatch import trusted
from mercury.model.config import LayerSpec, ModelConfig
from mercury.model.lora import dense_projection
from mercury.model.norm import Norm, unit_rms
from mercury.model.rope import Rotate

# attend(layer_index, query, key, value) returns [B, T, heads, head_width]. The query has that shape
# too, and the key and the value are [B, T, kv_heads, head_width].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

PADDING = -1  # This is the `document` of a padding token.

_GPU_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# A shorter row has too few tiles for skipping some to pay. Without gradients there are fewer
# passes to repay the compiling, and the reason is rather that a dense mask grows too large.
_MIN_LENGTH_FOR_FLEX = 512
_MIN_LENGTH_FOR_FLEX_WITHOUT_GRAD = 2048
_ROWS_TO_CHECK = 2
_LENGTH_TO_CHECK = 1024


class Layout(NamedTuple):
    """Where each token of a batch belongs. Every field is [B, T]."""

    # The index of the token's document, of which a row may hold several.
    document: Tensor
    # Its position in the document, which RoPE reads. A noisy token has that of its clean copy.
    position: Tensor
    # The first position of its block. A token that is read causally is a block of its own.
    block_start: Tensor
    # Whether it is in the clean stream or in the noisy one.
    is_clean: Tensor

    def indexed(self, index: Any) -> "Layout":
        """Return the layout whose fields are `field[index]`."""
        return Layout(*(field[index] for field in self))


def sees(query: Layout, key: Layout, window: int | None = None) -> Tensor:
    """Return whether each query token attends to each key token. The fields are broadcast.

    A token sees only tokens of its own document, and of those:

    1. every clean token whose block starts before its own block does, and
    2. every token of its own block that is in its own stream, itself included.

    So no token sees a noisy token outside its block, and a noisy token does not see the clean copy
    of its block, which holds the answer. Since a clean token never sees a noisy one, its keys and
    values do not change while a block is denoised, and the KV cache is exact.

    The blocks alone decide the pattern:

        causal          each clean token is a block of its own, so 1 and 2 give the lower triangle
        block-causal    clean tokens are grouped in blocks, and see the whole of theirs by 2
        a noisy block   it sees the clean tokens before it by 1, and itself in both directions by 2
        full attention  the whole document is one noisy block

    A sliding `window` limits 1 to the `window` - 1 tokens before the query's block. Under causal
    attention that is the usual window, and a noisy block has one window for all its tokens.

    Padding is a document of its own, and every token sees itself, so no softmax is empty.
    """
    is_earlier_and_clean = key.is_clean & (key.block_start < query.block_start)
    if window is not None:
        is_earlier_and_clean = is_earlier_and_clean & (key.position > query.block_start - window)
    in_same_block = (key.is_clean == query.is_clean) & (key.block_start == query.block_start)
    return (key.document == query.document) & (is_earlier_and_clean | in_same_block)


def visible(query: Layout, key: Layout, window: int | None = None) -> Tensor:
    """Return the boolean mask [B, Tq, Tk] of `sees`, for layouts of [B, Tq] and [B, Tk] tokens."""
    queries = Layout(*(field[:, :, None] for field in query))
    keys = Layout(*(field[:, None, :] for field in key))
    return sees(queries, keys, window)


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a boolean `mask` [B, Tq, Tk] as a bias [B, 1, Tq, Tk] of zero and -inf.

    Given the boolean mask, PyTorch's attention would make this conversion again in every layer.
    """
    return torch.where(mask, 0.0, -torch.inf).to(dtype)[:, None]


class SelfAttention(nn.Module):
    """Grouped-query self-attention, with one fused projection for queries, keys and values."""

    def __init__(self, config: ModelConfig, spec: LayerSpec, layer_index: int) -> None:
        super().__init__()
        self.layer_index = layer_index
        self.projected_heads = spec.projected_heads
        self.value_eps = config.norm_eps if config.value_norm else None
        # Every `Attend` divides by sqrt(head_width), which this factor undoes.
        self.query_gain = None if config.scales_attention else spec.head_width**0.5
        qkv_width = sum(spec.projected_heads) * spec.head_width
        query_width = spec.heads * spec.head_width
        self.qkv = dense_projection(config, config.width, qkv_width, config.qkv_bias)
        self.out = dense_projection(config, query_width, config.width, config.out_bias)
        self.query_norm = Norm(config, spec.head_width) if config.qk_norm else nn.Identity()
        self.key_norm = Norm(config, spec.head_width) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rotate: Rotate, attend: Attend, noisy: Tensor | None) -> Tensor:
        """Return [B, T, width] for `x`. A drafter adapter acts where `noisy` [B, T, 1] holds."""
        query, key, value = self._heads(x, noisy)
        query = rotate.query(self.query_norm(query))
        if self.query_gain is not None:
            query = query * self.query_gain
        key = rotate.key(self.key_norm(key))
        attended = attend(self.layer_index, query, key, value)
        return self.out(attended.flatten(-2), noisy=noisy)

    def key_and_value(self, x: Tensor, rotate: Rotate) -> tuple[Tensor, Tensor]:
        """Return the keys and values of `x`, as `Attend` takes them, for rows with no query."""
        _, key, value = self._heads(x, None)
        return rotate.key(self.key_norm(key)), value

    def _heads(self, x: Tensor, noisy: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.qkv(x, noisy=noisy).unflatten(-1, (sum(self.projected_heads), -1))
        query, *others = heads.split(self.projected_heads, -2)
        key, value = others[0], others[-1]
        return query, key, value if self.value_eps is None else unit_rms(value, self.value_eps)


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Return softmax(query key^T / sqrt(head_width) + bias) value, as [B, Tq, heads, head_width].

    The tensors are laid out as for `Attend`, and `bias` comes from `as_bias`.
    """
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    queries_per_key = query.shape[1] // key.shape[1]
    # The CUDA kernel that takes a mask does not take grouped heads.
    if query.is_cuda and queries_per_key > 1:
        key = key.repeat_interleave(queries_per_key, 1)
        value = value.repeat_interleave(queries_per_key, 1)
    with _without_cudnn(query):
        out = F.scaled_dot_product_attention(query, key, value, bias, enable_gqa=not query.is_cuda)
    return out.transpose(1, 2)


def unmasked_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> Tensor:
    """Return full or causal attention, laid out as for `Attend`. It can be flash attention."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    with _without_cudnn(query):
        out = F.scaled_dot_product_attention(
            query, key, value, is_causal=is_causal, enable_gqa=True
        )
    return out.transpose(1, 2)


def _without_cudnn(query: Tensor) -> contextlib.AbstractContextManager[Any]:
    """On an H100 PyTorch prefers cuDNN, which takes about a second to plan for each new shape."""
    return sdpa_kernel(_GPU_BACKENDS) if query.is_cuda else contextlib.nullcontext()


def uncached_attention(
    layout: Layout, dtype: torch.dtype, config: ModelConfig | None = None
) -> Attend:
    """Return the `Attend` for attention among the tokens of a batch, with no KV cache.

    Long rows skip the tiles of the mask that are wholly hidden. On a GPU that is FlexAttention,
    which is used once it has passed a check with the heads of `config`.
    """
    if config is None or config.sliding_window is None:
        return _attention_within(None, layout, dtype, config)
    windows = [spec.window for spec in config.layer_specs]
    attends = {x: _attention_within(x, layout, dtype, config) for x in dict.fromkeys(windows)}

    def attend(layer_index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attends[windows[layer_index]](layer_index, query, key, value)

    return attend


def _attention_within(
    window: int | None, layout: Layout, dtype: torch.dtype, config: ModelConfig | None
) -> Attend:
    """Return `uncached_attention` for the layers that have this `window`."""
    length = layout.is_clean.shape[1]
    is_training = torch.is_grad_enabled()
    min_length = _MIN_LENGTH_FOR_FLEX if is_training else _MIN_LENGTH_FOR_FLEX_WITHOUT_GRAD
    if config is not None and layout.is_clean.is_cuda and length >= min_length:
        flex_dtype = dtype
        if torch.is_autocast_enabled("cuda"):
            flex_dtype = torch.get_autocast_dtype("cuda")
        specs = [spec for spec in config.layer_specs if spec.window == window]
        if all(_flex_is_trusted(layout, flex_dtype, spec) for spec in specs):
            return block_sparse_attention(layout, flex_dtype, window)

    bias = as_bias(visible(layout, layout, window), dtype)
    use_tiles = bias.is_cpu and length > 2 * QUERY_TILE and not torch.is_autocast_enabled("cpu")
    tiles = tiles_of(bias) if use_tiles else None

    def attend(layer_index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if tiles is None or torch.compiler.is_compiling():
            return attention(query, key, value, bias)
        return tiled_attention(query, key, value, tiles)

    return attend


def block_sparse_attention(layout: Layout, dtype: torch.dtype, window: int | None = None) -> Attend:
    """Return an `Attend` that uses FlexAttention, which skips the tiles that `sees` hides."""

    def mask_mod(row: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        return sees(layout.indexed((row, query_index)), layout.indexed((row, key_index)), window)

    def mask_of(queries: slice) -> Tensor:
        return visible(layout.indexed((slice(None), queries)), layout, window)

    mask = flex.block_mask(mask_mod, mask_of, *layout.is_clean.shape)

    def attend(layer_index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.transpose(1, 2).to(dtype) for x in (query, key, value))
        return flex.attention(query, key, value, mask).transpose(1, 2)

    return attend


def _flex_is_trusted(layout: Layout, dtype: torch.dtype, spec: LayerSpec) -> bool:
    # Each shape of heads is compiled into a kernel of its own, so each is checked once.
    variant = dtype, spec.heads, spec.kv_heads, spec.head_width, spec.window
    check = functools.partial(_check_flex, layout, dtype, spec)
    return trusted("block-sparse attention", layout.is_clean.device, variant, check)


@torch.inference_mode(False)
@torch.enable_grad()
def _check_flex(layout: Layout, dtype: torch.dtype, spec: LayerSpec) -> None:
    """Raise unless FlexAttention matches `attention` in value and gradient, on random heads."""
    layout = Layout(*(field[:_ROWS_TO_CHECK, :_LENGTH_TO_CHECK].clone() for field in layout))
    shape = *layout.is_clean.shape, sum(spec.qkv_heads), spec.head_width
    heads = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    heads = heads.to(layout.is_clean.device, dtype).requires_grad_()
    query, key, value = heads.split(spec.qkv_heads, 2)
    actual = block_sparse_attention(layout, dtype, spec.window)(0, query, key, value)
    expected = attention(query, key, value, as_bias(visible(layout, layout, spec.window), dtype))
    require_close(actual, expected, dtype)
    (actual_grad,) = torch.autograd.grad(actual.square().sum(), heads)
    (expected_grad,) = torch.autograd.grad(expected.square().sum(), heads)
    require_close(actual_grad, expected_grad, dtype)
