"""`experiment=block_drafter`: from a checkpoint and prompts to an export that drafts."""

import dataclasses
import functools
import random

import pytest
import torch
from helpers import (
    AfterStep,
    byte_tokenizer,
    diffusion_config,
    language_model,
    logged,
    mercury_cli,
    random_model,
    refusal,
    state_of,
    write_rows,
)
from ranks import CutOff, meddle

import mercury
from mercury.checkpoint.export import update_export_config
from mercury.diffusion.loss_output import metric_means
from mercury.engine.drafting.draft_models import _BlockDraftModel
from mercury.training.block_drafter.batches import NO_ANCHOR, DrafterBatch, with_computed_states
from mercury.training.block_drafter.objective import DrafterObjective, draft_all_blocks

VOCAB = 12


def drafter_run(folder):
    """The options of a short run, for a random target whose next token is mostly predictable."""
    model = random_model(VOCAB, layers=3)
    for layer in model.layers:
        for weight in layer.attention.parameters():
            weight.data *= 0.5
    language_model(model, diffusion_config(VOCAB, score_entropy_weight=0)).save(folder / "target")
    rng = random.Random(0)
    rows = [{"prompt": rng.choices(range(VOCAB), k=rng.randint(2, 9))} for _ in range(60)]
    return [
        *["experiment=block_drafter", f"init_from={folder}/target", "device=cpu"],
        f"data.path={write_rows(folder / 'prompts.jsonl', rows)}",
        *["data.validation_share=0.1", "teacher.max_tokens=20", "block_drafter.quantize=null"],
        *["block_drafter.vocabulary=10", "block_drafter.correction_rank=8"],
        *["optimizer.warmup_steps=2", "trainer.log_every_n_steps=1", "trainer.max_steps=4"],
    ]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return drafter_run(tmp_path_factory.mktemp("block_drafter"))


@pytest.fixture(scope="module")
def trained(options, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("trained")
    mercury_cli("train", *options, "trainer.max_steps=60", f"run_dir={run_dir}")
    return run_dir


def test_the_export_gives_the_targets_replies_in_fewer_passes(options, trained):
    target, lm = mercury.load(options[1].split("=")[1]), mercury.load(trained / "export")
    prompts = [random.Random(seed).choices(range(VOCAB), k=10) for seed in range(8)]
    chosen = {"temperature": 0, "max_tokens": 20}
    found = lm.generate(prompts, draft_tokens=7, draft_lookup="none", **chosen)
    assert [x.token_ids for x in found] == [x.token_ids for x in target.generate(prompts, **chosen)]
    assert sum(x.forward_passes for x in found) < 8 * 20 / 2
    assert logged(trained, "val/accepted")[60] > 1


@torch.no_grad()
def test_training_and_decoding_compute_the_same_drafts(trained, monkeypatch):
    lm, drafts, guesses = mercury.load(trained / "export"), [], _BlockDraftModel._guesses

    def record(self, hidden):
        drafts.append((sequence.num_committed - 1, guesses(self, hidden.clone())))
        return drafts[-1][1]

    monkeypatch.setattr(_BlockDraftModel, "_guesses", record)
    engine = lm.engine(1)
    chosen = lm.options(temperature=1, seed=0, max_tokens=40, draft_tokens=7)
    sequence = engine.submit(lm.request([1, 2, 3], chosen))
    list(engine.drain())
    tokens, drafter = torch.tensor([[1, 2, 3, *sequence.token_ids]]), lm.drafting.draft_model
    drafts = [draft for draft in drafts if draft[0] < 35]
    anchors = torch.tensor([[anchor for anchor, _ in drafts]])
    batch = DrafterBatch([0], tokens, torch.tensor([tokens.shape[1]]), anchors)
    hidden = draft_all_blocks(drafter, with_computed_states(batch, lm.export())).hidden
    assert len(drafts) > 5
    for (anchor, guess_at), block in zip(drafts, drafter.head.logits(hidden[0]), strict=True):
        for depth, logits in enumerate(block):
            wanted = dict(zip(drafter.block.vocabulary, logits.softmax(0).tolist(), strict=True))
            found = guess_at(depth, int(tokens[0, anchor + depth])).probabilities
            assert max(wanted.values()) == pytest.approx(max(found.values()), abs=0.02)
            # The tolerance is for training's states, which are rounded to bfloat16.
            assert found == pytest.approx({token: wanted[token] for token in found}, abs=0.02)


def test_neither_a_resume_nor_computing_the_states_changes_the_run(options, train):
    wanted = state_of(train("stored", *options))
    again = [*options, "block_drafter.store_states=false", "trainer.checkpoint_every_n_steps=1"]
    with pytest.raises(CutOff):
        train("computed", *again, callback=AfterStep(functools.partial(meddle, 3, None)))
    run_dir = train("computed", *again)
    torch.testing.assert_close(state_of(run_dir), wanted, atol=1e-5, rtol=0)
    assert not list(run_dir.rglob("*.states"))


def test_repeating_a_finished_command_keeps_what_was_tuned(options, trained):
    tuned = {"draft_tokens": 5}
    update_export_config(trained / "export", lambda old: dataclasses.replace(old, tuned=tuned))
    mercury_cli("train", *options, "trainer.max_steps=60", f"run_dir={trained}")
    assert mercury.load(trained / "export").options().draft_tokens == 5


def test_a_resume_must_repeat_the_drafters_settings(options, trained):
    changed = "block_drafter.label_temperature=1"
    assert "block_drafter" in refusal("train", *options, changed, f"run_dir={trained}")


def test_a_batch_of_empty_replies_has_a_loss_of_zero(trained):
    start = mercury.load(trained / "export").export()
    batch = DrafterBatch(
        [0], torch.tensor([[1, 2]]), torch.tensor([2]), torch.tensor([[NO_ANCHOR]])
    )
    output = DrafterObjective(0.5).loss(start.draft_model, with_computed_states(batch, start))
    assert output.total.item() == 0 and metric_means(output.metrics) == {"loss": 0}


def test_prompts_may_be_text_with_no_answers(tmp_path, train):
    tokenizer = byte_tokenizer()
    config = diffusion_config(len(tokenizer), score_entropy_weight=0)
    language_model(random_model(len(tokenizer)), config, tokenizer=tokenizer).save(tmp_path / "a")
    (tmp_path / "prompts.csv").write_text("question\n" + "".join(f"hello {n}\n" for n in range(8)))
    plain = ["block_drafter.correction_rank=null", "block_drafter.label_temperature=0"]
    run_dir = train(
        "run",
        *["experiment=block_drafter", f"init_from={tmp_path}/a", "device=cpu", *plain],
        *[f"data.path={tmp_path}/prompts.csv", "teacher.max_tokens=8", "trainer.max_steps=2"],
    )
    lm, chosen = mercury.load(run_dir / "export"), {"temperature": 0, "max_tokens": 12}
    assert lm.options().sampler == "verified" and lm.config.model.quantize is None
    wanted = mercury.load(tmp_path / "a").generate("hello", **chosen)
    assert lm.generate("hello", draft_tokens=3, **chosen).token_ids == wanted.token_ids


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("block_drafter.target_layers=[3]", "layers, 0 to 2"),
        ("lora.rank=2", "no effect on a block drafter"),
        ("teacher.max_tokens=1", "no reply of init_from has a second token"),
        ("teacher.sampler=null", "teacher."),
    ],
)
def test_bad_settings_are_refused_by_name(options, tmp_path, option, cause):
    assert cause in refusal("train", *options, option, f"run_dir={tmp_path}")
