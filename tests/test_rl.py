"""Reinforcement learning: its gradient against enumeration, and whole runs."""

import collections
import itertools
import math
import types

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    AfterStep,
    CutOff,
    cut_off_after,
    diffusion_config,
    document,
    language_model,
    logged,
    mercury_cli,
    random_model,
    refusal,
    state_of,
    write_rows,
)
from test_scale import STRATEGIES, on_ranks

import mercury
from mercury.evaluation.rewards import TaskReward
from mercury.extend import Grade, Item, QuestionTask
from mercury.model.attention import Layout
from mercury.model.config import MoEConfig
from mercury.schema import ByteSize
from mercury.training.config import RLConfig, balance_for
from mercury.training.rl import rollouts as rollouts_module
from mercury.training.rl.objective import PolicyObjective
from mercury.training.rl.rollouts import Rollout, RolloutMaker, advantages
from mercury.training.routing import Balancer

VOCAB, END, MASK, PROMPT = 4, 0, 3, [1, 2]
# Every reply of at most two tokens.
REPLIES = [(END,), *itertools.product((1, 2), (END, 1, 2))]
REWARDS = dict(zip(REPLIES, [0.0, 1.0, 0.3, 0.0, 0.0, 1.0, 0.6], strict=True))
UNBIASED = {"advantage": "leave_one_out", "other_stream_weight": 0}


@pytest.fixture
def model():
    return random_model(VOCAB, layers=1, width=8, heads=2, head_width=4, mlp_width=8)


def gradient(model, value):
    parts = torch.autograd.grad(value, [*model.parameters()], materialize_grads=True)
    return torch.cat([part.flatten() for part in parts]).double()


def assert_near(found, wanted, share):
    assert (found - wanted).norm() < share * wanted.norm()


def token_log_probs(model, reply, temperature=1.0):
    tokens = torch.tensor([[*PROMPT, *reply]])
    position = torch.arange(tokens.shape[1])[None]
    hidden = model(tokens, Layout(0 * tokens, position, position, position >= 0))[0]
    logits = (hidden @ model.head.weight.T)[len(PROMPT) - 1 : -1, :MASK] / temperature
    return logits.log_softmax(1)[range(len(reply)), reply].double()


def exact_bound(model, reply):
    """Minus the bound of a reply that is one block, by a sum over every set of masks."""
    count, start = len(reply), len(PROMPT)
    position = torch.arange(start + count)[None]
    layout = Layout(0 * position, position, position.clamp(max=start), position < start)
    total = 0
    for size in range(1, count + 1):
        for masked in itertools.combinations(range(count), size):
            noisy = [MASK if index in masked else token for index, token in enumerate(reply)]
            hidden = model(torch.tensor([PROMPT + noisy]), layout)[0, start:]
            log_probs = (hidden @ model.head.weight.T)[:, :MASK].log_softmax(1)
            total += sum(log_probs[i, reply[i]] for i in masked) / (size * math.comb(count, size))
    return total


def objective_of(**options):
    return PolicyObjective(RLConfig(**options), diffusion_config(VOCAB, block_size=3), VOCAB)


def rollout(reply, advantage, seed=0, **fields):
    return Rollout(document(PROMPT, reply, ends=reply[-1] == END), (seed,), advantage, **fields)


def loss_of(objective, model, rollouts, is_on_policy=True):
    return objective.loss(model, objective.batch(rollouts, is_on_policy)).total.sum()


def expected_reward(model, temperature):
    return sum(r * token_log_probs(model, y, temperature).sum().exp() for y, r in REWARDS.items())


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_the_mean_gradient_over_all_groups_is_the_exact_one(model, temperature):
    options = {"likelihood": "grpo", "temperature": temperature, **UNBIASED}
    chance = {y: token_log_probs(model, y, temperature).sum().exp().item() for y in REPLIES}
    assert sum(chance.values()) == pytest.approx(1)
    rollouts = []
    for group in itertools.product(REPLIES, repeat=3):
        rows = [{"reward": REWARDS[reply], "correct": False} for reply in group]
        weight = math.prod(chance[reply] for reply in group) / len(group)
        of_group = advantages(rows, RLConfig(**options))
        rollouts += [rollout(y, weight * a) for y, a in zip(group, of_group, strict=True)]
    found = -gradient(model, loss_of(objective_of(**options), model, rollouts))
    wanted = gradient(model, expected_reward(model, temperature))
    print("relative error", ((found - wanted).norm() / wanted.norm()).item())
    assert_near(found, wanted, 1e-4)


