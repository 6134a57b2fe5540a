"""The head's output for whole sequences, under a model's own attention pattern."""

import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.layout import predicting_rows
from mercury.engine.kv_cache.block_manager import CacheConfig, Feed, KVCache, Table
from mercury.engine.kv_cache.quantisation import Precision
from mercury.engine.kv_cache.reference_attention import CachedAttention
from mercury.errors import MercuryError
from mercury.model.attention import Layout
from mercury.model.transformer import Transformer
from mercury.schema import ByteSize, NonNegative, check


@torch.no_grad()
def logits_of(
    model: Transformer,
    diffusion: DiffusionConfig,
    kv_cache: Precision,
    tokens: Tensor,
    sigma: float | Tensor | None,
) -> Tensor:
    config, block_size = model.config, diffusion.clean_block_size
    if tokens.ndim != 2 or tokens.shape[1] > config.context_length:
        raise MercuryError(f"token_ids must be [B, T] with T at most {config.context_length}")
    causal = not diffusion.objective.whole_sequence
    timed = config.time_conditioning and not config.time_is_zero
    scores = not causal and diffusion.objective.scores == "free"
    if sigma is None and not causal and (scores or timed):
        raise MercuryError("this model's output depends on the noise level: give sigma")
    levels = torch.as_tensor(0.0 if sigma is None else sigma).reshape(-1, 1).double()
    if len(levels) not in (1, len(tokens)):
        raise MercuryError(f"sigma has {len(levels)} entries for {len(tokens)} rows")
    check("sigma", levels.min().item(), NonNegative)
    levels = levels.to(tokens.device).expand(tokens.shape)
    if causal and kv_cache != "full":
        parts = [_through_cache(model, kv_cache, block_size, row) for row in tokens]
        return model.head.logits(torch.cat(parts)).to(model.dtype)
    position = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape)
    block = position - position % block_size
    clean = torch.full_like(tokens, causal, dtype=torch.bool)
    layout = Layout(torch.zeros_like(tokens), position, block * causal, clean)
    rows = predicting_rows(layout, torch.arange(tokens.numel(), device=tokens.device), diffusion)
    hidden = model(tokens, layout, levels, rows).unflatten(0, tokens.shape)
    logits = model.head.logits(hidden).to(model.dtype)
    if scores:
        return diffusion.process(config.vocab_size).log_score(logits, tokens, levels)
    return logits


def _through_cache(model: Transformer, kv_cache: Precision, block: int, tokens: Tensor) -> Tensor:
    unlimited = CacheConfig(kv_cache, ByteSize(2**52))
    cache = KVCache(model.config, unlimited, tokens.device, model.dtype)
    span = cache.reserve(Table(), Feed(tokens.cpu().numpy(), len(tokens), False, block))
    assert span is not None
    cache.place()
    attend = CachedAttention(cache, [span])
    return model(tokens[None], attend.layout, attend=attend)
