"""`experiment=distill`: training on a model's own trajectories."""

import shutil

import numpy as np
import pytest
from helpers import diffusion_config, document, refusal, state_of, write_rows

import mercury
from mercury.data.corpus import Corpus
from mercury.diffusion.layout import Row, make_batch
from mercury.diffusion.objective import Objective
from mercury.training import batch_sources


@pytest.mark.parametrize("whole", [False, True])
def test_a_noisy_block_is_a_state_of_the_trajectory_with_its_usual_count_of_masks(whole):
    config, rng = diffusion_config(block_size=6, whole_sequence=whole), np.random.default_rng(0)
    objective, partial = Objective(config, 24), 0
    for seed in range(20):
        order = np.array([0, 0, *rng.integers(1, 7, 16)])
        plain = document([1, 2], rng.integers(20, size=16))
        batches = [
            make_batch([Row([d], [seed])], config) for d in (plain, plain._replace(order=order))
        ]
        usual, masked = (objective.add_noise(batch).scored[0] for batch in batches)
        layout, noised = batches[0].layout, batches[0].can_be_hit[0]
        for block in layout.block_start[0][noised].unique():
            own = noised & (layout.block_start[0] == block)
            passes, hidden = order[layout.position[0][own].clamp(max=17)], masked[own].numpy()
            assert hidden.sum() == usual[own].sum()
            assert passes[~hidden].max(initial=0) <= passes[hidden].min(initial=9)
            partial += 0 < hidden.sum() < len(hidden)
    assert partial > 10


@pytest.fixture
def corpora(monkeypatch):
    seen, real = [], batch_sources.teacher_corpus
    monkeypatch.setattr(
        batch_sources, "teacher_corpus", lambda *given: seen.append(real(*given)) or seen[-1]
    )
    return seen


def documents(corpus: Corpus):
    return [row[0] for row in corpus.take(np.arange(len(corpus)))]


def test_it_learns_the_teachers_replies_and_resumes_without_it(train, export, tmp_path, corpora):
    rows = [{"prompt": f"Ava has {n} eggs.", "response": "never learnt"} for n in range(6)]
    command = ["experiment=distill", f"init_from={shutil.copytree(export, tmp_path / 'teacher')}"]
    command += [f"data.path={write_rows(tmp_path / 'a.jsonl', rows)}", "data.validation_share=0"]
    command += [
        "teacher.temperature=0",
        "teacher.max_tokens=20",
        "teacher.sampler=confidence",
        "optimizer.decay_share=0",
    ]
    command += ["optimizer.warmup_steps=0", "trainer.val_samples=0"]
    whole = train("whole", *command, "trainer.max_steps=4")

    lm, options = mercury.load(export), {"sampler": "confidence", "refinement_steps": 16}
    wanted = {}
    for row in rows:
        reply, updates = lm.follow(row["prompt"], {**options, "temperature": 0, "max_tokens": 20})
        list(updates)
        wanted[tuple(reply.request.prompt)] = reply
    for one in documents(corpora[0]):
        reply = wanted.pop(tuple(one.tokens[~one.target]))
        assert one.tokens[one.target][: len(reply.token_ids)].tolist() == reply.token_ids
        assert one.ends == (reply.finish_reason == "stop")
        assert one.order.tolist() == reply.unmasked_in_pass[: len(one.order)].tolist()
        assert len(set(one.order[one.target])) == one.target.sum()  # a token for each pass
    assert not wanted

    train("parts", *command, "trainer.max_steps=2")
    shutil.rmtree(tmp_path / "teacher")
    resumed = state_of(train("parts", *command, "trainer.max_steps=4"))
    assert all(resumed[name].equal(x) for name, x in state_of(whole).items())


def test_a_text_is_continued_from_its_opening_within_the_row(train, export, text, corpora):
    command = ["experiment=distill", f"init_from={export}", text[1], "data.limit=5"]
    train(
        "a", *command, "data.max_length=24", "teacher.sampler=autoregressive", "trainer.max_steps=1"
    )
    tokenizer = mercury.load(export).tokenizer
    for one in documents(corpora[0]):
        assert "the cat" in tokenizer.decode(one.tokens[~one.target].tolist())
        assert len(one.tokens) <= 24 and (np.diff(one.order[one.target]) == 1).all()


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("teacher.sampler=confidnce", "teacher: unknown sampler"),
        ("teacher.sampler=null teacher.temperature=0", "without teacher.sampler"),
        ("teacher.temperature=-1", "teacher.temperature must be at least 0"),
        ("init_from=null", "the teacher is a trained model"),
        ("data.fim_share=0.5", "no effect on a teacher's replies"),
    ],
)
def test_bad_teachers_are_refused(export, tmp_path, option, cause):
    command = ["experiment=distill", f"init_from={export}", f"run_dir={tmp_path}/a", "data.limit=9"]
    assert cause in refusal("train", *command, *option.split())
