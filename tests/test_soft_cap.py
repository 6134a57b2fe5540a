"""`logit_soft_cap` against its formula, cap * tanh(logits / cap), wherever logits are made."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from helpers import diffusion_config, language_model, random_model

import mercury
from mercury.kernels.head_loss import HeadTerm
from mercury.kernels.sampling import SamplingParams

CAP = 1.5
MASK = 23


def capped(logits):
    return CAP * torch.tanh(logits / CAP)


def head_and_hidden(rows, **config):
    """Return a capped head, hidden states, and their logits before the cap."""
    head = random_model(logit_soft_cap=CAP, **config).head
    hidden = (3 * torch.randn(rows, 32)).requires_grad_()
    logits = hidden @ head.weight[:, :32].T
    if head.has_bias:
        logits = logits + head.weight[:, 32]
    assert logits.abs().max() > 2 * CAP
    return head, hidden, logits


def test_a_models_logits_are_capped_and_stay_so_in_an_export(tmp_path):
    tokens = torch.randint(MASK, (2, 12))
    plain = language_model(random_model(), diffusion_config())
    lm = language_model(random_model(logit_soft_cap=CAP), diffusion_config())
    lm.save(tmp_path / "export")
    for model in lm, mercury.load(tmp_path / "export"):
        found = model.logits(tokens)
        torch.testing.assert_close(found, capped(plain.logits(tokens)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("head_bias", [False, True])
def test_the_cap_comes_after_the_bias_and_before_the_ban(head_bias):
    head, hidden, logits = head_and_hidden(9, head_bias=head_bias)
    tokens = torch.arange(9)
    torch.testing.assert_close(head.token_logits(hidden, tokens), capped(logits).diagonal())
    with torch.no_grad():
        found = head.banning(MASK).logits(hidden)
    torch.testing.assert_close(found[:, :MASK], capped(logits)[:, :MASK])
    assert found[:, MASK].isneginf().all()


@torch.no_grad()
def test_tokens_are_drawn_from_the_capped_distribution():
    draws, temperature = 20_000, 0.7
    head, hidden, logits = head_and_hidden(1)
    wanted = capped(logits[0, :MASK])
    params = SamplingParams(
        torch.full([draws], temperature), torch.ones(draws), torch.arange(draws)
    )
    draw = head.banning(MASK).sample(hidden.expand(draws, -1).contiguous(), params)
    torch.testing.assert_close(draw.confidence[0].float(), wanted.softmax(0).max())
    torch.testing.assert_close(draw.log_normaliser[0].float(), wanted.logsumexp(0))
    frequencies = draw.token.bincount(minlength=MASK) / draws
    torch.testing.assert_close(frequencies, (wanted / temperature).softmax(0), atol=0.012, rtol=0)
    assert (frequencies - (logits[0, :MASK] / temperature).softmax(0)).abs().max() > 0.05


def test_generation_reads_the_cap():
    """Under a tiny cap no token is confident, so only a block's last pass can finish it."""
    model = random_model()
    model.untied_head.data *= 100
    options = {"max_tokens": 4, "refinement_steps": 4, "temperature": 0, "threshold": 0.5}
    assert language_model(model, diffusion_config()).generate([1], **options).forward_passes == 1
    model.config = dataclasses.replace(model.config, logit_soft_cap=0.01)
    assert language_model(model, diffusion_config()).generate([1], **options).forward_passes == 4


def test_the_loss_and_its_gradients_are_of_the_capped_logits():
    def cross_entropy(logits, targets):
        return F.cross_entropy(logits, targets, reduction="none")

    head, hidden, logits = head_and_hidden(11)
    targets, weights = torch.randint(MASK, [11]), torch.rand(11)
    total, (losses,) = head.loss(hidden, [HeadTerm(cross_entropy, weights, (targets,))])
    wanted = cross_entropy(capped(logits), targets)
    torch.testing.assert_close(losses.float(), wanted)
    torch.testing.assert_close(
        torch.autograd.grad(total, (hidden, head.weight)),
        torch.autograd.grad((weights * wanted).sum(), (hidden, head.weight)),
    )
