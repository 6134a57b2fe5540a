"""DiffusionGemma against transformers, and its mechanisms in models that are trained here."""

import dataclasses
import json

import pytest
import torch
from helpers import diffusion_config, document, language_model, mercury_cli, random_model
from stand_ins import GEMMA_SHAPES, GLOBAL, SLIDING, edit_json, random_gemma

import mercury
from mercury import MercuryError
from mercury.diffusion.layout import Row, make_batch
from mercury.diffusion.objective import Objective
from mercury.diffusion.processes import Uniform, UniformWithPosterior
from mercury.engine.decoding.base import Result
from mercury.engine.decoding.rules import below_entropy_bound
from mercury.engine.kv_cache import window_attention
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.model.attention import Layout


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("shape", GEMMA_SHAPES)
@pytest.mark.parametrize("length", [3, 150])
@torch.no_grad()
def test_the_encoders_and_the_decoders_logits(tmp_path, shape, length):
    theirs, lm = random_gemma(tmp_path, shape), mercury.load(tmp_path)
    prompt, canvas = torch.randint(96, (2, length)), torch.randint(96, (2, 8))
    output = theirs(prompt, decoder_input_ids=canvas)
    encoded = theirs.lm_head(output.encoder_last_hidden_state)
    assert_close(lm.logits(prompt), 30 * torch.tanh(encoded / 30))

    tokens, position = torch.cat([prompt, canvas], 1), torch.arange(length + 8).expand(2, -1)
    layout = Layout(0 * position, position, position.clamp(max=length), position < length)
    assert_close(lm.model.head.logits(lm.model(tokens, layout))[:, length:], output.logits)
    earlier = 3 * torch.randn(2, length + 8, 96)
    estimate = lm.model.estimate_of(earlier.flatten(0, 1)).unflatten(0, (2, -1))
    wanted = theirs(prompt, decoder_input_ids=canvas, self_conditioning_logits=earlier[:, length:])
    found = lm.model.head.logits(lm.model(tokens, layout, estimate=estimate))
    assert_close(found[:, length:], wanted.logits)
    assert not torch.allclose(wanted.logits, output.logits, atol=0.01)


@pytest.mark.parametrize("shape", GEMMA_SHAPES)
@pytest.mark.parametrize(
    ("bound", "stable", "entropy"), [(0.1, 1, 0.005), (2.0, 0, 0.6), (9.0, 2, 4.0)]
)
def test_the_samplers_steps_are_transformers_given_our_draws(
    tmp_path, monkeypatch, shape, bound, stable, entropy
):
    from transformers.models.diffusion_gemma import generation_diffusion_gemma as reference

    theirs = random_gemma(tmp_path, shape)
    theirs.model.decoder.norm.weight.data *= 3
    if stable == 2:  # With weak layers it tends to copy its input, so that blocks do settle.
        for layer in theirs.model.decoder.layers:
            layer.post_attention_layernorm.weight.data *= 0.2
            layer.post_feedforward_layernorm.weight.data *= 0.2
        theirs.model.decoder.self_conditioning.down_proj.weight.data *= 0.2
    theirs.generation_config = reference.DiffusionGemmaGenerationConfig(
        max_denoising_steps=7,
        sampler_config=reference.EntropyBoundSamplerConfig(bound),
        stability_threshold=stable,
        confidence_threshold=entropy,
        **{"t_max": 0.9, "t_min": 0.3},
    )
    theirs.save_pretrained(tmp_path)
    lm, prompt = mercury.load(tmp_path), torch.randint(3, 96, (1, 125))
    engine = lm.engine(1)
    options = lm.options(max_tokens=24, seed=0, ignore_eos=True)
    reply = engine.submit(lm.request(prompt[0].tolist(), options))
    passes = []  # Each has its canvas before and after, and what it accepted unless it was a last.
    our_logits, posterior = {}, Result.posterior
    monkeypatch.setattr(
        Result, "posterior", lambda *inputs: our_logits.setdefault(len(passes), posterior(*inputs))
    )
    while not reply.finish_reason:
        block = slice(reply.num_committed, reply.num_committed + 8)
        before = torch.tensor(reply.tokens[block])[None]
        engine.step()
        accepted = (
            (~reply.is_masked[block]).tolist() if reply.num_committed == block.start else None
        )
        passes.append((before, torch.tensor(reply.tokens[block])[None], accepted))

    done, renoise = [], reference.EntropyBoundSampler.renoise_canvas

    accept = reference.EntropyBoundSampler.accept_canvas

    def checked_accept(sampler, canvas, draws, logits, step):
        torch.testing.assert_close(logits[0], our_logits[len(done)], atol=5e-3, rtol=0)
        # A random model's self-conditioning multiplies a rounding error by about 5 in every pass,
        # so both samplers go on from the same logits.
        return accept(sampler, canvas, draws, logits.copy_(our_logits[len(done)]), step)

    def our_noise(sampler, batch_size, device):
        is_first_pass = not done or passes[len(done) - 1][2] is None
        return passes[len(done)][0 if is_first_pass and not sampler.is_renoising else 1]

    def checked_renoise(sampler, canvas, step):
        sampler.is_renoising = True
        renoised = renoise(sampler, canvas, step)
        sampler.is_renoising = False
        assert passes[len(done)][2] in (None, sampler.accepted_token_mask[0].tolist())
        done.append(step)
        return renoised

    monkeypatch.setattr(reference.EntropyBoundSampler, "is_renoising", False, raising=False)
    monkeypatch.setattr(reference.EntropyBoundSampler, "initialize_canvas", our_noise)
    monkeypatch.setattr(reference.EntropyBoundSampler, "renoise_canvas", checked_renoise)
    monkeypatch.setattr(reference.EntropyBoundSampler, "accept_canvas", checked_accept)
    monkeypatch.setattr(torch, "multinomial", lambda *_, **__: passes[len(done)][1].T)
    wanted = theirs.generate(prompt, max_new_tokens=24).sequences[0, 125:]
    assert reply.token_ids == wanted.tolist() and len(done) == len(passes)
    assert bound < 9 or len(passes) < 21  # Some block was stable before its last pass.


