"""Losses of a user's own, `lm.loss`, and the seams of a training run."""

import dataclasses
import json
import math
import re
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    QUICK,
    ROOT,
    byte_tokenizer,
    diffusion_config,
    document,
    language_model,
    logged,
    random_model,
    refusal,
    write_rows,
)
from safetensors.torch import load_file

import mercury
from mercury import MercuryError
from mercury.data.source import DataConfig
from mercury.diffusion.layout import NO_TARGET, Row, make_batch
from mercury.diffusion.loss_output import LossOutput, metric_means
from mercury.diffusion.losses import LOSSES
from mercury.diffusion.objective import Objective
from mercury.extend import Loss, Term, register
from mercury.model.head import Head
from mercury.schema import flatten
from mercury.training.batch_sources import CorpusSource
from mercury.training.checkpointing.recipe import RECIPE_ATTRIBUTES
from mercury.training.config import OptimizerConfig, RunConfig, TrainerConfig

MASK = 23
ROWS = [Row([document([1, 2], range(3, 17))], [0]), Row([document([5], [6, 7, 8, 9, 0])], [1])]
SHORT_RUN = [*QUICK, "data.word_problems.count=40", "trainer.max_steps=2", "trainer.val_samples=0"]


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    """Register the example losses for one test, and return a function that forgets them again."""
    built_in = dict(LOSSES._entries)
    monkeypatch.setattr(LOSSES, "_entries", dict(built_in))
    for name in ("position_weighted_loss", "complementary_masking"):
        exec((ROOT / f"examples/plugins/{name}.py").read_text(), {"__name__": __name__})
    return lambda: monkeypatch.setattr(LOSSES, "_entries", built_in)


def loss_with(**methods):
    return dataclass(frozen=True)(type("Custom", (Loss,), {"name": "custom", **methods}))()


def whole_log_probs(model, batch, is_masked, sigma):
    """Return [B, T, V - 1] with no chunks, no selection and no `Head`."""
    hidden = model(torch.where(is_masked, MASK, batch.tokens), batch.layout, sigma)
    return (hidden @ model.untied_head[:MASK].T).log_softmax(-1)


def nats(log_probs, tokens):
    return -log_probs.gather(-1, tokens.clamp(min=0)[..., None])[..., 0]


def next_token_nats(log_probs, batch):
    return nats(log_probs, batch.next_token)[batch.next_token != NO_TARGET].sum()


def times_and_masks(batch):
    """Under the log-linear schedule, a token is masked with probability 0.999 t."""
    t = 0.001 + 0.999 * batch.uniforms.time
    return t, batch.can_be_hit & (batch.uniforms.hit < 0.999 * t)


def assert_same_value_and_gradient(found, wanted, model):
    pairs = [(x, *torch.autograd.grad(x, list(model.parameters()))) for x in (found.sum(), wanted)]
    torch.testing.assert_close(*pairs, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_the_position_weighted_loss_is_its_formula():
    config, model = diffusion_config(), random_model()
    batch = make_batch(ROWS, config)
    output = Objective(config, 24, LOSSES["position_weighted"](0.5)).loss(model, batch)

    t, is_masked = times_and_masks(batch)
    log_probs = whole_log_probs(model, batch, is_masked, None)
    prompt_lengths = torch.tensor([[2], [1]])
    weight = 0.5 ** ((batch.layout.position - prompt_lengths) % 4)
    noisy = (0.999 * weight / t * nats(log_probs, batch.tokens))[is_masked].sum()
    assert_same_value_and_gradient(output.total, noisy + next_token_nats(log_probs, batch), model)
    means = metric_means(output.metrics)
    assert means["mean_weight"] == pytest.approx(weight[is_masked].mean().item())
    assert means["score_entropy"] == pytest.approx(noisy.item() / 19, rel=1e-5)


def test_complementary_masking_predicts_each_token_once():
    config, model = diffusion_config(), random_model(time_conditioning=True)
    batch = make_batch(ROWS, config)
    output = Objective(config, 24, LOSSES["complementary_masking"]()).loss(model, batch)

    t, is_masked = times_and_masks(batch)
    others = batch.can_be_hit & ~is_masked
    first = whole_log_probs(model, batch, is_masked, -torch.log(1 - 0.999 * t))
    second = whole_log_probs(model, batch, others, -torch.log(0.999 * t))
    noisy = nats(first, batch.tokens)[is_masked].sum() + nats(second, batch.tokens)[others].sum()
    assert is_masked.any() and others.any()
    assert_same_value_and_gradient(output.total, noisy + next_token_nats(first, batch), model)
    means = metric_means(output.metrics)
    assert set(means) == {"loss", "masked_cross_entropy", "next_token"}
    assert means["masked_cross_entropy"] == pytest.approx(noisy.item() / 19, rel=1e-5)


def test_a_loss_chooses_the_time_adds_terms_and_logs_one_without_a_gradient():
    def entropy(logits, targets):
        return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)

    def is_right(logits, targets):
        return logits.argmax(1) == targets.token

    loss = loss_with(
        choose_noise=lambda _, noise: [noise.at_time(torch.full_like(noise.time, 0.5))],
        terms=lambda _, noisy, clean: {
            "entropy": Term(clean.targets, entropy, coefficient=0.1),
            "score_entropy": noisy,
            "accuracy": Term(noisy.targets, is_right, coefficient=0),
        },
        metrics=lambda _, terms, losses: {"accuracy": losses["accuracy"]},
    )
    config, model = diffusion_config(), random_model(seed=1)
    batch = make_batch(ROWS, config)
    is_masked = batch.can_be_hit & (batch.uniforms.hit < 0.4995)
    log_probs = whole_log_probs(model, batch, is_masked, None)
    # The model is made right at one masked position, which no other position can see.
    first = tuple(is_masked.nonzero()[-1])
    batch.tokens[first] = log_probs[first].argmax()
    output = Objective(config, 24, loss).loss(model, batch)

    wanted = 2 * nats(log_probs, batch.tokens)[is_masked].sum()
    wanted -= 0.1 * (log_probs.exp() * log_probs)[batch.next_token != NO_TARGET].sum()
    assert_same_value_and_gradient(output.total, wanted, model)
    accuracy = (log_probs.argmax(-1) == batch.tokens)[is_masked].float().mean().item()
    assert metric_means(output.metrics)["accuracy"] == pytest.approx(accuracy) and accuracy > 0


