"""The GPU path without a GPU: Triton's interpreter under the real engine and training step."""

import json
import os
import types

import numpy as np
import pytest
import torch
from helpers import ROOT, diffusion_config, document, language_model, python, random_model
from torch.nn.attention.flex_attention import create_block_mask

from mercury.diffusion.layout import Row, make_batch
from mercury.diffusion.objective import Objective
from mercury.engine import graphs
from mercury.engine.kv_cache import gpu_plan, kernel_attention
from mercury.engine.kv_cache.attention_metadata import attention_metadata
from mercury.engine.kv_cache.block_manager import CacheConfig, KVCache
from mercury.engine.kv_cache.kernel_attention import check_tiling
from mercury.engine.kv_cache.reference_attention import ReferenceAttention
from mercury.kernels import checks, dispatch, flex, head_loss
from mercury.kernels.norm import rms_norm
from mercury.kernels.paging import Tiling
from mercury.model.attention import block_sparse_attention, uncached_attention, visible
from mercury.model.config import MoEConfig

triton = pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS = [Row([document([1, 2], range(3, 14))], [0]), Row([document([3], [9, 9, 8, 1])], [1])]


@pytest.fixture
def both(use_kernels):
    """The result of `work` with the kernels, and then without."""

    def results(work):
        for choice in ("on", "off"):
            use_kernels(choice)
            yield work()

    return lambda work: list(results(work))


def small(vocab=24, **shape):
    shape = {"layers": 1, "heads": 2, "kv_heads": 1, "head_width": 12, **shape}
    return random_model(vocab, context_length=400, **shape).to(DEVICE)


@pytest.mark.parametrize(
    ("config", "shape", "cache", "options"),
    [
        ({}, {"layers": 2, "kv_heads": 2}, "full", {"top_p": 0.7}),
        ({}, {"time_conditioning": True}, "fp8", {"sampler": "verified", "max_tokens": 3}),
        ({}, {"moe": MoEConfig(4)}, "int4", {"refinement_steps": 1}),
        ({"whole_sequence": True}, {}, "int4", {"cache": "dual", "block_size": 4}),
    ],
)
def test_the_engine_gives_the_same_replies_through_the_kernels(both, config, shape, cache, options):
    lm = language_model(small(**shape), diffusion_config(**config), cache=CacheConfig(cache))
    prompts = [[3, 1], [n % 23 for n in range(63)]]
    options = {"seed": 0, "max_tokens": 8, "refinement_steps": 2, "top_p": 1, **options}
    found, wanted = both(lambda: lm.generate(prompts, **options))
    assert found == wanted
    assert {"paged attention", "the sampling kernel"} <= {key[0] for key in dispatch.VERDICTS}


def test_a_recorded_pass_needs_only_its_inputs_whichever_engine_replays_it(both, monkeypatch):
    replays = []

    def record(self, work):
        return lambda: replays.append(None) or work()

    if DEVICE == "cpu":
        monkeypatch.setattr(graphs.CudaGraphs, "record", record)
    lm = language_model(small(), diffusion_config(block_size=3))
    options = {"temperature": 0, "max_tokens": 6, "refinement_steps": 3, "threshold": 1}
    found, wanted = both(
        lambda: [lm.generate([n] * size, **options) for n, size in enumerate([2, 5])]
    )
    assert found == wanted and (DEVICE == "cuda" or len(replays) >= 6)


@pytest.mark.parametrize(
    ("precision", "tiling"), [("full", (64, 1)), ("full", (64, 3)), ("adaptive", (16, 4))]
)
@torch.no_grad()
def test_every_tiling_gives_the_reference_attention(use_kernels, precision, tiling):
    use_kernels("on")
    model = small().config
    cache = KVCache(model, CacheConfig(precision), torch.device(DEVICE), torch.float32)
    check_tiling(cache, model, Tiling(*tiling))  # It raises if they differ.


@pytest.mark.parametrize("whole_sequence", [False, True])
def test_a_long_span_goes_to_flash_attention(both, monkeypatch, whole_sequence):
    monkeypatch.setattr(gpu_plan, "MIN_FLASH_TOKENS", 20)
    lengths = []

    def flash(query, *rest, real=kernel_attention.unmasked_attention, **options):
        lengths.append(query.shape[1])
        return real(query, *rest, **options)

    monkeypatch.setattr(kernel_attention, "unmasked_attention", flash)
    lm = language_model(small().half(), diffusion_config(whole_sequence=whole_sequence))

    def first_states():
        states = []
        engine = lm.engine(2, lambda _, prediction, __: states.append(prediction.hidden))
        for size in 3, 28:
            engine.submit(lm.request([n % 7 for n in range(size)], lm.options(max_tokens=4)))
        lengths.clear()
        engine.step()
        return torch.cat(states), [length for length in lengths if length < 64]  # not the check's

    (found, flashed), (wanted, _) = both(first_states)
    assert flashed == [32 if whole_sequence else 28]
    torch.testing.assert_close(found, wanted, atol=0.03, rtol=0)


