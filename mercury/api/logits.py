"""The head's output for whole sequences, under a model's own attention pattern."""

import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.layout import predicting_indices
from mercury.engine.kv_cache.attention_metadata import attention_metadata
from mercury.engine.kv_cache.block_manager import BlockTable, CacheConfig, KVCache
from mercury.engine.kv_cache.quantisation import Precision
from mercury.engine.kv_cache.reference_attention import ReferenceAttention
from mercury.engine.kv_cache.spans import PassInput
from mercury.errors import MercuryError
from mercury.model.attention import Layout
from mercury.model.transformer import Transformer
from mercury.schema import ByteSize, NonNegative, check

_UNLIMITED = ByteSize(2**52)


@torch.no_grad()
def logits_of(
    model: Transformer,
    diffusion: DiffusionConfig,
    kv_cache: Precision,
    tokens: Tensor,
    sigma: float | Tensor | None,
) -> Tensor:
    """Return [B, T, vocabulary] for `tokens` [B, T], as `LanguageModel.logits` describes."""
    config, block_size = model.config, diffusion.clean_block_size
    if tokens.ndim != 2 or tokens.shape[1] > config.context_length:
        raise MercuryError(f"token_ids must be [B, T] with T at most {config.context_length}")
    reads_clean_stream = diffusion.attention != "full"
    reads_sigma = config.time_conditioning and not config.time_is_zero
    gives_scores = not reads_clean_stream and diffusion.objective.scores == "free"
    if sigma is None and not reads_clean_stream and (gives_scores or reads_sigma):
        raise MercuryError("this model's output depends on the noise level: give sigma")
    levels = _noise_levels(sigma, tokens)
    if reads_clean_stream and kv_cache != "full":
        parts = [_through_cache(model, kv_cache, block_size, row) for row in tokens]
        return model.head.logits(torch.cat(parts)).to(model.dtype)

    position = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape)
    zeros = torch.zeros_like(tokens)
    layout = Layout(
        document=zeros,
        position=position,
        block_start=position - position % block_size if reads_clean_stream else zeros,
        is_clean=torch.full_like(tokens, reads_clean_stream, dtype=torch.bool),
    )
    rows = predicting_indices(layout, torch.arange(tokens.numel(), device=tokens.device), diffusion)
    hidden = model(tokens, layout, levels, rows).unflatten(0, tokens.shape)
    logits = model.head.logits(hidden).to(model.dtype)
    if gives_scores:
        return diffusion.process(config.vocab_size).log_score(logits, tokens, levels)
    return logits


def _noise_levels(sigma: float | Tensor | None, tokens: Tensor) -> Tensor:
    """Return [B, T] from one noise level, or from one for each row."""
    levels = torch.as_tensor(0.0 if sigma is None else sigma).reshape(-1, 1).double()
    if len(levels) not in (1, len(tokens)):
        raise MercuryError(f"sigma has {len(levels)} entries for {len(tokens)} rows")
    check("sigma", levels.min().item(), NonNegative)
    return levels.to(tokens.device).expand(tokens.shape)


def _through_cache(
    model: Transformer, kv_cache: Precision, block_size: int, tokens: Tensor
) -> Tensor:
    """Return the hidden states [1, T, width] of `tokens` [T], read through a quantised cache."""
    cache = KVCache(model.config, CacheConfig(kv_cache, _UNLIMITED), tokens.device, model.dtype)
    pass_input = PassInput(
        tokens.cpu().numpy(), len(tokens), use_cache=False, clean_block_size=block_size
    )
    span = cache.reserve(BlockTable(), pass_input)
    assert span is not None
    cache.allocate()
    attend = ReferenceAttention(cache, attention_metadata(cache, [span]))
    return model(tokens[None], attend.layout, attend=attend)
