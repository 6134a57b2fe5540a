"""`experiment=drafter`: adapters that only noisy tokens meet, taught by the clean stream."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import (
    EXPERTS,
    QUICK,
    diffusion_config,
    document,
    logged,
    merged,
    random_model,
    refusal,
    state_of,
    write_rows,
)

import mercury
from mercury.diffusion.layout import Row, make_batch
from mercury.diffusion.objective import Objective
from mercury.model.config import MoEConfig
from mercury.training.adapters import add_lora, with_drafter
from mercury.training.config import LoraConfig

ROWS = [
    Row([document([1, 2], range(3, 12)), document([4], [5, 6, 7])], [0]),
    Row([document([3, 2, 1], range(9, 3, -1))], [1]),
]


@pytest.mark.parametrize("moe", [None, MoEConfig(4, 2, 16, shared=1)])
@torch.no_grad()
def test_a_drafter_changes_every_noisy_state_and_no_bit_of_a_clean_one(moe):
    plain, batch = random_model(moe=moe, qkv_bias=True), make_batch(ROWS[:1], diffusion_config())
    before, model = plain(batch.tokens, batch.layout), with_drafter(plain, 3, 0)
    assert model(batch.tokens, batch.layout).equal(before)
    for name, parameter in model.named_parameters():
        if ".drafter." in name:
            parameter.normal_(std=0.2)
    after, clean = model(batch.tokens, batch.layout), batch.layout.is_clean
    torch.testing.assert_close(after[clean], before[clean], atol=1e-5 * bool(moe), rtol=0)
    assert ((after - before).abs().amax(2)[~clean] > 0.01).all()

    add_lora(model, LoraConfig(2), 0)  # a later LoRA keeps it
    again = merged(model, LoraConfig(2))
    assert again(batch.tokens, batch.layout).equal(after)


def test_the_loss_is_the_divergence_from_a_separate_causal_pass():
    config = diffusion_config(targets="clean_stream", next_token_weight=1e-30, min_time=0.5)
    model, objective, batch = random_model(), Objective(config, 24), make_batch(ROWS, config)
    loss = objective.loss(model, batch)
    found = torch.autograd.grad(loss.total, model.embedding)[0]

    noised, wanted, filler = objective.add_noise(batch, 0.5), 0, 0
    logs = (model(noised.tokens, batch.layout) @ model.head.weight.T)[..., :23].log_softmax(2)
    causal = dataclasses.replace(
        config, objective=diffusion_config(score_entropy_weight=0).objective
    )
    for row, slot in noised.scored.nonzero().tolist():
        own = ROWS[row].documents[batch.layout.document[row, slot]]
        position = batch.layout.position[row, slot]
        if position < len(own.tokens):
            alone = make_batch([Row([own], [0])], causal)
            hidden = model(alone.tokens, alone.layout)[0, position - 1].detach()
            teacher = (hidden @ model.head.weight.detach().T)[:23].softmax(0)
            nats = (teacher * (teacher.log() - logs[row, slot])).sum()
        else:
            nats, filler = -logs[row, slot, own.tokens[-1]], filler + 1
        wanted += nats * noised.weight[row, slot] / noised.sigma[row, slot].expm1()
    assert filler and loss.total.item() == pytest.approx(wanted.item(), rel=1e-4)
    torch.testing.assert_close(
        found, torch.autograd.grad(wanted, model.embedding)[0], atol=1e-3, rtol=1e-3
    )
    plain = Objective(diffusion_config(), 24).bound(model, batch)
    assert objective.bound(model, batch).score_entropy.equal(plain.score_entropy)


@pytest.mark.parametrize("shape", [[], [*EXPERTS, "model.moe.experts=4"]], ids=["dense", "experts"])
def test_training_saves_passes_and_changes_no_reply(train, tmp_path, shape):
    rows = [{"prompt": f"Ava has {n}", "response": "a b c d e f g h i j k l m"} for n in range(40)]
    data = f"data.path={write_rows(tmp_path / 'a.jsonl', rows)}"
    quiet = ["trainer.val_samples=0", "optimizer.lr=0.02"]
    base = train(
        "base", *QUICK, *shape, data, *quiet, "objective=autoregressive", "trainer.max_steps=40"
    )
    command = ["experiment=drafter", f"init_from={base}/export", data, "drafter.rank=8", *quiet]
    train("a", *command, "trainer.max_steps=20")
    run_dir = train("a", *command, "trainer.max_steps=60")
    trained = [name for name in state_of(run_dir) if not name.endswith("router.bias")]
    assert all(".drafter." in name or name.endswith("noisy_offset") for name in trained)
    causal = logged(run_dir, "val/causal")
    assert causal[60] == pytest.approx(causal[0], abs=1e-6)

    old, new = mercury.load(base / "export"), mercury.load(run_dir / "export")
    assert all(new.model.state_dict()[k].equal(x) for k, x in old.model.state_dict().items())
    prompts = [f"Ava has {n}" for n in range(50, 56)]
    for options in ({"temperature": 0}, {"temperature": 1.2, "seed": 1}):
        wanted, found = (lm.generate(prompts, **options) for lm in (old, new))
        assert [out.token_ids for out in found] == [out.token_ids for out in wanted]
        assert sum(o.forward_passes for o in found) < 0.8 * sum(o.forward_passes for o in wanted)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("lora.rank=2", "lora.rank would change the clean stream"),
        ("balance.loss_weight=1", "balance would change the clean stream"),
        ("objective.whole_sequence=true", "needs objective=block"),
        ("objective.scores=free", "needs objective=block"),
        ("init_from=null", "drafter.rank adapts a trained model"),
    ],
)
def test_what_would_break_the_promise_is_refused(export, text, tmp_path, option, cause):
    command = ["experiment=drafter", f"init_from={export}", text[1], f"run_dir={tmp_path}/a"]
    assert cause in refusal("train", *command, option)


def test_filler_learns_the_end_token_where_the_next_reply_has_its_position():
    config = diffusion_config(block_size=8, targets="clean_stream", min_time=1 - 1e-9)
    model, objective = random_model(), Objective(config, 24)
    first_turn = document([1], [2, 0])
    second_turn = document([1, 2, 0, 3], [4, 5, 0])
    both = second_turn._replace(target=np.array([0, 1, 1, 0, 1, 1, 1], bool))

    def nats(turn):
        return objective.loss(model, make_batch([Row([turn], [0])], config)).score_entropy.item()

    assert nats(both) == pytest.approx(nats(first_turn) + nats(second_turn), rel=1e-3)


def test_every_adapter_of_a_self_conditioned_model_has_a_gradient():
    model, config = random_model(self_conditioning=True, drafter_rank=2), diffusion_config()
    batch = make_batch([Row([document([1, 2], range(12))], [0])], config)
    Objective(config, 24).loss(model, batch).total.sum().backward()
    assert [x for x, y in model.named_parameters() if "drafter" in x and y.grad is None] == []