@pytest.mark.parametrize("cache", ["fp8", "int4"])
def test_a_pass_that_finishes_a_page_quantises_it_through_the_addresses(both, monkeypatch, cache):
    moves = []

    def quantise(name, pairs, *rest, real=kernel_attention._quantise_pages):
        moves.append((name, int((pairs[:, 0] >= 0).sum())))
        real(name, pairs, *rest)

    monkeypatch.setattr(kernel_attention, "_quantise_pages", quantise)
    lm = language_model(small(), diffusion_config(), cache=CacheConfig(cache))
    prompts = [[n % size for n in range(62)] for size in (5, 23)]
    options = {"sampler": "autoregressive", "temperature": 0, "max_tokens": 6}
    found, wanted = both(lambda: lm.generate(prompts, **options))
    assert found == wanted and moves == [(cache, 2)]


def test_a_block_mask_built_in_pieces_is_that_of_pytorch(monkeypatch):
    monkeypatch.setattr(flex, "_MAX_PAIRS_AT_ONCE", 1)
    rows = [Row([document([1] * 9, [2] * 290), document([1], [2] * 30)], [0]), *ROWS]
    layout = make_batch(rows, diffusion_config()).layout
    dense = visible(layout, layout)

    def mask_mod(row, head, query, key):
        return dense[row, query, key]

    found = flex.block_mask(mask_mod, lambda queries: dense[:, queries], *dense.shape[:2])
    wanted = create_block_mask(mask_mod, len(dense), None, *dense.shape[1:], "cpu")
    assert found.full_kv_num_blocks.sum() > 0
    for ours, theirs in zip(found.as_tuple(), wanted.as_tuple(), strict=True):
        assert ours.equal(theirs) if torch.is_tensor(ours) else ours == theirs


def test_a_padded_vocabulary_changes_no_loss_and_no_gradient(both, monkeypatch):
    config, model = diffusion_config(), small()

    def step():
        loss = Objective(config, 24).loss(model, make_batch(ROWS, config).to(DEVICE))
        return loss.total, *torch.autograd.grad(loss.total, list(model.parameters()))

    monkeypatch.setitem(head_loss.VOCAB_MULTIPLE, DEVICE, 1)
    wanted = step()
    monkeypatch.setitem(head_loss.VOCAB_MULTIPLE, DEVICE, 64)
    for found in both(step):
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_the_time_of_a_check_is_off_the_steady_clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(checks, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(checks, "_THREAD", types.SimpleNamespace())

    def outer():
        now[0] += 2
        checks.passes_check("inner", DEVICE, lambda: now.append(now.pop() + 3))

    assert checks.passes_check("outer", DEVICE, outer)
    now[0] += 1
    assert (checks.steady_clock(), now[0]) == (1, 6)


def test_buckets_are_few_and_waste_little():
    sizes = np.arange(1, 2049)
    rounded = np.array([graphs.bucket(size) for size in sizes.tolist()])
    assert (rounded >= sizes).all() and (rounded <= 1.25 * sizes)[64:].all()
    assert len(set(rounded)) == 27


@pytest.mark.parametrize("noise", ["absorbing", "uniform"])
@pytest.mark.parametrize("scores", ["normalised", "posterior", "free"])
def test_a_training_step_has_the_same_loss_and_gradient(both, noise, scores, monkeypatch):
    monkeypatch.setattr("mercury.kernels.score_entropy.VOCAB_TILE", 16)  # so that a row takes two
    config, model = diffusion_config(noise=noise, scores=scores), small(time_conditioning=True)

    def step():
        loss = Objective(config, 24).loss(model, make_batch(ROWS, config).to(DEVICE))
        grads = torch.autograd.grad(loss.total, list(model.parameters()))
        return loss.score_entropy, loss.next_token, *grads

    torch.testing.assert_close(*both(step), atol=1e-4, rtol=1e-4)
    assert any(key[2][0] == config.process(24) for key in dispatch.VERDICTS if "loss" in key[0])


@pytest.mark.parametrize("noise", ["absorbing", "uniform"])
@pytest.mark.parametrize("scores", ["normalised", "free"])
def test_the_loss_kernel_stays_finite_at_extreme_logits_and_noise(noise, scores):
    process = diffusion_config(noise=noise, scores=scores).process(24)
    logits = (80 * torch.randn(4, 24, generator=torch.manual_seed(0)).sign()).to(DEVICE).bfloat16()
    noisy, clean = torch.tensor([[1, 2, 3, 4], [1, 5, 3, 6]], device=DEVICE)
    sigma = torch.tensor([1e-3, 1e-3, 7, 7], dtype=torch.float64, device=DEVICE)
    wanted = process.score_entropy(logits.double(), noisy, clean, sigma)
    found = process.fused_entropy(logits, torch.ones_like(sigma), noisy, clean, sigma)
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)
    assert logits.isfinite().all()


