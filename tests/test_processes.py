"""Schedules, score entropy and predictors, against SEDD's own outputs and dense matrices."""

import json
import math

import pytest
import torch
from helpers import ROOT

from mercury.diffusion.processes import Absorbing, Uniform
from mercury.diffusion.schedules import SCHEDULES, Cosine, Geometric, LogLinear

REFERENCE = json.loads((ROOT / "tests/reference/score_entropy.json").read_text())
TOKENS = REFERENCE["num_tokens"]
NOISES = ["absorbing", "uniform"]


def f64(values):
    return torch.tensor(values, dtype=torch.float64)


def close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-9, rtol=1e-9)


def process_for(noise, free=True):
    return Absorbing(TOKENS + 1, free, TOKENS) if noise == "absorbing" else Uniform(TOKENS, free)


def schedule_for(name):
    parameters = {
        k: v for k, v in REFERENCE["schedules"][name].items() if isinstance(v, float | int)
    }
    return SCHEDULES[name](**parameters)


def logits_for(noise, log_score, sigma):
    """The head output that stands for these log-scores."""
    return log_score + math.log(TOKENS * math.expm1(sigma)) if noise == "absorbing" else log_score


@pytest.mark.parametrize("name", ["loglinear", "geometric"])
def test_schedule_matches_sedd(name):
    case, schedule = REFERENCE["schedules"][name], schedule_for(name)
    close(schedule.sigma(f64(case["t"])), f64(case["sigma"]))
    close(schedule.rate(f64(case["t"])), f64(case["dsigma_dt"]))


@pytest.mark.parametrize("schedule", [LogLinear(), Cosine(), Geometric()])
def test_rate_is_the_derivative_of_sigma(schedule):
    t = torch.linspace(0.001, 1, 50, dtype=torch.float64, requires_grad=True)
    (derivative,) = torch.autograd.grad(schedule.sigma(t).sum(), t)
    close(schedule.rate(t), derivative)
    low, high = schedule.span()
    assert low < 2e-3 and high > 6.9


@pytest.mark.parametrize("noise", NOISES)
def test_score_entropy_matches_sedd(noise):
    process = process_for(noise)
    for case in REFERENCE["graphs"][noise]["score_entropy"]:
        clean, noisy = torch.tensor(case["x0"]), torch.tensor(case["xt"])
        logits = logits_for(noise, f64(case["log_score"]), case["sigma"])
        loss = process.score_entropy(logits, noisy, clean, f64(case["sigma"]).expand(5))
        close(loss * process.scored(noisy != clean), f64(case["score_entropy"]))


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("predictor", ["euler", "analytic"])
def test_predictor_matches_sedd(noise, predictor):
    process, analytic = process_for(noise), predictor == "analytic"
    for case in REFERENCE["graphs"][noise]["steps"]:
        step = schedule_for(case["schedule"]).step(f64([case["t"]] * 5), f64(case["dt"]))
        noisy, wanted = torch.tensor(case["xt"]), f64(case[predictor])
        logits = logits_for(noise, f64(case["log_score"]), case["sigma"])
        if noise == "uniform":
            close(process.step_weights(logits, noisy, step, analytic), wanted)
            continue
        logits = process.without_mask(logits)
        chance = process.unmask_probability(logits.logsumexp(1), step, analytic)
        weights = chance[:, None] * logits.softmax(1)
        weights[:, TOKENS] = 1 - chance
        stays = torch.eye(TOKENS + 1, dtype=torch.float64)[noisy]
        close(torch.where(noisy[:, None] == TOKENS, weights, stays), wanted)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("sigma", [0.01, 0.7, 5.0])
def test_score_entropy_is_the_bregman_divergence_over_the_rate_matrix(noise, free, sigma):
    process, rates = process_for(noise, free), f64(REFERENCE["graphs"][noise]["rate_matrix"])
    transition = torch.linalg.matrix_exp(sigma * rates)
    torch.manual_seed(0)
    for clean in range(TOKENS):
        for noisy in [TOKENS] if noise == "absorbing" else range(TOKENS):
            logits = 2 * torch.randn(1, len(rates), dtype=torch.float64)
            here, level = torch.tensor([noisy]), f64([sigma])
            score = process.log_score(logits, here, level)[0].exp()
            ratio = transition[:, clean] / transition[noisy, clean]
            terms = rates[noisy] * (score - ratio * score.log() + ratio.xlogy(ratio) - ratio)
            terms[noisy] = 0
            close(process.score_entropy(logits, here, torch.tensor([clean]), level)[0], terms.sum())


@pytest.mark.parametrize("noise", NOISES)
def test_normalised_logits_of_the_true_distribution_give_the_true_scores(noise):
    process, rates = process_for(noise, False), f64(REFERENCE["graphs"][noise]["rate_matrix"])
    data = torch.zeros(len(rates), dtype=torch.float64)
    data[:TOKENS] = torch.arange(1, TOKENS + 1, dtype=torch.float64) / 28
    noised = torch.linalg.matrix_exp(0.4 * rates) @ data
    noisy = len(rates) - 1
    found = process.log_score(data.log()[None], torch.tensor([noisy]), f64([0.4]))
    close(found[0], (noised / noised[noisy]).log())


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("schedule", [LogLinear(), Cosine(), Geometric()])
def test_extreme_bfloat16_logits_give_a_finite_loss_and_gradient(noise, free, schedule):
    process = process_for(noise, free)
    signs = torch.randint(2, (64, process.vocab_size), generator=torch.manual_seed(0))
    logits = (160 * signs - 80).bfloat16().requires_grad_()
    t = f64([1e-3, 1.0]).repeat(32)
    noisy, clean = process.pure_noise(torch.rand(64)), torch.randint(TOKENS, (64,))
    loss = process.score_entropy(logits.float(), noisy, clean, schedule.sigma(t))
    (loss * schedule.rate(t)).sum().backward()
    assert loss.isfinite().all() and logits.grad.isfinite().all()