@pytest.mark.parametrize("settings", [{}, {"noise": "uniform"}, {"targets": "clean_stream"}])
def test_a_default_terms_function_can_be_wrapped(settings):
    def doubled(term):
        return replace(term, function=lambda logits, targets: 2 * term.function(logits, targets))

    loss = loss_with(terms=lambda _, noisy, clean: {"a": doubled(noisy), "b": doubled(clean)})
    config, model = diffusion_config(**settings), random_model()
    batch = make_batch(ROWS, config)
    wanted = 2 * Objective(config, 24).loss(model, batch).total.sum()
    assert_same_value_and_gradient(
        Objective(config, 24, loss).loss(model, batch).total, wanted, model
    )


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"choose_noise": lambda _, noise: noise}, "list of at least one Noise"),
        ({"choose_noise": lambda _, noise: [replace(noise, sigma=1.0)]}, "Noise.sigma must be"),
        ({"weigh": lambda _, targets: targets.sigma[:, None]}, "what a loss's weigh returns"),
        ({"terms": lambda _, noisy, clean: [noisy]}, "dict of at least one Term"),
        ({"terms": lambda _, noisy, clean: {"loss": noisy}}, "'loss' names the total"),
        ({"terms": lambda _, n, c: {"a": replace(n, targets=c.targets)}}, "weight of the term 'a'"),
        (
            {"terms": lambda _, n, c: {"a": Term(replace(n.targets), n.function)}},
            "noisy.targets or",
        ),
        (
            {"terms": lambda _, n, c: {"a": Term(n.targets, lambda x, _: x.sum())}},
            "one loss for each",
        ),
        ({"metrics": lambda _, terms, losses: {"a": 1.0}}, "dict of tensors"),
        ({"metrics": lambda _, t, x: {str(len(x["next_token"])): x["next_token"]}}, "some batches"),
    ],
)
def test_a_mistake_in_a_loss_is_named(methods, message):
    config, model = diffusion_config(), random_model()
    objective = Objective(config, 24, loss_with(**methods))
    with pytest.raises(MercuryError, match=message):
        LossOutput.join(objective.loss(model, make_batch([row], config)) for row in ROWS)


def test_token_log_probs_leave_out_the_banned_token():
    logits, tokens = torch.randn(5, 7), torch.tensor([0, 1, 2, 4, 6])
    found = Head(torch.eye(7)).banning(3).token_log_probs(logits, tokens, temperature=0.5)
    weights = (2 * logits).exp() * (torch.arange(7) != 3)
    torch.testing.assert_close(found, (weights[range(5), tokens] / weights.sum(1)).log())


