"""Temperature schedules, and `mercury calibrate`."""

import dataclasses
import itertools
import json
import math
import shutil

import pytest
import torch
from helpers import (
    QUICK,
    Scripted,
    diffusion_config,
    language_model,
    mercury_cli,
    random_model,
    refusal,
)

import mercury
from mercury.tuning.calibrate import Calibrator


def fitted(weights, **config):
    return dataclasses.replace(diffusion_config(**config), temperature_weights=weights)


@pytest.mark.parametrize("schedule", ["constant", "linear", "learned"])
def test_the_sampling_step_gets_the_users_temperature_times_the_schedule(schedule):
    chances = torch.tensor([0.6, 0.3, 0.1, 1e-9])
    model = Scripted(4, lambda tokens, *_: chances.log().expand(len(tokens), 4))
    lm = language_model(model, fitted((0.1, -0.5, 0.3, -0.2), vocab=4, block_size=6))
    options = {"sampler": "confidence", "refinement_steps": 3, "max_tokens": 12}
    seen = []
    engine = lm.engine(2, lambda _, found, __: seen.append(found.sampling_params.temperature))
    for temperature, own in ((0.8, schedule), (0.5, "constant")):
        chosen = lm.options(temperature=temperature, temperature_schedule=own, **options)
        engine.submit(lm.request([0], chosen))
    while engine.step():
        pass
    factors = {
        "constant": [1, 1, 1],
        "linear": [1, 2 / 3, 1 / 3],
        "learned": [
            math.exp(0.1 - 0.5 * step / 3 + 0.3 * doubt - 0.2 * math.log(2))
            for step, doubt in enumerate([1, 0.4, 0.4])
        ],
    }[schedule]
    assert [one[0].item() for one in seen] == pytest.approx([0.8 * x for x in factors * 2])
    assert {one[-1].item() for one in seen} == {0.5}


def test_a_schedule_that_cannot_apply_is_refused_unless_it_is_a_default():
    lm = language_model(random_model(), diffusion_config())
    with pytest.raises(mercury.MercuryError, match="mercury calibrate"):
        lm.generate([1], temperature_schedule="learned")
    with pytest.raises(mercury.MercuryError, match="no effect with sampler=verified"):
        lm.generate([1], temperature_schedule="linear", sampler="verified")
    cold = language_model(
        lm.model, fitted((-2, 0, 0, 0)), decoding={"temperature_schedule": "learned"}
    )
    options = {"seed": 0, "max_tokens": 30}
    assert cold.generate([1], **options) != lm.generate([1], **options)
    options["sampler"] = "verified"
    assert cold.generate([1], **options) == lm.generate([1], **options)


def test_the_fit_finds_the_least_divergence_that_enumeration_does():
    """One pass over a block of three, so q is a product of marginals at one temperature."""
    model = random_model(4, seed=1, layers=1)
    model.untied_head.data *= 0.7
    lm = language_model(model, diffusion_config(4, block_size=3))
    replies = torch.tensor(list(itertools.product(range(3), repeat=3)))
    ids = torch.nn.functional.pad(replies, (1, 0))
    log_p = lm.logits(ids)[:, :-1, :3].log_softmax(2).gather(2, replies[..., None]).sum((1, 2))
    seen = []
    engine = lm.engine(1, lambda _, found, __: seen.append(found.head.logits(found.hidden)))
    engine.submit(lm.request([0], lm.options()))
    engine.step()

    def divergence(temperature):
        log_q = (seen[0][:, :3] / temperature).log_softmax(1)[range(3), replies].sum(1)
        return (log_q.exp() * (log_q - log_p)).sum().item() / 3

    chosen = {"refinement_steps": 1, "temperature": 1, "max_tokens": 3}
    found = Calibrator(lm, [[0]], chosen, 120, 120).fit(10, lambda line: None)
    one, _, doubt, crowding = found.weights
    reached = divergence(min(math.exp(one + doubt + crowding * math.log(3)), 2))
    least = min(divergence(t / 50) for t in range(4, 101))
    assert found.best == "learned" and reached - least < 0.1 * (divergence(1) - least)
    for schedule, wanted in {"constant": divergence(1), "learned": reached}.items():
        nats, error = found.divergence[schedule]
        assert abs(nats - wanted) < 4 * error + 0.005  # when it is cold, all draws may be alike


def test_calibrate_saves_a_schedule_that_further_training_drops(export, train, tmp_path, capsys):
    folder = shutil.copytree(export, tmp_path / "export")
    small = ["task=word_problems", "rounds=1", "replies=8", "max_tokens=16"]
    mercury_cli("calibrate", f"checkpoint={folder}", *small)
    config = json.loads((folder / "config.json").read_text())
    assert any(config["diffusion"]["temperature_weights"])
    assert f"the default is {config['tuned']['temperature_schedule']}" in capsys.readouterr().out
    assert mercury.load(folder).generate("Ava", temperature_schedule="learned").forward_passes

    config["tuned"]["temperature_schedule"] = "learned"
    (folder / "config.json").write_text(json.dumps(config))
    tuned = mercury.load(
        train("a", *QUICK, f"init_from={folder}", "trainer.max_steps=1") / "export"
    )
    assert tuned.config.diffusion.temperature_weights is None
    assert tuned.options().temperature_schedule == "constant"


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("temperature=0", "needs one above 0"),
        ("top_p=0.5", "top_p has no effect"),
        ("sampler=verified", "has no schedule"),
        ("task=perplexity task.path=a.txt", "has no prompts"),
        ("rounds=0", "rounds must be at least 1"),
    ],
)
def test_calibrate_refuses(export, option, cause):
    assert cause in refusal("calibrate", f"checkpoint={export}", *option.split())
