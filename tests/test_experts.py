"""Mixture of experts: the layer against a loop over tokens, and its balancing."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import diffusion_config, document, language_model, random_model

from mercury import MercuryError
from mercury.diffusion.layout import Row, make_batch
from mercury.diffusion.objective import Objective
from mercury.model.config import MoEConfig
from mercury.training.config import BalanceConfig, balance_for
from mercury.training.routing import Balancer, RoutingStats

KINDS = {
    "default": MoEConfig(),
    "odd sizes": MoEConfig(5, 3, 7, shared=2),
    "one active": MoEConfig(4, 1, 8),
    "one expert": MoEConfig(1, 1, 8),
    "sigmoid": MoEConfig(6, 2, 16, router="sigmoid"),
    "groups": MoEConfig(16, 4, 8, 1, router="sigmoid", groups=4, active_groups=2, routed_scale=2.5),
}
CONFIG = diffusion_config()


def one_token(layer, x):
    moe = layer.router.config

    def mlp(gate_up, out):
        gate, up = (gate_up @ x).chunk(2)
        return out @ (F.silu(gate) * up)

    logits = layer.router.weight @ x
    scores = logits.softmax(0) if moe.router == "softmax" else logits.sigmoid()
    merit = (scores if moe.router == "softmax" else scores + layer.router.bias).tolist()
    size = moe.experts // moe.groups
    groups = [range(first, first + size) for first in range(0, moe.experts, size)]
    groups.sort(key=lambda group: -sum(sorted(merit[e] for e in group)[-2:]))
    allowed = [expert for group in groups[: moe.active_groups] for expert in group]
    chosen = sorted(allowed, key=lambda expert: -merit[expert])[: moe.active]
    total = scores[chosen].sum() if moe.active > 1 else 1
    weights = layer.experts.up.weight, layer.experts.out.weight
    out = sum(scores[e] / total * mlp(weights[0][e], weights[1][e]) for e in chosen)
    shared = mlp(layer.shared.up.weight, layer.shared.out.weight) if moe.shared else 0
    return moe.routed_scale * out + shared


def batch_of(*lengths):
    answers = [[(7 * index) % 23 for index in range(length)] for length in lengths]
    return make_batch([Row([document([1], one)], [len(one)]) for one in answers], CONFIG)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [32, 10])
def test_the_layer_is_a_loop_over_tokens_in_value_and_gradient(kind, width):
    layer = random_model(moe=KINDS[kind], width=width).layers[0].mlp.body
    if layer.router.bias is not None:
        layer.router.bias.normal_(std=0.2)
    x = torch.randn(3, 11, width, requires_grad=True)
    naive, exact = copy.deepcopy(layer).double(), x.detach().double().requires_grad_()
    ours = layer(x)[0]
    theirs = torch.stack([one_token(naive, token) for token in exact.flatten(0, 1)]).view_as(x)
    push = torch.randn_like(ours)
    found = ours, *torch.autograd.grad(ours, [x, *layer.parameters()], push)
    wanted = theirs, *torch.autograd.grad(theirs, [exact, *naive.parameters()], push.double())
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=1e-4, check_dtype=False)


def test_no_token_is_dropped_when_all_want_the_same_experts():
    layer = random_model(moe=MoEConfig()).layers[0].mlp.body
    x = torch.randn(32)
    torch.testing.assert_close(layer(x.expand(500, 32))[0], layer(x[None])[0].expand(500, 32))


def test_leading_layers_stay_dense():
    model, routes = random_model(layers=3, moe=MoEConfig(4, dense_layers=1)), []
    batch = batch_of(5)
    model(batch.tokens, batch.layout, report=routes.append)
    assert [layer.spec.moe is not None for layer in model.layers] == [False, True, True]
    assert len(routes) == 2


@pytest.mark.parametrize("kind", ["default", "groups"])
@pytest.mark.parametrize("sampler", ["threshold", "autoregressive"])
def test_replies_depend_on_neither_the_cache_nor_the_batch(kind, sampler):
    lm = language_model(random_model(moe=KINDS[kind]), CONFIG)
    prompts, options = [[3], [5, 1, 4, 1], [*range(20)] * 3], {"seed": 0, "max_tokens": 16}
    alone = [lm.generate(prompt, sampler=sampler, cache="none", **options) for prompt in prompts]
    assert lm.generate(prompts, sampler=sampler, **options) == alone


@pytest.mark.parametrize("lengths", [(9, 30), (0,)])
def test_every_weight_gets_a_gradient_even_if_its_expert_is_unused(lengths):
    model = random_model(moe=MoEConfig())
    balancer = Balancer(model.config, balance_for(model.config.moe, {}))
    with torch.autocast("cpu", torch.bfloat16):
        loss = Objective(CONFIG, 24).loss(model, batch_of(*lengths), balancer)
    loss.total.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert not model.layers[1].mlp.body.experts.out.weight.grad.flatten(1).any(1).all()


def test_the_routers_loss_is_the_switch_loss_and_the_z_loss():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    model, batch, routes = random_model(layers=1, moe=MoEConfig(8)), batch_of(40), []
    model(batch.tokens, batch.layout, report=routes.append)
    balancer, sigma = Balancer(model.config, BalanceConfig(3, 0.5)), batch.uniforms.time
    balancer(routes, batch, sigma)
    balancer.finish_step(model, lambda tensor: tensor, 1)
    logits = routes[0].logits
    switch = load_balancing_loss_func((logits,), 8, 2) / 2  # theirs counts each of the 2 choices
    wanted = 3 * (switch - 1) + 0.5 * logits.logsumexp(1).square().mean()
    assert balancer(routes, batch, sigma).item() / 40 == pytest.approx(wanted.item(), rel=1e-5)


def test_padding_and_neighbours_do_not_count():
    model = random_model(moe=MoEConfig(8))
    load = 2 * torch.rand(2, 8)

    def observed(*batches):
        balancer = Balancer(model.config, BalanceConfig(1, 1))
        balancer.load.copy_(load)
        totals = [Objective(CONFIG, 24).loss(model, batch, balancer).total for batch in batches]
        return sum(totals), balancer.finish_step(model, lambda x: x, 1), balancer.load

    padded, apart = observed(batch_of(6, 16)), observed(batch_of(6), batch_of(16))
    torch.testing.assert_close(padded, apart, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("router", "balance"),
    [("softmax", BalanceConfig(loss_weight=20)), ("sigmoid", BalanceConfig(bias_rate=0.01))],
)
def test_balancing_evens_the_load(router, balance):
    def busiest(balance):
        model, batch = random_model(moe=MoEConfig(8, router=router)), batch_of(80, 81)
        routers = [layer.mlp.body.router.weight for layer in model.layers]
        balancer, optimizer = Balancer(model.config, balance), torch.optim.Adam(routers, 0.01)
        for _ in range(40):
            optimizer.zero_grad()
            Objective(CONFIG, 24).loss(model, batch, balancer).total.sum().backward()
            optimizer.step()
            figures = balancer.finish_step(model, lambda tensor: tensor, 1)
        return figures["experts/busiest"]

    assert busiest(balance) < min(1.5, 0.75 * busiest(BalanceConfig()))


def test_the_tally_sorts_tokens_by_noise_level():
    model, batch, routes = random_model(layers=1, moe=MoEConfig(4)), batch_of(8), []
    model.layers[0].mlp.body.router.weight.data.zero_()
    model(batch.tokens, batch.layout, report=routes.append)
    tally = RoutingStats(model.config, torch.device("cpu"))
    tally.add(routes, batch, torch.where(batch.layout.block_start < 5, 0.1, 30.0))
    assert tally.load[0].sum(1).tolist() == [2 * 9, 2 * 4, 0, 0, 2 * 4]
    figures = tally.metrics()
    assert (figures["experts/idle"], figures["experts/clean/busiest"]) == (2, 2)
    assert figures["experts/noise_75-100/entropy"] == pytest.approx(torch.tensor(4.0).log())
    assert "experts/noise_25-50/entropy" not in figures


@pytest.mark.parametrize(
    ("moe", "message"),
    [
        ({"experts": 4, "active": 5}, "exceeds the 4 experts"),
        ({"groups": 3}, "must be a multiple"),
        ({"groups": 2, "active_groups": 3}, "exceeds model.moe.groups"),
        ({"experts": 8, "groups": 8}, "exceeds the 1 experts"),
        ({"dense_layers": 2}, "leaves no experts"),
    ],
)
def test_an_impossible_mixture_is_refused(moe, message):
    with pytest.raises(MercuryError, match=message):
        random_model(moe=moe)