class Enumerable(QuestionTask):
    max_tokens = 2

    def items(self):
        return {0: Item("?")}

    def prompter(self, items, model):
        return lambda item: PROMPT

    def stop(self, chat):
        return ()

    def grade(self, item, text):
        return Grade(text, False)


def maker_of(lm, **options):
    task = Enumerable()
    config = types.SimpleNamespace(
        rl=RLConfig(likelihood="grpo", **options),
        seed=0,
        data=types.SimpleNamespace(max_length=200),
        build_reward=TaskReward,
    )
    return RolloutMaker(config, types.SimpleNamespace(task=task, items=task.items()), lm)


@pytest.mark.parametrize("sampler", ["autoregressive", "verified"])
def test_rollouts_follow_the_likelihood_whatever_the_checkpoints_filters(model, sampler):
    defaults = {"top_p": 0.3, "top_k": 1, "repetition_penalty": 3.0}
    lm = language_model(model, diffusion_config(VOCAB), (END,), decoding=defaults)
    maker = maker_of(lm, temperature=0.7, group_size=40, sampler=sampler)
    groups = maker.groups(lm, 0, dict.fromkeys(range(50), 0))
    counts = collections.Counter(
        tuple(x.document.tokens[len(PROMPT) :]) for group in groups for x in group.rollouts
    )
    assert counts.keys() <= set(REPLIES)
    for reply in REPLIES:
        chance = token_log_probs(model, reply, 0.7).sum().exp().item()
        assert abs(counts[reply] - 2000 * chance) < 4 * math.sqrt(2000 * chance) + 1


def test_a_group_computes_its_prompts_full_pages_once(monkeypatch):
    monkeypatch.setattr(Enumerable, "prompter", lambda *_: lambda item: [1, 2] * 65)
    lm = language_model(random_model(VOCAB, context_length=200), diffusion_config(VOCAB), (END,))
    (group,) = maker_of(lm, group_size=4).groups(lm, 0, {0: 0})
    first, *others = [row["flops"] for row in group.rows]
    assert max(others) < first / 10


def test_the_mean_gradient_over_masks_is_that_of_the_exact_bound(model):
    objective = objective_of(likelihood="espo", noise_samples=3, **UNBIASED)
    replies = {(1, 2, END): 1.0, (2, 2, 1): -0.5}
    rollouts = [rollout(y, a / 1500, seed) for y, a in replies.items() for seed in range(1500)]
    wanted = gradient(model, sum(a * exact_bound(model, y) for y, a in replies.items()))
    assert_near(-gradient(model, loss_of(objective, model, rollouts)), wanted, 0.05)


def test_clipping_and_the_kl_equal_grpos_formula(model):
    rng, rollouts, wanted = np.random.default_rng(0), [], 0
    for reply in REPLIES * 3:
        new, advantage = token_log_probs(model, reply), rng.normal()
        old, reference = (new.detach() + torch.tensor(rng.normal(0, 0.4, len(reply))) for _ in "ab")
        rollouts.append(rollout(reply, advantage, old=old.tolist(), reference=reference.tolist()))
        ratio, gap = (new - old).exp(), reference - new
        surrogate = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        wanted += (0.3 * (gap.exp() - gap - 1) - surrogate).sum()
    objective = objective_of(likelihood="grpo", kl_weight=0.3, **UNBIASED)
    output = objective.loss(model, objective.batch(rollouts, False))
    assert output.metrics["loss"][0].item() == pytest.approx(wanted.item(), rel=1e-4)
    assert 0 < output.metrics["clipped"][0] < output.metrics["clipped"][1]
    assert_near(gradient(model, output.total.sum()), gradient(model, wanted), 1e-4)


def test_espo_compares_models_under_the_same_masks(model):
    objective = objective_of(likelihood="espo", kl_weight=0.3, **UNBIASED)
    plain = rollout((1, 2, END), 1.0, seed=5)
    (value,) = objective.log_likelihoods(model, objective.batch([plain]))[0][0].tolist()
    unit = gradient(model, loss_of(objective, model, [plain._replace(reference=[value])]))
    # The factor on that gradient is the ratio, or 0 if it is clipped, less the KL's derivative.
    for old_gap, reference_gap, factor in [(0, 0, 1), (0.1, 0, math.exp(0.1)), (1, 2, -0.6)]:
        moved = plain._replace(old=[value - old_gap], reference=[value - reference_gap])
        others = [rollout((2, 1, 1, 2, 1), 0.0, old=[0.0], reference=[0.0])]
        alone = gradient(model, loss_of(objective, model, others, False))
        together = gradient(model, loss_of(objective, model, [*others, moved], False))
        assert_near(together - alone, factor * unit, 1e-3)