def test_info_sizes_the_published_model(tmp_path, capsys):
    text = {"vocab_size": 262144, "hidden_size": 2816, "intermediate_size": 2112}
    text |= {"num_hidden_layers": 30, "num_attention_heads": 16, "num_key_value_heads": 8}
    text |= {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2}
    text |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    text |= {"sliding_window": 1024, "max_position_embeddings": 262144}
    text |= {"layer_types": ([SLIDING] * 5 + [GLOBAL]) * 5, "use_bidirectional_attention": "vision"}
    config = {"model_type": "diffusion_gemma", "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    mercury_cli("info", f"checkpoint={tmp_path}")

    from transformers import DiffusionGemmaConfig, DiffusionGemmaDecoderModel

    with torch.device("meta"):
        theirs = DiffusionGemmaDecoderModel(DiffusionGemmaConfig(text_config=text))
    gains = 2 * 30  # transformers keeps them as buffers.
    assert f"{theirs.num_parameters() + gains:,}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"layer_types": [GLOBAL]}, "layer_types must give"),
        ({"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config may only"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, change, message):
    random_gemma(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_json(tmp_path / "config.json", text_config=text | change)
    with pytest.raises(MercuryError, match=message):
        mercury.load(tmp_path)


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_it_is_quantised_as_it_loads(tmp_path, quantize):
    random_gemma(tmp_path / "theirs")
    mercury.load(tmp_path / "theirs").save(tmp_path / "ours")
    direct, later = (mercury.load(tmp_path / x, quantize=quantize) for x in ("theirs", "ours"))
    options = {"seed": 0, "max_tokens": 8, "refinement_steps": 3, "ignore_eos": True}
    assert direct.generate([5, 6], **options) == later.generate([5, 6], **options)


def windowed(global_layers=(1,), cache=None):
    model = random_model(context_length=700, sliding_window=20, global_layers=global_layers)
    return language_model(model, diffusion_config(), cache=cache)


@pytest.mark.parametrize("global_layers", [(), (0,), (1,)])
def test_decoding_within_a_window_follows_the_masks_of_training(global_layers, monkeypatch):
    monkeypatch.setattr(window_attention, "_QUERIES_AT_ONCE", 5)
    lm, options = windowed(global_layers), {"temperature": 0, "max_tokens": 80}
    prompts = [torch.randint(23, (length,)).tolist() for length in (2, 120)]
    replies = lm.generate(prompts, sampler="autoregressive", **options)
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = lm.logits(prompt + reply.token_ids)[0, len(prompt) - 1 : -1, :23]
        assert logits.argmax(1).tolist() == reply.token_ids
    verified = lm.generate(prompts, sampler="verified", draft_tokens=9, **options)
    assert [x.token_ids for x in verified] == [x.token_ids for x in replies]
    for more in ({}, {"revision": 0.5}):
        cached = lm.generate(prompts, **options, **more)
        assert cached == lm.generate(prompts, cache="none", **options, **more)


def test_a_model_with_a_window_takes_a_draft_model_and_can_be_one(tmp_path):
    windowed().save(tmp_path / "windowed")
    language_model(random_model(context_length=700), diffusion_config()).save(tmp_path / "plain")
    prompt, options = [*range(23)] * 5, {"temperature": 0, "max_tokens": 90}
    for target, draft in (("windowed", "plain"), ("plain", "windowed"), ("windowed", "windowed")):
        lm = mercury.load(tmp_path / target, draft_model=tmp_path / draft)
        wanted = lm.generate(prompt, sampler="autoregressive", **options).token_ids
        reply = lm.generate(prompt, draft_tokens=5, draft_lookup="none", **options)
        assert reply.token_ids == wanted and (target != draft or reply.forward_passes < 45)


@pytest.mark.parametrize("kv_cache", ["full", "int4"])
def test_the_pages_behind_a_window_are_freed(kv_cache):
    lm = windowed(cache=CacheConfig(kv_cache))
    engine, held = lm.engine(1), []
    options = lm.options(max_tokens=200, refinement_steps=1)
    engine.submit(lm.request([*range(20)] * 20, options))
    while engine.step():
        held.append(engine.cache.windows.pool.capacity)
        assert engine.cache.bytes_in_use <= engine.cache.peak_bytes(600, 8)
    assert max(held) == 2 and engine.cache.bytes_in_use == 0


def test_posterior_logits_give_the_same_scores_as_leave_one_out_logits():
    torch.manual_seed(0)
    logits, sigma = torch.randn(9, 7).double(), 3 * torch.rand(9).double()
    noisy, clean = torch.randint(7, (2, 9))
    plain, other = Uniform(7, False), UniformWithPosterior(7, False)
    posterior = plain.posterior_logits(logits, noisy, sigma)
    wanted = plain.score_entropy(logits, noisy, clean, sigma)
    torch.testing.assert_close(other.score_entropy(posterior, noisy, clean, sigma), wanted)


def test_the_entropy_bound_against_a_plain_loop():
    entropy = torch.rand(40, generator=torch.manual_seed(0))
    block = torch.tensor([0] * 1 + [1] * 25 + [2] * 14)
    same_block = block[:, None] == block
    is_lower = same_block & (entropy < entropy[:, None])
    for bound in (0.0, 0.7, 3.0):
        wanted = [entropy[lower].sum() <= bound for lower in is_lower]
        assert below_entropy_bound(entropy, block, is_lower.sum(1), bound).tolist() == wanted


def test_under_absorbing_noise_a_wider_bound_takes_fewer_passes():
    lm = language_model(random_model(), diffusion_config(block_size=8))
    options = {"sampler": "entropy_bound", "refinement_steps": 8, "max_tokens": 16, "seed": 0}
    narrow, middle, wide = (lm.generate([1, 2], entropy_bound=x, **options) for x in (0, 5, 99))
    assert narrow == lm.generate([1, 2], **options | {"sampler": "entropy"})
    assert narrow.forward_passes == 16 > middle.forward_passes > wide.forward_passes == 2


@pytest.mark.parametrize("noise", ["absorbing", "uniform"])
@pytest.mark.parametrize("mixed", [False, True])
def test_self_conditioning_trains_every_weight_on_half_of_the_blocks(noise, mixed):
    model, diffusion = random_model(self_conditioning=True), diffusion_config(noise=noise)
    rows = [Row([document([1, 2], [*range(3, 19)])], [seed]) for seed in range(4)]
    batch, estimates = make_batch(rows, diffusion), []
    model.self_conditioning.register_forward_pre_hook(lambda _, inputs: estimates.append(inputs[1]))
    with torch.autocast("cpu", enabled=mixed):
        loss = Objective(diffusion, 24).loss(model, batch).total.sum()
    loss.backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())
    has_estimate = estimates[1].abs().sum(2) > 0
    assert estimates[0] is None and not has_estimate[batch.layout.is_clean].any()
    assert 0 < has_estimate.sum() < 0.8 * batch.can_be_hit.sum()


@torch.no_grad()
def test_decoding_gives_a_masked_position_its_last_prediction():
    lm = language_model(random_model(self_conditioning=True), diffusion_config(block_size=8))
    tokens, position = torch.tensor([[1, 2] + [23] * 8]), torch.arange(10)[None]
    layout, estimate = Layout(0 * position, position, position.clamp(max=2), position < 2), None
    for _ in range(8):
        logits = lm.model.head.banning(23).logits(lm.model(tokens, layout, estimate=estimate))[0]
        confidence, best = logits.softmax(1).max(1)
        chosen = (confidence * (tokens[0] == 23)).argmax()
        tokens[0, chosen] = best[chosen]
        estimate = lm.model.estimate_of(logits) * (tokens == 23)[..., None]
    reply = lm.generate(
        [1, 2], sampler="confidence", refinement_steps=8, temperature=0, max_tokens=8
    )
    assert reply.token_ids == tokens[0, 2:].tolist()


def test_a_window_needs_blocks():
    config = windowed().config
    with pytest.raises(MercuryError, match="sliding_window cannot go with"):
        dataclasses.replace(config, diffusion=diffusion_config(whole_sequence=True))