@pytest.mark.parametrize("kernel", ["attention", "sampling", "loss"])
def test_a_kernel_that_is_wrong_is_left_out_with_a_warning(both, monkeypatch, kernel):
    name, wrong = {
        "attention": ("paged_attention.paged_attention", lambda query, *_: query),
        "sampling": ("sampling.fused.sample_fused", lambda *_: 1 / 0),
        "loss": ("score_entropy.masked_entropy", lambda logits, *_: logits[:, 0] * torch.nan),
    }[kernel]
    monkeypatch.setattr(f"mercury.kernels.{name}", wrong)
    monkeypatch.setattr(dispatch, "VERDICTS", {})
    config, model = diffusion_config(), small()

    def work():
        if kernel == "loss":
            return (
                Objective(config, 24).loss(model, make_batch(ROWS, config).to(DEVICE)).total.item()
            )
        return language_model(model, config).generate([1], temperature=0, max_tokens=2)

    with pytest.warns(UserWarning, match=f"{kernel}.* failed its check on {DEVICE}"):
        found, wanted = both(work)
    assert found == wanted


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_block_sparse_attention_follows_the_one_rule():
    rows = [Row([document([1] * 9, [2] * 90), document([1], [2] * 30)], [0]), *ROWS]
    layout = make_batch(rows, diffusion_config()).to(DEVICE).layout
    parts = torch.randn(*layout.is_clean.shape, 6, 16, device=DEVICE).split([2, 2, 2], 2)
    found, wanted = (
        make(layout, torch.float32)(0, *parts)
        for make in (block_sparse_attention, uncached_attention)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize("cache", ["full", "int4"])
@torch.no_grad()
def test_a_decoding_pass_traces_without_a_graph_break(cache):
    lm = language_model(small(), diffusion_config(), cache=CacheConfig(cache))
    engine = lm.engine(2)
    for size in (3, 70):
        engine.submit(lm.request([1] * size, lm.options()))
    batch = engine.scheduler.schedule()
    metadata = attention_metadata(engine.cache, [one.span for one in batch])
    attend = ReferenceAttention(engine.cache, metadata)
    tokens = np.concatenate([one.sequence.tokens[one.span.start : one.span.stop] for one in batch])
    inputs = torch.tensor(tokens[None], device=DEVICE), attend.layout, None, torch.arange(4), attend
    traced = torch.compile(lm.model, fullgraph=True, backend="eager")
    torch.testing.assert_close(traced(*inputs), lm.model(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "count"), [("sampling", 9), ("loss", 8), ("attention", 36), ("flex", 6)]
)
def test_the_kernels_compile_for_a100_and_h100_without_spills(tmp_path, kernels, count):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment |= {"TRITON_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = python(ROOT / "tests/compile_kernels.py", kernels, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    usages = json.loads(done.stdout)
    assert len(usages) == count
    for name, usage in usages.items():
        assert usage["spilled"] == 0 and usage["shared"] <= 160 * 1024, name  # an A100's limit


def gpu_check(*arguments, first=""):
    absent = "hydra omegaconf datasets pyarrow".split()
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); sys.path[:0] = ['benchmarks']"
    )
    script += f"\n{first}\nimport gpu_check; sys.exit(gpu_check.main())"
    return python("-c", script, *arguments, cwd=ROOT, timeout=600)


@pytest.mark.slow
def test_the_gpu_script_runs_without_hydra_and_datasets():
    done = gpu_check()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "paged attention, the loss kernel, the sampling kernel" in done.stdout
    assert "trainer=fsdp, experts" in done.stdout and "8B against transformers" in done.stdout


def test_the_gpu_script_goes_on_after_a_failure_and_keeps_its_report(tmp_path):
    planted = "import gpu_check; gpu_check.untrained = None"
    done = gpu_check("decoding", "sampling", "--report", tmp_path / "report", first=planted)
    lines = (tmp_path / "report").read_text().splitlines()
    assert done.returncode == 1 and lines == done.stdout.splitlines()
    assert lines[1].startswith("FAILED decoding: TypeError") and lines[2].startswith(
        "sampling step"
    )


def test_a_norm_with_a_gradient_takes_an_outlier_in_float16():
    x, weight = torch.ones(1, 896, dtype=torch.float16), torch.ones(896, dtype=torch.float16)
    x[0, 0] = 300
    wanted = x.float() / x.float().square().mean().sqrt()
    found = rms_norm(x.requires_grad_(), weight, 1e-6)
    torch.testing.assert_close(found.float(), wanted, rtol=2e-3, atol=0)
