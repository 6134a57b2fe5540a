"""The C kernels, under every instruction set that this machine has, against PyTorch in float64."""

import copy
import os
import random
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import c_kernels, python

import mercury
from mercury.engine.kv_cache.attention_metadata import attention_metadata
from mercury.engine.kv_cache.block_manager import BlockTable, CacheConfig, KVCache
from mercury.engine.kv_cache.kernel_attention import KernelAttention
from mercury.engine.kv_cache.spans import PassInput
from mercury.kernels import dispatch, native
from mercury.kernels.native import blas, build
from mercury.kernels.native.library import Library
from mercury.kernels.quantised import quantised
from mercury.kernels.sampling import SamplingParams, sample_logits
from mercury.model.config import ModelConfig

DTYPES = [torch.float32, torch.bfloat16, torch.int8]


@pytest.fixture(params=build.INSTRUCTION_SETS)
def kernels(request, use_kernels):
    if request.param not in build.instruction_sets():
        pytest.skip(f"this machine cannot run {request.param}")
    use_kernels(request.param)
    with torch.inference_mode():
        assert c_kernels().library.instruction_set == request.param
        yield c_kernels()


def stored(weight, dtype):
    """The weight in `dtype`, its scale, and its exact values."""
    if dtype != torch.int8:
        return weight.to(dtype), None, weight.to(dtype).double()
    codes, scale = quantised(weight, dtype)
    return codes, scale, codes.double() * scale[..., None]