def test_the_other_stream_imitates_only_the_better_rollouts(model):
    rollouts = [rollout((1, END), 1.0), rollout((2, 1), -1.0)]
    with_it, without = (
        gradient(
            model, loss_of(objective_of(likelihood="espo", other_stream_weight=x), model, rollouts)
        )
        for x in (0.5, 0)
    )
    wanted = gradient(model, -0.5 * token_log_probs(model, (1, END)).sum())
    assert_near(with_it - without, wanted, 1e-3)


def test_speed_counts_only_among_right_replies():
    rows = [
        {"reward": float(right), "correct": right, "forward_passes": passes}
        for right, passes in [(True, 2), (True, 8), (False, 1), (False, 9)]
    ]
    fast, slow, *wrong = advantages(rows, RLConfig(speed_weight=0.5))
    assert fast > slow > wrong[0] == wrong[1]
    assert advantages(rows[:2], RLConfig()) == [0, 0]
    assert advantages(rows, RLConfig("espo")) == [1, 1, 0, 0]


PLUGIN = """
from dataclasses import dataclass
from mercury.extend import Reward, register

@register
@dataclass(frozen=True)
class Digits(Reward):
    name = "test_digits"
    is_broken: bool = False

    def score(self, item, row):
        return None if self.is_broken else sum(map(str.isdigit, row["text"]))
"""


@pytest.fixture
def rl(export, tmp_path_factory, monkeypatch):
    """A run whose reward is the number of digits in a reply."""
    folder = tmp_path_factory.getbasetemp() / "reward_plugin"
    folder.mkdir(exist_ok=True)
    (folder / "digits_reward.py").write_text(PLUGIN)
    monkeypatch.setenv("MERCURY_PLUGINS", str(folder))
    return [
        *["experiment=rl", f"init_from={export}", "task=word_problems", "reward=test_digits"],
        *["rl.questions=20", "task.count=4", "data.batch_size=16", "rl.group_size=4", "device=cpu"],
        *["max_tokens=8", "trainer.log_every_n_steps=1", "trainer.max_steps=6"],
    ]


@pytest.mark.parametrize("option", ["rl.likelihood=grpo", "rl.likelihood=espo", "lora.rank=4"])
def test_a_plugins_reward_rises(train, rl, option):
    run_dir = train("run", *rl, option, "trainer.max_steps=25", "optimizer.lr=0.02")
    rewards = list(logged(run_dir, "train/reward").values())
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.5
    for name in "reply_tokens", "no_signal", "tokens_per_forward":
        assert len(logged(run_dir, f"train/{name}")) == 25
    assert list(logged(run_dir, "val/word_problems/accuracy")) == [0, 25]
    assert mercury.load(run_dir / "export").generate("Ava", max_tokens=4).finish_reason


IN_ROUNDS = ["rl.steps_per_round=2", "rl.kl_weight=0.1", "trainer.checkpoint_every_n_steps=1"]


@pytest.mark.parametrize("likelihood", ["grpo", "espo"])
def test_a_run_that_is_cut_off_within_a_round_ends_in_the_same_weights(train, rl, likelihood):
    command = [*rl, *IN_ROUNDS, f"rl.likelihood={likelihood}"]
    for step in 2, 3:
        with pytest.raises(CutOff):
            train("broken", *command, callback=cut_off_after(step))
    broken, whole = train("broken", *command), train("whole", *command)
    torch.testing.assert_close(state_of(broken), state_of(whole), atol=0, rtol=0)
    for name in "train/reward", "train/kl", "total/flops":
        assert logged(broken, name) == logged(whole, name)
    assert logged(whole, "train/kl")[1] == pytest.approx(0, abs=1e-8)
    assert "rl.clip is 0.2" in refusal("train", *command, "rl.clip=0.1", f"run_dir={whole}")


def test_a_round_with_no_signal_is_counted_once_and_moves_no_weight(train, rl, monkeypatch):
    command = [x for x in rl if "max_steps" not in x] + ["trainer.max_tokens=4000"]
    weights, real = [], rollouts_module.advantages

    def only_at_step_three(rows, config):
        return real(rows, config) if len(weights) == 2 else [0.0] * len(rows)

    monkeypatch.setattr(rollouts_module, "advantages", only_at_step_three)
    keep = AfterStep(
        lambda _, module: weights.append(
            torch.cat([x.flatten() for x in module.model.parameters()])
        )
    )
    run_dir = train("run", *command, callback=keep)
    assert [not a.equal(b) for a, b in itertools.pairwise(weights)][:3] == [False, True, False]
    total = list(logged(run_dir, "total/flops").values())[-1]
    assert total == pytest.approx(sum(logged(run_dir, "train/flops").values()))


