"""The back ends of the fused sampling step, against the float64 reference.

Without a GPU the Triton kernels run under the interpreter.
"""

import numpy as np
import pytest
import torch
from helpers import c_kernels
from scipy import stats

from mercury.kernels.sampling import SamplingParams, sample_logits
from mercury.kernels.sampling.contract import split_seed
from mercury.kernels.sampling.reference import reference


def dense(hidden, head, settings):
    return sample_logits(hidden.float() @ head.float().T, settings)


def in_c(hidden, head, settings):
    with torch.inference_mode():
        c_kernels()
        return dense(hidden, head, settings)


def fused(hidden, head, settings):
    pytest.importorskip("triton")
    from mercury.kernels.sampling.fused import sample_fused

    device = "cuda" if torch.cuda.is_available() else "cpu"
    moved = SamplingParams(*(x.to(device) for x in settings[:3]), *settings[3:])
    draw = sample_fused(hidden.to(device), head.to(device), moved)
    return type(draw)(*(x.cpu() for x in draw))


def settings_for(rows, temperature, top_p, banned=None):
    seed = torch.from_numpy(split_seed(np.array([7]), np.arange(rows)))
    top_p = torch.ones(rows) * top_p
    return SamplingParams(torch.ones(rows) * temperature, top_p, seed, banned, top_p.min().item())


def draw_many(step, logits, rows, temperature, top_p):
    settings = settings_for(rows, temperature, top_p)
    tokens = step(torch.ones(rows, 1), logits[:, None], settings).token
    _, wanted = reference(logits[None], settings_for(1, temperature, top_p))
    return tokens.bincount(minlength=len(logits)), wanted[0]


def test_the_random_numbers_are_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert split_seed(np.array([1234567]), np.arange(3)).view(np.uint64).tolist() == published


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.95])
def test_the_reference_is_transformers_top_p(top_p):
    from transformers import TopPLogitsWarper

    logits = torch.randn(8, 500, dtype=torch.float64, generator=torch.manual_seed(0))
    _, ours = reference(logits, settings_for(8, 0.5, top_p))
    torch.testing.assert_close(ours, TopPLogitsWarper(top_p)(None, logits / 0.5).softmax(1))


@pytest.mark.parametrize("step", [dense, in_c, fused])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "width", "vocab"), [(1, 8, 3), (19, 70, 129), (5, 128, 1000)])
def test_values_match_the_reference(step, dtype, rows, width, vocab):
    torch.manual_seed(0)
    hidden, head = torch.randn(rows, width).to(dtype), (0.4 * torch.randn(vocab, width)).to(dtype)
    logits = hidden.double() @ head.double().T
    settings = settings_for(rows, torch.arange(rows) % 3 * 0.6, 0.7, banned=int(logits[0].argmax()))
    found, (wanted, allowed) = step(hidden, head, settings), reference(logits, settings)
    for ours, theirs in zip(found[1:], wanted[1:], strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=5e-5, rtol=5e-5)
    assert (allowed.gather(1, found.token[:, None]) > 0).all()
    assert found.token[::3].equal(wanted.token[::3])


@pytest.mark.parametrize(("step", "rows"), [(dense, 40_000), (in_c, 40_000), (fused, 300)])
@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.7, 0.95), (1.5, 0.4)])
def test_draws_follow_the_reference_distribution(step, rows, temperature, top_p):
    logits = 2.5 * torch.randn(300, generator=torch.manual_seed(1))
    counts, wanted = draw_many(step, logits, rows, temperature, top_p)
    assert not counts[wanted == 0].any()
    common = wanted * rows >= 5
    seen, expected = counts[common].tolist(), (wanted[common] * rows).tolist()
    if wanted[~common].any():
        seen, expected = [*seen, rows - sum(seen)], [*expected, rows - sum(expected)]
    assert stats.chisquare(seen, expected).pvalue > 1e-3


@pytest.mark.parametrize("step", [in_c, fused])
def test_one_seed_gives_every_back_end_one_token(step):
    torch.manual_seed(0)
    hidden, head = torch.randn(48, 32), 0.4 * torch.randn(700, 32)
    settings = settings_for(48, 0.2 + torch.rand(48), (0.1 + torch.rand(48)).clamp(max=1), 5)
    assert step(hidden, head, settings).token.equal(dense(hidden, head, settings).token)


@pytest.mark.parametrize(("step", "rows"), [(dense, 20_000), (in_c, 20_000), (fused, 48)])
def test_top_p_cuts_through_ties(step, rows):
    counts, wanted = draw_many(step, torch.zeros(400), rows, 1.0, 0.401)
    assert wanted.count_nonzero() == 161
    assert not counts[161:].any() and counts[128:161].any()
    assert step is fused or counts[:161].all()


@pytest.mark.parametrize("step", [dense, in_c, fused])
@pytest.mark.parametrize(
    ("temperature", "top_p"), [(1e-9, 1), (1e-4, 0.9), (5, 1e-9), (1e9, 1e-60)]
)
def test_extreme_settings_give_the_best_token(step, temperature, top_p):
    logits = torch.full((200,), -80.0)
    logits[[3, 150]] = torch.tensor([1e4, 80.0])
    settings = settings_for(4, temperature, top_p, banned=3)
    draw = step(torch.ones(4, 1), logits[:, None], settings)
    assert draw.token.tolist() == [150] * 4
    assert draw.confidence.tolist() == [1] * 4


@pytest.mark.parametrize("step", [dense, in_c])
def test_a_long_flat_tail_keeps_its_share(step):
    logits = torch.zeros(50_001)
    logits[777] = np.log(50_000)
    counts, _ = draw_many(step, logits, 2500, 1.0, 1.0)
    assert counts[777] / 2500 == pytest.approx(0.5, abs=0.03)
