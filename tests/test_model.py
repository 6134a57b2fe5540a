"""The backbone against transformers, and its cache against no cache."""

import pytest
import torch
import torch.nn.functional as F
from helpers import diffusion_config, document, language_model, random_model

from mercury.diffusion.layout import Row, make_batch
from mercury.engine.kv_cache.attention_metadata import attention_metadata
from mercury.engine.kv_cache.block_manager import BlockTable, CacheConfig, KVCache
from mercury.engine.kv_cache.reference_attention import ReferenceAttention
from mercury.engine.kv_cache.spans import PassInput
from mercury.kernels.norm import rms_norm


def test_the_clean_stream_is_a_qwen3():
    from transformers import Qwen3Config, Qwen3ForCausalLM

    model = random_model()
    theirs = Qwen3ForCausalLM(
        Qwen3Config(
            vocab_size=24,
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=8,
        )
    )
    weights = {"model.embed_tokens": model.embedding, "lm_head": model.head.weight}
    weights["model.norm"] = model.norm.weight
    for index, layer in enumerate(model.layers):
        attention, mlp = layer.attention.body, layer.mlp.body
        names = [f"self_attn.{n}" for n in "q_proj k_proj v_proj o_proj q_norm k_norm".split()]
        names += "mlp.gate_proj mlp.up_proj mlp.down_proj".split()
        names += ["input_layernorm", "post_attention_layernorm"]
        tensors = [*attention.qkv.weight.split([32, 16, 16]), attention.out.weight]
        tensors += [attention.query_norm.weight, attention.key_norm.weight]
        tensors += [*mlp.up.weight.chunk(2), mlp.out.weight]
        tensors += [layer.attention.norm.weight, layer.mlp.norm.weight]
        weights |= {f"model.layers.{index}.{n}": t for n, t in zip(names, tensors, strict=True)}
    theirs.load_state_dict({f"{name}.weight": tensor for name, tensor in weights.items()})
    tokens = torch.randint(24, (3, 40))
    ours = language_model(model, diffusion_config()).logits(tokens)
    torch.testing.assert_close(ours, theirs(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("prompt_length", [1, 3, 4, 57, 63, 64, 65, 130])
@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("moe", [None, {}])
@torch.no_grad()
def test_cached_decoding_sees_what_training_saw(prompt_length, timed, moe):
    model = random_model(time_conditioning=timed, stream_embedding=timed, moe=moe)
    text = torch.randint(23, (prompt_length + 12,))
    row = Row([document(text[:prompt_length].tolist(), text[prompt_length:].tolist())], [0])
    batch = make_batch([row], diffusion_config())
    noisy = torch.where(batch.can_be_hit & (torch.rand(batch.tokens.shape) < 0.5), 23, batch.tokens)
    trained = model(noisy, batch.layout, torch.full(noisy.shape, 0.6))[batch.can_be_hit]

    cache, table = (
        KVCache(model.config, CacheConfig(), torch.device("cpu"), torch.float32),
        BlockTable(),
    )
    for index, block in enumerate(noisy[batch.can_be_hit].split(4)):
        start = prompt_length + 4 * index
        tokens = torch.cat([text[:start], block])
        span = cache.reserve(table, PassInput(tokens.numpy(), start))
        cache.allocate()
        attend, fed = (
            ReferenceAttention(cache, attention_metadata(cache, [span])),
            tokens[None, span.start :],
        )
        decoded = model(fed, attend.layout, torch.full(fed.shape, 0.6), attend=attend)[0, -4:]
        torch.testing.assert_close(
            decoded, trained[4 * index : 4 * index + 4], atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("shape", [(5, 7), (2, 3, 4, 24), (0, 8)])
def test_rms_norm_has_pytorchs_value_and_gradients(shape):
    torch.manual_seed(0)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(shape[-1], dtype=torch.float64, requires_grad=True)
    ours, theirs = rms_norm(x, weight, 1e-6), F.rms_norm(x, weight.shape, weight, 1e-6)
    push = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, weight), push) for y in (ours, theirs)))