@pytest.mark.slow
def test_two_ranks_equal_one(train, rl, tmp_path):
    runs = {
        "ddp": ["rl.likelihood=grpo", "trainer.accumulate_grad_batches=2"],
        "fsdp": ["rl.likelihood=espo", "lora.rank=2", *IN_ROUNDS],
        "zero3": ["rl.likelihood=grpo", *IN_ROUNDS],
    }
    commands = [
        [[*rl, *options, *STRATEGIES[name], f"run_dir={tmp_path}/{name}-streamed"], last, None]
        for name, options in runs.items()
        for last in (3, None)
    ]
    # Here the task's own reward gives no signal, so no rank has a rollout to train on.
    commands.append([[*rl, "reward=task", "trainer=fsdp", f"run_dir={tmp_path}/idle"], None, None])
    on_ranks(2, commands)
    for name, options in runs.items():
        one, two = train(name, *rl, *options), tmp_path / f"{name}-streamed"
        for metric in "train/reward", "train/grad_norm":
            assert logged(two, metric) == pytest.approx(logged(one, metric), rel=1e-3)
        weights = [mercury.load(run / "export").model.state_dict() for run in (one, two)]
        print(
            "differs by", max((weights[0][k] - x).abs().max().item() for k, x in weights[1].items())
        )
        torch.testing.assert_close(*weights, atol=2e-5, rtol=0)


def test_a_model_with_one_stream_takes_the_likelihood_that_it_has(train, rl):
    for objective, has, lacks in [("mdlm", "espo", "grpo"), ("autoregressive", "grpo", "espo")]:
        options = f"objective={objective}", "data.max_length=192", "trainer.max_steps=2"
        start = f"init_from={train(objective, *QUICK, *options)}/export"
        run_dir = train(
            f"{objective}-rl", *rl, start, f"rl.likelihood={has}", "trainer.max_steps=2"
        )
        assert all(0 < norm < math.inf for norm in logged(run_dir, "train/grad_norm").values())
        refused = refusal("train", *rl, start, f"rl.likelihood={lacks}", f"run_dir={run_dir}-2")
        assert f"give rl.likelihood={has}" in refused


def test_the_memory_estimate_counts_the_reference_model(rl, capsys):
    def weights(kl_weight):
        mercury_cli("info", *rl, "device=cpu", f"rl.kl_weight={kl_weight}")
        lines = capsys.readouterr().out.splitlines()
        return ByteSize.parse("weights", next(x[20:] for x in lines if x[:20].strip() == "weights"))

    assert weights(0.1) == pytest.approx(2 * weights(0), rel=0.02)


def test_questions_come_from_a_file_without_those_of_validation(rl, tmp_path, capsys):
    rows = [{"question": f"What is {n}?", "answer": f"#### {n}"} for n in range(9)]
    task = "task=gsm8k", f"task.path={write_rows(tmp_path / 'test.jsonl', rows[:3])}"
    command = [x for x in rl if not x.startswith("task")] + [*task, "trainer.max_steps=1"]
    data = f"data.path={write_rows(tmp_path / 'train.jsonl', rows)}"
    mercury_cli("train", *command, data, f"run_dir={tmp_path}/a")
    assert "data: 6 questions" in capsys.readouterr().err
    mercury_cli("train", *command, f"run_dir={tmp_path}/b")
    assert "validation asks the questions that are trained on" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("init_from=null", "init_from is required"),
        ("data.batch_size=6", "multiple of rl.group_size"),
        ("rl.group_size=1", "rl.group_size must be at least 2"),
        ("rl.temperature=0", "rl.temperature must be above 0"),
        ("rl.sampler=threshold", "give autoregressive or verified as rl.sampler"),
        ("dropout=0.1", "dropout cannot go with RL"),
        ("data.path=rows.jsonl", "takes no data.path"),
        ("data.max_length=4", "leaves room for a reply"),
        ("reward.is_broken=true", "must return a finite number"),
        ("rl.likelihood=null", "no effect without experiment=rl"),
    ],
)
def test_what_cannot_work_is_refused(rl, tmp_path, options, cause):
    assert cause in refusal("train", *rl, *options.split(), f"run_dir={tmp_path}")


def test_a_step_without_rollouts_leaves_the_balance_of_the_experts_alone():
    model = random_model(VOCAB, moe=MoEConfig(8, expert_width=8, router="sigmoid")).train()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    balancer = Balancer(model.config, balance_for(model.config.moe, {}))
    objective = objective_of(likelihood="grpo")
    objective.loss(model, objective.batch([]), balancer)
    balancer.finish_step(model, lambda counts: counts, 1.0)
    assert (balancer.load == 1).all()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
