"""What saves memory: FP8 weights, checkpointing and the chunked loss. And what counts it."""

import functools
import re
import weakref

import pytest
import torch
from helpers import diffusion_config, document, language_model, mercury_cli, random_model, refusal
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import mercury
from mercury.api.footprint import footprint
from mercury.diffusion.layout import Row, make_batch
from mercury.diffusion.objective import Objective
from mercury.kernels import head_loss, matmul
from mercury.kernels.quantised import FP8, dequantised, to_fp8
from mercury.model.config import MoEConfig

MOE = MoEConfig(8, 2, 16, shared=1, dense_layers=1, router="sigmoid")


@pytest.fixture
def folder(tmp_path):
    model = random_model(moe=MOE)
    model.layers[1].mlp.body.router.bias.normal_(std=0.01)
    language_model(model, diffusion_config()).save(tmp_path / "plain")
    return tmp_path / "plain"


def test_every_fp8_code_decodes_as_pytorch_does():
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    found = dequantised(codes.view(FP8)[None], torch.tensor([3.0]), torch.float32)
    assert found[0].equal(3 * codes.view(FP8).float())


def test_each_channel_has_its_own_scale():
    weight = torch.randn(4, 64) * torch.tensor([1e-6, 1, 1e6, 0])[:, None]
    error = (dequantised(*to_fp8(weight), torch.float32) - weight).abs()
    assert (error <= weight.abs() / 16 + weight.abs().amax(1, keepdim=True) * 1e-5).all()


def test_the_fp8_product_has_a_scale_for_each_row(monkeypatch):
    """The call that a GPU gets, on PyTorch's CPU reference of it."""
    torch.manual_seed(0)
    x, weight = torch.randn(1, 3, 64) * torch.tensor([1e-4, 1, 1e4])[:, None], torch.randn(48, 64)
    monkeypatch.setattr(matmul, "multiplies_fp8", lambda weight: True)
    found, wanted = matmul.linear(x, *to_fp8(weight)), x @ weight.T
    assert ((found - wanted).norm(dim=2) < 0.06 * wanted.norm(dim=2)).all()

    with torch.device("meta"):  # the grouped call has no CPU version, but its layouts are checked
        stack, counts = to_fp8(torch.empty(5, 48, 64)), torch.empty(5, dtype=torch.long)
        assert matmul.grouped_linear(torch.empty(9, 64), *stack, counts).shape == (9, 48)


def test_fp8_weights_are_stored_used_and_exported(folder, tmp_path):
    plain, small = mercury.load(folder), mercury.load(folder, quantize="fp8")
    mercury_cli("export", f"checkpoint={folder}", f"output={tmp_path / 'fp8'}", "quantize=fp8")
    stored = load_file(tmp_path / "fp8/model.safetensors")
    matrices = [name for name in stored if re.search(r"(qkv|up|out)\.weight", name)]
    assert len(matrices) == 10 and {stored[name].dtype for name in matrices} == {FP8}
    assert stored["layers.1.mlp.body.experts.out.scale"].shape == (8, 32)

    ids = torch.randint(23, (4, 30))
    logits = small.logits(ids)
    assert 0 < (logits - plain.logits(ids)).abs().mean() < 0.15 * logits.std()
    assert mercury.load(tmp_path / "fp8").logits(ids).equal(logits)
    undone = mercury.load(tmp_path / "fp8", quantize="none")
    assert undone.model.layers[0].mlp.body.out.weight.dtype == torch.float32
    torch.testing.assert_close(undone.logits(ids), logits, atol=1e-4, rtol=0)
    assert undone.generate([1, 2], seed=0) == small.generate([1, 2], seed=0)


def test_half_precision_leaves_scales_and_the_routers_bias_alone(folder):
    lm = mercury.load(folder, dtype="bfloat16", quantize="fp8", kv_cache="adaptive")
    layer = lm.model.layers[1].mlp.body
    assert layer.router.bias.dtype == layer.experts.out.scale.dtype == torch.float32
    assert len(lm.generate([1] * 60, max_tokens=12).token_ids) == 12


def test_an_export_never_replaces_a_folder(folder):
    assert "exists already" in refusal("export", f"checkpoint={folder}", f"output={folder}")