def assert_product(found, x, exact, dtype):
    x = x.bfloat16() if dtype == torch.bfloat16 else x
    wanted = x.double() @ exact.T
    assert (found - wanted).norm() <= (1e-3 if dtype == torch.int8 else 1e-5) * wanted.norm()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_products_are_right_whatever_the_batch_the_layout_and_the_threads(kernels, threads, dtype):
    rng, _ = random.Random(0), torch.manual_seed(0)
    sizes = [(rng.randint(1, 40), rng.randint(1, 300), 4 * rng.randint(1, 200)) for _ in range(12)]
    for rows, outputs, inputs in [*sizes, (300, 70, 2052)]:
        x = torch.randn(2 * inputs, rows).T[:, ::2]
        x[:, 0] *= 100  # an outlier, as real models have
        weight, scale, exact = stored(torch.randn(outputs, inputs), dtype)
        packed = kernels.pack(weight.clone())
        threads(1)
        found = kernels.linear(x, packed, scale)
        assert_product(found, x, exact, dtype)
        threads(3)
        assert kernels.linear(x, weight, scale).equal(found)
        for start in {0, rows // 2, rows - 1}:
            assert kernels.linear(x[start:], packed, scale).equal(found[start:])
        ids = torch.randint(outputs, (2, 5))
        assert packed.unpack().equal(weight)
        assert kernels.lookup(packed, scale, ids).equal(exact[ids].float())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_expert_multiplies_its_own_rows(kernels, threads, dtype):
    torch.manual_seed(0), threads(3)
    counts, x = torch.tensor([3, 0, 20, 1, 0]), torch.randn(24, 68)
    weight, scale, exact = stored(torch.randn(5, 75, 68), dtype)
    packed = kernels.pack(weight.clone())
    found = kernels.linear(x, packed, scale, counts)
    assert packed.unpack().equal(weight) and kernels.linear(x, weight, scale, counts).equal(found)
    for rows, out, own in zip(
        x.split(counts.tolist()), found.split(counts.tolist()), exact, strict=True
    ):
        assert_product(out, rows, own, dtype)


def test_int8_sums_cannot_overflow_and_no_product_hides_a_nan(kernels):
    codes, x = torch.full((4, 16384), -128, dtype=torch.int8), torch.ones(5, 16384)
    x[1], x[2], x[3, 5], x[4, -1] = -1, 0, torch.nan, torch.inf
    for weight, scale in (codes, torch.ones(4)), (codes.bfloat16(), None), (codes.float(), None):
        found = kernels.linear(x, weight, scale)[:, 0]
        assert found[:3].tolist() == pytest.approx([-128 * 16384, 128 * 16384, 0])
        assert not found[3:].isfinite().any()


@pytest.mark.parametrize("width", [2, 24, 70])
def test_what_lies_between_the_products(kernels, threads, width):
    torch.manual_seed(0), threads(3)
    for x in torch.randn(1, 50, 7, width)[:, :, 1:5], torch.randn(2, 3, 4, width):
        for weight in torch.randn(width), torch.randn(width).bfloat16():
            wanted = F.rms_norm(x, [width], weight.float(), 1e-3)
            torch.testing.assert_close(kernels.rms_norm(x, weight, 1e-3), wanted)
            assert kernels.add(x, weight).equal(x + weight) and kernels.add(x, x).equal(x + x)
        for pairs in {1, width // 2}:
            position, frequency = torch.randint(10**5, x.shape[:2]), torch.rand(pairs)
            angle = (position[..., None, None] * frequency).double()
            turned = (
                torch.complex(*x[..., : 2 * pairs].double().chunk(2, -1)) * 1.5 * (1j * angle).exp()
            )
            wanted = torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1).float()
            found = kernels.rotate(x, kernels.rope_table(position, frequency, 1.5))
            torch.testing.assert_close(found, wanted)
    gate = torch.tensor([-1e4, -90, -20, -1, 0, 1, 90, 1e4, torch.nan]).repeat(width)
    found = kernels.swiglu(torch.cat([gate, torch.full_like(gate, 2)]))
    torch.testing.assert_close(found, 2 * F.silu(gate), equal_nan=True)


def attended(shape, dtype, x, passes):
    """Each pass maps sequences to the positions that they feed up to. Returns each one's result."""
    cache = KVCache(shape, CacheConfig(), torch.device("cpu"), dtype)
    tables, outs = [BlockTable() for _ in x], [[] for _ in x]
    for ends in passes:
        feeds = {n: PassInput(np.full(end, n), end) for n, end in ends.items()}
        spans = [cache.reserve(tables[n], feed) for n, feed in feeds.items()]
        cache.allocate()
        fed = [x[n][span.start : span.stop] for n, span in zip(ends, spans, strict=True)]
        attend = KernelAttention(cache, attention_metadata(cache, spans), shape).attend_all()
        heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        out = attend(0, *torch.cat(fed)[None].split(heads, 2))[0]
        for n, part in zip(ends, out.split(list(map(len, fed))), strict=True):
            outs[n].append(part)
    return [torch.cat(parts) for parts in outs]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kv_heads", "group", "width"), [(3, 3, 64), (1, 1, 2), (2, 5, 40), (9, 16, 6)]
)
def test_attention_is_right_and_the_same_however_it_is_cut_into_passes(
    kernels, threads, dtype, kv_heads, group, width
):
    torch.manual_seed(0)
    shape = ModelConfig(9, 999, 1, heads=kv_heads * group, kv_heads=kv_heads, head_width=width)
    heads = [shape.heads, kv_heads, kv_heads]
    x = [2 * torch.randn(length, sum(heads), width) for length in (200, 66, 1)]
    threads(1)
    together = attended(shape, dtype, x, [{0: 200, 1: 66, 2: 1}])
    for own, found in zip(x, together, strict=True):
        query, key, value = own.transpose(0, 1).split(heads)
        exact = query.double(), key.to(dtype).double(), value.to(dtype).double()
        wanted = F.scaled_dot_product_attention(*exact, is_causal=True, enable_gqa=True)
        torch.testing.assert_close(found, wanted.transpose(0, 1).float(), atol=1e-4, rtol=0)
    threads(3)
    passes = [{0: 60}, {0: 67}, {1: 64, 0: 190}, {0: 191}, {0: 192, 1: 65, 2: 1}, {0: 200}, {1: 66}]
    for apart, found in zip(attended(shape, dtype, x, passes), together, strict=True):
        assert apart.equal(found)