@pytest.mark.parametrize(
    ("choice", "metric"),
    [
        (["loss=position_weighted", "loss.decay=0.5"], "mean_weight"),
        (["loss=complementary_masking"], "masked_cross_entropy"),
    ],
)
def test_an_example_trains_resumes_and_exports_an_ordinary_model(train, examples, choice, metric):
    still = [*SHORT_RUN, "optimizer.lr=1e-30"]
    plain, ours = train("plain", *still), train("ours", *still, *choice)
    assert logged(ours, f"train/{metric}")[2] > 0
    assert logged(ours, "train/loss") != logged(plain, "train/loss")
    assert logged(ours, "val/bound") == logged(plain, "val/bound")

    assert list(logged(train("ours", *still, *choice, "trainer.max_steps=3"), "train/loss")) == [
        2,
        3,
    ]
    name = choice[0].partition("=")[2]
    assert f"loss.name is {name}, not default" in refusal("train", *still, f"run_dir={ours}")
    assert f"is default, not {name}" in refusal("train", *still, *choice, f"run_dir={plain}")
    if name == "position_weighted":
        assert "loss.decay is 0.5, not 0.9" in refusal(
            "train", *still, choice[0], f"run_dir={ours}"
        )
    recipe = torch.load(plain / "checkpoints/last.ckpt")["mercury"]["recipe"]
    assert not [key for key in recipe if key.startswith(("loss", "objective.denoises"))]

    examples()
    assert "unknown loss" in refusal("train", *still, choice[0], f"run_dir={ours}")
    assert (ours / "export/config.json").read_text() == (plain / "export/config.json").read_text()
    assert len(mercury.load(ours / "export").generate("Hi", ignore_eos=True).token_ids) == 16


def test_a_model_denoises_under_a_loss_that_replaces_score_entropy(train, tmp_path):
    def squared(logits, targets):
        return (logits.softmax(1) - F.one_hot(targets.token, logits.shape[1])).square().sum(1)

    register(type(loss_with(terms=lambda _, noisy, clean: {"brier": Term(noisy.targets, squared)})))
    stated = ["objective.score_entropy_weight=0", "objective.next_token_weight=0"]
    stated += ["objective.denoises=true"]
    assert "both zero" in refusal("train", *SHORT_RUN, *stated, f"run_dir={tmp_path}/b")
    run_dir = train("a", *SHORT_RUN, *stated, "loss=custom")
    assert 0 < logged(run_dir, "train/brier")[2] == logged(run_dir, "train/loss")[2]
    assert logged(run_dir, "val/bound")[2] > 1
    stored = json.loads((run_dir / "export/config.json").read_text())
    assert stored["diffusion"]["objective"]["denoises"] is True
    lm = mercury.load(run_dir / "export")
    assert lm.generate("Hi", ignore_eos=True, refinement_steps=2).forward_passes <= 3


def test_a_metric_may_not_take_the_trainers_name(tmp_path):
    register(type(loss_with(metrics=lambda _, terms, losses: {"lr": losses["next_token"]})))
    message = refusal("train", *SHORT_RUN, "loss=custom", f"run_dir={tmp_path}/a")
    assert "the trainer logs 'lr' itself" in message


@pytest.mark.parametrize("name", ["default", "complementary_masking"])
def test_lm_loss_is_the_trainers_first_loss(train, export, tmp_path, name, use_kernels):
    use_kernels("off")
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi there"}]
    rows = [
        {"prompt": "Ava has 3 eggs.", "response": "She has 3."},
        {"messages": chat},
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
        {"text": "A short text."},
        {"input_ids": [9, 8, 7]},
    ]
    command = ["experiment=finetune", f"init_from={export}", "trainer.max_steps=1", "seed=7"]
    command += [f"data.path={write_rows(tmp_path / 'rows.jsonl', rows)}", f"loss={name}"]
    command += ["data.validation_share=0", "data.batch_size=4", "data.max_length=64"]
    run_dir = train("a", *command, "trainer.val_samples=0", "device=cpu")

    lm = mercury.load(export)
    loss = lm.loss(rows, seed=7, loss=name, max_length=64)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in lm.model.parameters()])
    assert loss.shape == () and loss.item() == pytest.approx(logged(run_dir, "train/loss")[1])
    assert norm.item() == pytest.approx(logged(run_dir, "train/grad_norm")[1], rel=1e-4)
    bare = [rows[0], chat, rows[2], "A short text.", torch.tensor([9, 8, 7])]
    assert lm.loss(bare, seed=7, loss=LOSSES[name](), max_length=64) == loss