def gradients(model, config):
    rows = [Row([document([1, 2], [n % 23 for n in range(size)])], [size]) for size in (40, 45)]
    alive = weakref.WeakSet()

    def pack(x):
        # Not a clone. That would make a slice contiguous, and PyTorch's vector loop, which rounds
        # otherwise than its scalar one, would then cover other elements than under checkpointing.
        alive.add(holder := functools.partial(torch.detach, x.detach()))
        return holder

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda holder: holder()):
        loss = Objective(config, 301).loss(model, make_batch(rows, config)).total
    kept = [holder() for holder in alive]
    return (loss, *torch.autograd.grad(loss / 2, list(model.parameters()))), kept


@pytest.mark.parametrize("moe", [None, MOE])
def test_checkpointing_keeps_less_and_gives_the_same_gradients(moe):
    model, config = random_model(301, moe=moe, time_conditioning=True), diffusion_config(301)
    wanted, plain = gradients(model, config)
    model.gradient_checkpointing = True
    found, kept = gradients(model, config)
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)
    assert len(kept) < len(plain) / 2


@pytest.mark.parametrize("noise", ["absorbing", "uniform"])
@pytest.mark.parametrize("scores", ["normalised", "free"])
def test_the_chunked_loss_keeps_no_logits_and_gives_autograds_gradients(monkeypatch, noise, scores):
    def whole_logits(hidden, head, terms):
        logits = (hidden @ head.T).split([len(term.weight) for term in terms])
        losses = [
            term.loss(x, *term.inputs).double() for term, x in zip(terms, logits, strict=True)
        ]
        return sum(term.weight @ x for term, x in zip(terms, losses, strict=True)), losses

    model = random_model(301)
    config = diffusion_config(301, noise, scores=scores, next_token_weight=0.3)
    monkeypatch.setitem(head_loss.CHUNK_LOGITS, "cpu", 7 * 301)
    found, kept = gradients(model, config)
    monkeypatch.setattr("mercury.model.head.head_loss", whole_logits)
    wanted, plain = gradients(model, config)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert [any(x.shape[-1:] == (301,) for x in saved) for saved in (plain, kept)] == [True, False]


def test_the_footprint_is_what_a_real_model_holds_and_does(folder, use_kernels):
    use_kernels("off")  # so that PyTorch can count the products
    lm = mercury.load(folder, dtype="bfloat16", quantize="fp8")
    costs = footprint(lm.config.model, torch.bfloat16, "full", 64)
    assert costs.weight_bytes == sum(x.nbytes for x in lm.model.state_dict().values())
    assert costs.parameters == sum(
        x.numel() for x in load_file(folder / "model.safetensors").values()
    )
    assert costs.parameters - costs.active_parameters == 6 * 3 * 32 * 16
    assert costs.cache_bytes_per_token == 2 * 2 * 2 * 8 * 2

    lm = language_model(random_model(), diffusion_config())
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        lm.logits([1] * 64)
    costs = footprint(lm.config.model, torch.float32, "full", 64)
    assert counter.get_total_flops() == 64 * costs.flops_per_token


def test_info_sizes_presets_that_would_not_fit_here(folder, capsys):
    def figure(name, *arguments):
        mercury_cli("info", *arguments)
        return int(re.search(rf"{name} +([\d,]+)", capsys.readouterr().out)[1].replace(",", ""))

    assert 105e6 < figure("total parameters", "model=base") < 115e6
    assert figure("total parameters", "moe_large") > 20 * figure("active parameters", "moe_large")
    assert figure("KV bytes per token", folder, "dtype=float32") == 2 * 2 * 2 * 8 * 4
    room = ["model=base", "length=4096", "memory=8GB"]
    small = figure("largest batch", *room, "quantize=fp8", "kv_cache=adaptive")
    assert small >= 3 * figure("largest batch", *room) > 0
    assert figure("largest batch", "moe_large", "memory=8GB") == 0


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_tiles_and_recomputed_activations_give_the_same_gradients(
    monkeypatch, whole, checkpointing
):
    model, config = random_model(301), diffusion_config(301, whole_sequence=whole)
    model.gradient_checkpointing = checkpointing
    wanted, plain = gradients(model, config)
    for name in ("kernels.attention.QUERY_TILE", "model.attention.QUERY_TILE"):
        monkeypatch.setattr(f"mercury.{name}", 13)
    for layer in model.layers:
        layer.mlp.body.recomputes = True
    found, kept = gradients(model, config)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert checkpointing or sum(x.numel() for x in kept) < 0.8 * sum(x.numel() for x in plain)
