"""What each decoding rule decides, on models whose predictions are known."""

import math

import pytest
import torch
from helpers import Scripted, diffusion_config, language_model

from mercury.diffusion.schedules import Cosine, Geometric, LogLinear
from mercury.model.head import Head

# Two tokens that mostly agree: deciding both at once cannot get this right.
JOINT = torch.tensor(
    [[0.42, 0.02, 0.02], [0.01, 0.3, 0.01], [0.04, 0.0, 0.18]], dtype=torch.float64
)


def exact_denoiser(noise, scores):
    """For whole sequences of a prompt token and the two tokens of JOINT."""
    vocab = 3 + (noise == "absorbing")

    def logits(tokens, layout, sigma):
        pair, hit = tokens.view(-1, 3)[:, 1:], -torch.expm1(-sigma.view(-1, 3)[:, 1:, None])
        same = (pair[..., None] == torch.arange(3)).double()
        if noise == "absorbing":
            evidence = torch.where(pair[..., None] == 3, 1.0, same)
        else:
            evidence = (1 - hit) * same + hit / 3
        others = torch.stack([evidence[:, 1] @ JOINT.T, evidence[:, 0] @ JOINT], 1)
        others = others / others.sum(2, keepdim=True)
        if scores == "free" and noise == "absorbing":
            others = 3 * others
        elif scores == "free":
            noised = (1 - hit) * others + hit / 3
            others = noised / noised.gather(2, pair[..., None])
        padded = torch.nn.functional.pad(others.log().clamp(min=-60), (0, vocab - 3, 1, 0))
        return padded.flatten(0, 1)

    return Scripted(vocab, logits, time_conditioning=True)


@pytest.mark.parametrize(
    ("noise", "sampler", "scores", "schedule", "top_p"),
    [
        ("absorbing", "euler", "normalised", LogLinear(), 1),
        ("absorbing", "analytic", "free", Cosine(), 1),
        ("uniform", "euler", "free", Geometric(1e-2, 8), 1),
        ("uniform", "analytic", "normalised", Geometric(1e-2, 8), 1),
        ("uniform", "analytic", "free", LogLinear(), 0.99999),  # steps towards a drawn token
    ],
)
def test_sampling_converges_to_the_data_as_steps_grow(noise, sampler, scores, schedule, top_p):
    model = exact_denoiser(noise, scores)
    config = diffusion_config(
        model.head.vocab_size,
        noise,
        2,
        schedule,
        scores=scores,
        whole_sequence=True,
        next_token_weight=0,
    )
    options = {"sampler": sampler, "max_tokens": 2, "temperature": 1, "top_p": top_p}

    def distance(steps, count=2000):
        replies = language_model(model, config).generate(
            [[0]] * count,
            seed=list(range(count)),
            batch_size=count,
            refinement_steps=steps,
            **options,
        )
        seen = torch.tensor([3 * r.token_ids[0] + r.token_ids[1] for r in replies])
        return (seen.bincount(minlength=9) / count - JOINT.flatten()).abs().sum() / 2

    one, few, many = distance(1), distance(4), distance(28)
    assert one > 0.45 and one > few > many
    assert many < 0.045  # 2,000 exact draws are about 0.02 away


def with_margins(margins, vocab=4):
    """A model that prefers token 0 at each slot of a block by the given margin."""
    table = torch.zeros(len(margins), vocab)
    table[:, 0] = torch.tensor(margins)
    model = Scripted(vocab, lambda _, layout, sigma: table[(layout.position - 1) % len(margins)])
    return model, language_model(model, diffusion_config(vocab, block_size=len(margins)))


@pytest.mark.parametrize("sampler", ["threshold", "confidence", "entropy"])
@pytest.mark.parametrize("temperature", [0, 0.01, 0.1])
@pytest.mark.parametrize("top_p", [1, 0.5])
def test_the_order_comes_from_the_raw_distribution(sampler, temperature, top_p):
    model, lm = with_margins([2.0, 2.5])
    lm.generate([0], sampler=sampler, temperature=temperature, top_p=top_p, max_tokens=2)
    assert model.selected == [[1, 2], [1]]


def test_threshold_settles_all_that_is_sure_and_the_last_pass_the_rest():
    model, lm = with_margins([9.0, 1.0, 9.0, 2.0, 9.0, 0.5, 9.0, 1.5])
    lm.generate([0], max_tokens=8, refinement_steps=4)
    assert model.selected == [[1, 2, 3, 4, 5, 6, 7, 8], [2, 4, 6, 8], [2, 6, 8], [2, 6]]
    assert lm.generate([0], max_tokens=8, threshold=0).forward_passes == 1
    assert lm.generate([0], max_tokens=8, threshold=1, refinement_steps=99).forward_passes == 8


@pytest.mark.parametrize(("steps", "left"), [(4, [10, 7, 4, 2]), (3, [10, 6, 3]), (1, [10])])
def test_confidence_settles_an_equal_share(steps, left):
    model, lm = with_margins([9.0] * 10)
    lm.generate([0], sampler="confidence", max_tokens=10, refinement_steps=steps)
    assert list(map(len, model.selected)) == left


def test_entropy_and_confidence_can_disagree():
    table = torch.tensor([[0.6, 0.1, 0.1, 0.1, 0.1, 1], [0.5, 0.5, 1e-9, 1e-9, 1e-9, 1]]).log()
    for sampler, last in (("confidence", [2]), ("entropy", [1])):
        model = Scripted(6, lambda _, layout, sigma: table[(layout.position - 1) % 2])
        lm = language_model(model, diffusion_config(6, block_size=2))
        lm.generate([0], sampler=sampler, max_tokens=2)
        assert model.selected[1] == last


@pytest.mark.parametrize(
    "sampler", ["threshold", "confidence", "euler", "analytic", "autoregressive"]
)
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_prefers_the_mask_ends_without_one(sampler, temperature):
    model = Scripted(5, lambda tokens, *_: 100 * torch.eye(5)[4].expand(len(tokens), 5))
    lm = language_model(model, diffusion_config(5))
    out = lm.generate([0], sampler=sampler, temperature=temperature, max_tokens=30, seed=0)
    assert len(out.token_ids) == 30 and 4 not in out.token_ids and out.finish_reason == "length"


@pytest.mark.parametrize(
    "steps", [10, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.long])]
)
def test_many_steps_do_not_lower_the_temperature(steps):
    vocab, tokens = 50_002, 2400 if steps == 10 else 400 * 3
    model = Scripted(2, lambda tokens, *_: torch.ones(len(tokens), 1))
    model.config = type(model.config)(vocab, 512, layers=1, head_width=2)
    model.head = Head(torch.zeros(vocab, 1))
    model.head.weight[0] = math.log(50_000)
    lm = language_model(model, diffusion_config(vocab, block_size=100))
    options = {"temperature": 1, "top_p": 1, "max_tokens": 100, "refinement_steps": steps}
    replies = lm.generate(
        [[0]] * (tokens // 100),
        sampler="analytic",
        seed=list(range(tokens // 100)),
        batch_size=1,
        **options,
    )
    tail = sum(token != 0 for reply in replies for token in reply.token_ids)
    assert tail / tokens == pytest.approx(0.5, abs=0.03)