def test_lm_loss_draws_new_noise_and_takes_a_losss_options():
    lm, rows = language_model(random_model(), diffusion_config()), [list(range(20))]
    torch.manual_seed(0)
    first, second = lm.loss(rows), lm.loss(rows)
    torch.manual_seed(0)
    assert lm.loss(rows) == first != second
    weighted = [lm.loss(rows, seed=1, loss="position_weighted", decay=x) for x in (1, 0.5)]
    assert lm.loss(rows, seed=1) == weighted[0] > weighted[1]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("hello", {}, "put a single row into a list"),
        ([], {}, "no token to learn"),
        (["hello", 3], {}, r"rows\[1\]: expected text"),
        ([{"prompt": "hello"}], {}, r"rows\[0\]: expected text"),
        ([[1, 999]], {}, "input_ids holds 999"),
        ([{"prompt": "a", "response": "b " * 99}], {}, "longer than max_length=96"),
        (["hello"], {"max_length": 97}, "context of 96"),
        (["hello"], {"seed": -1}, "seed must be"),
        (["hello"], {"loss": "position_wieghted"}, "did you mean 'position_weighted'"),
        (["hello"], {"loss": "position_weighted", "decy": 1}, "did you mean 'loss.decay'"),
        (["hello"], {"loss": F.cross_entropy}, "a name or an instance"),
        (["hello"], {"loss": loss_with(), "decay": 1}, "decay goes with a loss's name"),
    ],
)
def test_lm_loss_names_bad_input(rows, options, message):
    lm = language_model(random_model(301), diffusion_config(301), tokenizer=byte_tokenizer())
    with pytest.raises(MercuryError, match=message):
        lm.loss(rows, **options)


def test_lm_loss_refuses_quantised_weights(export):
    with pytest.raises(MercuryError, match="quantised weights have no gradient"):
        mercury.load(export, quantize="int8").loss(["hello"])


def test_generation_sees_the_weights_that_an_optimizer_changed(export, tmp_path):
    lm = mercury.load(export)
    options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    lm.generate([5, 6], **options)  # This records a pass, with the addresses of packed weights.
    optimizer = torch.optim.AdamW(lm.model.parameters(), lr=0.02)
    for step in range(40):
        lm.loss([[5, 6] + [7] * 20], seed=step).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert {type(parameter) for parameter in lm.model.parameters()} == {torch.nn.Parameter}
    lm.save(tmp_path / "own")
    for trained in (lm, mercury.load(tmp_path / "own")):
        assert trained.generate([5, 6], **options).token_ids == [7] * 6


def test_torch_saves_the_state_dict_of_a_loaded_model_as_plain_tensors(export, tmp_path):
    model = mercury.load(export).model
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    saved = torch.load(tmp_path / "weights.pt", weights_only=True)
    assert {type(tensor) for tensor in saved.values()} == {torch.Tensor}
    torch.testing.assert_close(saved, load_file(export / "model.safetensors"), rtol=0, atol=0)


def test_the_page_on_a_training_loop_runs_and_learns(export, tmp_path, monkeypatch):
    (tmp_path / "runs/a").mkdir(parents=True)
    (tmp_path / "runs/a/export").symlink_to(export)
    monkeypatch.chdir(tmp_path)
    names = {}
    page = (ROOT / "docs/own_training_loop.md").read_text()
    for program in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(program, names)
    before, after = (mercury.load(x).loss(names["rows"], seed=0) for x in (export, "runs/own"))
    assert math.isfinite(after.item()) and after < 0.8 * before


def test_a_batch_source_sees_the_live_model_and_the_step(train, monkeypatch):
    seen = []

    def watching(source, loaded, module):
        seen.append((module.global_step, module.model.embedding.sum().item()))
        return loaded._replace(num_step_targets=2 * loaded.num_step_targets)

    command = [*SHORT_RUN, "trainer.accumulate_grad_batches=2", "trainer.log_every_n_steps=1"]
    plain = logged(train("plain", *command), "train/grad_norm")[1]
    monkeypatch.setattr(CorpusSource, "prepare", watching)
    assert logged(train("halved", *command), "train/grad_norm")[1] == pytest.approx(plain / 2)
    assert [step for step, _ in seen] == [0, 0, 1, 1] and seen[0] == seen[1]
    assert seen[1][1] != seen[2][1]


def test_every_setting_is_in_the_recipe_or_may_change_on_a_resume():
    groups = {name: {"any": 0} for name in ("model", "schedule", "objective", "balance")}
    groups |= {"family_options": {"any": 0}, "init_from": "b"}
    config = RunConfig("a", DataConfig("a.txt"), OptimizerConfig(), TrainerConfig(1), **groups)
    free = "run_dir", "device", "trainer.", "logger.", "task", "data.workers", "data.cache_dir"
    by_content = "data.path", "data.validation_path"
    free += "choices", "typed"
    free += "block_drafter.", "rl."  # Few recipes have these, and their own tests check them.
    settings = [name.removesuffix(".any") for name in flatten(dataclasses.asdict(config))]
    fixed = {name for name in settings if not name.startswith(free + by_content)}
    assert fixed == set(RECIPE_ATTRIBUTES.values())