def test_the_sampling_step_draws_pytorchs_tokens(kernels, threads):
    torch.manual_seed(0), threads(3)
    logits, rows = 3 * torch.randn(60, 1000), torch.arange(60)
    logits[0, [5, 700]], logits[1, 9] = 50, torch.nan
    settings = SamplingParams(rows % 3 * 0.6, 1 - rows % 2 * 0.3, rows, 7)
    found = sample_logits(logits.clone(), settings)
    with torch.enable_grad():  # which keeps the C kernels out
        wanted = sample_logits(logits.clone(), settings)
    assert found.token[0] == 5 and found.confidence[1].isnan()
    assert (found.token != wanted.token)[2:].sum() <= 1  # rounding can move a draw across a border
    torch.testing.assert_close(found[1:], wanted[1:], atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_to_pytorch_a_packed_weight_is_the_plain_one(mode):
    plain = torch.nn.Parameter(torch.randn(70, 12))
    packed = torch.nn.Parameter(c_kernels().pack(plain.detach().clone()))
    address = packed.panels.data_ptr()
    for weight in plain, packed:
        (native.unpacked(weight).sum() + F.linear(torch.ones(12), weight).square().sum()).backward()
        torch.optim.SGD([weight], 0.1).step()
        with mode():
            weight.data[3, 1] += 1
            weight.T.chunk(2)[1].mul_(2)
            weight.T.reshape(-1).zero_()  # a copy
    assert packed.panels.data_ptr() == address and not packed.panels.equal(plain)
    assert packed.equal(plain) and copy.deepcopy(packed).equal(plain)


def test_the_blas_gets_large_matrices_if_it_is_measured_to_be_faster(monkeypatch, tmp_path):
    built = c_kernels().library
    kernels = native.Kernels(
        Library(built.instruction_set, shutil.copy(built.path, tmp_path / "a.so"))
    )
    with torch.inference_mode():
        assert 0 < blas.blas_speed_up(kernels, torch.float32) < float("inf")
    monkeypatch.setattr(
        blas, "blas_speed_up", lambda _, dtype: 2 if dtype == torch.float32 else 1.1
    )
    kernels.left_to_blas = blas.faster_in_blas(kernels)
    large = torch.empty(512, 512)
    assert not kernels.multiplies(large) and kernels.multiplies(large[:9])
    assert kernels.multiplies(large.bfloat16()) and kernels.multiplies(large.to(torch.int8))
    monkeypatch.setattr(blas, "blas_speed_up", lambda *_: 1 / 0)
    assert blas.faster_in_blas(kernels) == {torch.float32}  # a machine keeps its first answer


def test_a_wrong_kernel_is_left_out_with_a_warning(monkeypatch):
    c_kernels()
    monkeypatch.setattr(dispatch, "_C_KERNELS", {})
    monkeypatch.setattr(native.Kernels, "swiglu", lambda self, x: x.chunk(2, -1)[0])
    with pytest.warns(UserWarning, match="the C library failed its check"):
        assert dispatch.c_kernels() is None


def test_a_broken_compiler_costs_a_warning_and_nothing_else(export, tmp_path):
    c_kernels()
    script = (
        "import mercury, sys; print(mercury.load(sys.argv[1]).generate('Ava', seed=0).token_ids)"
    )
    done = python(
        "-c",
        script,
        export,
        env={**os.environ, "CC": "false", "XDG_CACHE_HOME": str(tmp_path)},
        fresh=False,
    )
    assert done.stderr.count("the C library failed its check") == 1
    assert done.stdout.strip() == str(mercury.load(export).generate("Ava", seed=0).token_ids)


def test_an_instruction_set_that_the_machine_lacks_is_refused(monkeypatch, use_kernels):
    monkeypatch.setattr(dispatch, "_C_KERNELS", {})
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"neon": True})
    use_kernels("avx2")
    with pytest.raises(
        mercury.MercuryError, match="MERCURY_KERNELS=avx2 cannot run on this machine"
    ):
        dispatch.c_kernels()
