"""The estimate of the likelihood bound: against enumeration, and against a known entropy."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from helpers import (
    Scripted,
    byte_tokenizer,
    diffusion_config,
    document,
    evaluate,
    language_model,
    logged,
    random_model,
    write_rows,
)

import mercury
from mercury.api.packing import packer_for
from mercury.data.batches import MicroBatches
from mercury.data.corpus import load_corpus
from mercury.data.examples import Ids
from mercury.data.packing import Packer
from mercury.data.source import DataConfig, Source
from mercury.diffusion.layout import Row, make_batch
from mercury.diffusion.likelihood import Draws, draws_for_error, likelihoods, summarise
from mercury.diffusion.loss_output import NOISE_BINS
from mercury.diffusion.schedules import Cosine, Geometric, LogLinear
from mercury.evaluation.detokenising import detokenise
from mercury.evaluation.tasks import task_from_dict


def measure(model, config, documents, draws, seed=0):
    rows = [Row([one], [seed, index]) for index, one in enumerate(documents)]
    return likelihoods(model, config, rows, draws, 4096)


@pytest.mark.parametrize("noise", ["absorbing", "uniform"])
@pytest.mark.parametrize("schedule", [LogLinear(), Cosine(), Geometric()])
@pytest.mark.parametrize("scores", ["normalised", "free"])
def test_a_uniform_predictor_has_a_bound_of_log_8(noise, schedule, scores):
    vocab = 8 + (noise == "absorbing")
    config = diffusion_config(vocab, noise, 4, schedule, scores=scores, min_time=0.5)
    flat = Scripted(vocab, lambda tokens, *_: torch.zeros(len(tokens), vocab))
    answers = np.random.default_rng(0).integers(8, size=(40, 200))
    measured = measure(flat, config, [document([0], answer) for answer in answers], Draws(2, 4))
    metrics = summarise(measured, config)
    error = metrics["bound_monte_carlo_stderr"]
    assert metrics["bound"] == pytest.approx(math.log(8), abs=4 * error + 0.005)
    assert error < (0.003 if noise == "absorbing" else 0.04)
    assert metrics["causal"] == pytest.approx(math.log(8))
    if noise == "absorbing" and schedule == LogLinear():
        assert measured.by_level == pytest.approx(dict.fromkeys(NOISE_BINS, math.log(8)), rel=0.04)


@torch.no_grad()
def enumerated_bound(model, config, answer):
    """Sum over every noisy state of the one block, and integrate over a grid of sigma."""
    vocab = model.config.vocab_size
    batch, process = make_batch([Row([answer], [0])], config), config.process(vocab)
    where = batch.can_be_hit[0].nonzero()[:, 0]
    clean = batch.tokens[0, where]
    low, high = config.schedule.span()
    edges = torch.linspace(math.log(low), math.log(high), 201, dtype=torch.float64).exp()
    sigma = (edges[1:] * edges[:-1]).sqrt()
    kept, total = torch.exp(-sigma), 0.0
    is_masking = config.noise == "absorbing"
    choices = [(int(x), vocab - 1) if is_masking else range(vocab) for x in clean]
    layout = batch.layout.indexed([0] * len(sigma))
    for state in itertools.product(*choices):
        noisy = torch.tensor(state)
        tokens = batch.tokens.index_put((torch.tensor(0), where), noisy).expand(len(sigma), -1)
        hidden = model(tokens, layout, sigma[:, None].expand(tokens.shape))[:, where]
        logits = (hidden @ model.head.weight.T).double()
        probability, loss = torch.ones_like(sigma), torch.zeros_like(sigma)
        for index, (now, was) in enumerate(zip(noisy, clean, strict=True)):
            if is_masking:
                probability *= kept if now == was else 1 - kept
            else:
                probability *= (1 - kept) / vocab + kept * (now == was)
            if now != was or not is_masking:
                pair = now.expand(len(sigma)), was.expand(len(sigma))
                loss += process.score_entropy(logits[:, index], *pair, sigma)
        total += (probability * loss * sigma * edges.log().diff()).sum().item()
    return total + len(where) * process.end_points(low, high)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scores": "free", "schedule": Geometric(0.05, 1.5)},
        {"whole_sequence": True, "next_token_weight": 0},
        {"noise": "uniform", "schedule": Geometric()},
        {"noise": "uniform", "scores": "free", "whole_sequence": True},
    ],
)
def test_the_estimate_agrees_with_enumeration(settings):
    config = diffusion_config(4, block_size=3, **settings)
    model, answer = random_model(4, time_conditioning=True, layers=1), document([0, 1], [2, 0, 1])
    measured = measure(model, config, [answer], Draws(64, 24))
    error, wanted = measured.bound_variance.sqrt().item(), enumerated_bound(model, config, answer)
    assert measured.bound.item() == pytest.approx(wanted, abs=4 * error)
    assert error < 0.04 * wanted


def test_the_bound_is_the_likelihood_averaged_over_decoding_orders():
    config, model = diffusion_config(6, block_size=3), random_model(6)
    answer = document([0, 1], [2, 4, 3])
    one = make_batch([Row([answer], [0])], config)
    indices, total = one.can_be_hit[0].nonzero()[:, 0].tolist(), 0.0
    with torch.no_grad():
        for order in itertools.permutations(indices):
            for done, index in enumerate(order):
                tokens = one.tokens.clone()
                tokens[0, list(order[done:])] = 5
                logits = model(tokens, one.layout)[0, index] @ model.head.weight[:5].T
                total -= logits.log_softmax(0)[one.tokens[0, index]].item() / 6
    measured = measure(model, config, [answer], Draws(32, 24))
    error = measured.bound_variance.sqrt().item()
    assert measured.bound.item() == pytest.approx(total, abs=4 * error + 0.02)
    assert error < 0.01 * total


@pytest.mark.parametrize("noise", ["absorbing", "uniform"])
def test_the_monte_carlo_interval_covers_the_converged_bound(noise):
    config, rng = diffusion_config(12, noise, block_size=8), np.random.default_rng(0)
    table = torch.tensor(2 * rng.normal(size=(12, 12)))
    model = Scripted(12, lambda tokens, *_: table[tokens.roll(1)])
    documents = [document([0], rng.integers(11, size=32)) for _ in range(12)]
    estimates = [
        summarise(measure(model, config, documents, Draws.of(8, 12), seed), config)
        for seed in range(100)
    ]
    bounds = np.array([one["bound"] for one in estimates])
    errors = np.array([one["bound_monte_carlo_stderr"] for one in estimates])
    assert (abs(bounds - bounds.mean()) < 1.96 * errors).sum() >= 88
    assert errors.mean() == pytest.approx(bounds.std(), rel=0.2)


def test_noise_is_drawn_until_the_error_is_as_small_as_was_asked():
    config, model, rng = diffusion_config(block_size=8), random_model(), np.random.default_rng(0)
    rows = [Row([document([0], rng.integers(23, size=24))], [n]) for n in range(10)]
    loose, tight = (draws_for_error(model, config, rows, error, 512) for error in (0.08, 0.02))
    measured = summarise(likelihoods(model, config, rows, tight, 512), config)
    assert loose.total < tight.total and 0.008 < measured["bound_monte_carlo_stderr"] < 0.026
    assert draws_for_error(model, config, rows, 0.02, 512, max_tokens=1000).total == 4
    # The result does not depend on how the rows are batched.
    few, many = (likelihoods(model, config, rows, loose, size).bound for size in (3, 512))
    torch.testing.assert_close(few, many, rtol=1e-4, atol=0)


@pytest.mark.parametrize("start", [9, 8], ids=["one token starts and ends", "two tokens"])
def test_a_whole_sequence_model_gets_rows_of_one_length(start):
    rng = np.random.default_rng(0)
    texts = [(start, *rng.integers(8, size=size).tolist(), 9) for size in rng.integers(0, 13, 60)]
    packer = Packer(None, 16, True, end_ids=(9,), joins_texts=True)
    rows = [one for (one,) in packer.rows(Ids(text, None) for text in texts)]
    assert {len(row.tokens) for row in rows[:-1]} == {16}
    stream = [start, *(token for row in rows for token in row.tokens[row.target].tolist())]
    assert stream == [start, *(x for text in texts for x in text[start == 9 :])][start != 9 :]
    # It is charged for as many tokens as any other model.
    assert sum(row.num_targets for row in rows) == sum(len(text) - 1 for text in texts)


def test_training_cuts_some_rows_short_wherever_their_texts_end(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "1" * (n % 9 + 1)} for n in range(400)])
    source = Source(DataConfig(str(path), validation_share=0, cache_dir=str(tmp_path)))
    corpus = load_corpus(source, "train", Packer(byte_tokenizer(), 64, True, joins_texts=True))
    config = diffusion_config(301, whole_sequence=True, next_token_weight=0)
    for share, counts in ((0, {1}), (0.5, {1, 2, 4, 8}), (1, {2, 4, 8})):
        step = MicroBatches(corpus, config, len(corpus), 1, 0, short_share=share)[0]
        full = step.batches[0].layout.document
        assert set((full.amax(1) + 1)[full[:, -1] >= 0].tolist()) == counts
        assert sum(int(x.can_be_hit.sum()) for x in step.batches) == step.num_step_targets


def test_a_turn_ends_with_its_own_token_and_is_padded_with_the_end_token():
    tokenizer = byte_tokenizer()
    backend = copy.deepcopy(tokenizer._backend)
    backend.chat_template = backend.chat_template.replace("eos_token if", "'<|user|>' if")
    tokenizer = type(tokenizer)(backend)
    turn_end, size = tokenizer.special_id("<|user|>"), len(tokenizer) + 1
    config = diffusion_config(size, whole_sequence=True, next_token_weight=0)
    lm = language_model(random_model(size), config, tokenizer.end_ids, tokenizer)
    chat = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    ids = Ids((5, 6, turn_end, 7, 8, turn_end, 7), (False, True, True, False, True, True, False))
    rows = list(packer_for(lm.config, tokenizer, 12).rows([chat, ids]))
    assert len(rows) == 3  # A reply of the ids must not see the later one.
    for row in rows:
        batch = make_batch([Row(row, [0])], config)
        learnt = batch.tokens[batch.can_be_hit].tolist()
        assert learnt[1] == turn_end and set(learnt[2:]) == {tokenizer.end_id}
        assert batch.can_be_hit[0, -1] and batch.num_targets.item() == 2


def test_a_released_run_resumes_with_its_own_packing(train, text, capsys):
    options = [*text, "objective=mdlm", "trainer.log_every_n_steps=1", "trainer.val_samples=0"]
    options.append("data.short_share=0")
    new, old = (train(name, *options, "trainer.max_steps=1") for name in ("new", "old"))
    checkpoint = torch.load(old / "checkpoints/last.ckpt")
    del (
        checkpoint["mercury"]["packing_version"],
        checkpoint["mercury"]["recipe"]["data.short_share"],
    )
    torch.save(checkpoint, old / "checkpoints/last.ckpt")
    for steps in (2, 3):
        for name in ("new", "old"):
            # An experiment such as owt_mdlm has gained dropout since then.
            train(name, *options, f"trainer.max_steps={steps}", f"dropout={0.1 * (name == 'old')}")
    assert torch.load(old / "checkpoints/last.ckpt")["mercury"]["packing_version"] == 1
    assert capsys.readouterr().err.count("goes on as the first release") == 2
    # Short documents attend to fewer keys than joined ones do.
    assert all(logged(old, "train/flops")[n] < logged(new, "train/flops")[n] for n in (2, 3))


def test_sedds_protocol_on_wikitext(public_data, tmp_path):
    from lm_eval.tasks.wikitext.preprocess_wikitext import wikitext_detokenizer

    path = public_data / "wikitext2/wiki.test.raw"
    task = task_from_dict(
        {"name": "perplexity", "path": str(path), "end_each_row": True, "detokenise": "wikitext"}
    )
    rows = list(task.items().values())
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
    assert (len(rows), rows.count("")) == (4358, 1467)
    assert rows == [wikitext_detokenizer({"page": x}) if x.strip() else "" for x in lines]
    assert detokenise(" it 's $ N N N for <unk> n't \n", "ptb") == "it's $1 1 1 for ?n't"


def test_sedds_windows_are_disjoint_and_wholly_scored(tmp_path):
    size = len(byte_tokenizer()) + 1
    config = diffusion_config(size, whole_sequence=True, next_token_weight=0)
    language_model(random_model(size), config, tokenizer=byte_tokenizer()).save(tmp_path / "m")
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "123"}, {"text": ""}] * 9)
    task = "task=perplexity", f"task.path={path}", "task.window=10", "task.draws=2"
    _, rows = evaluate(tmp_path / "a", f"checkpoint={tmp_path}/m", *task, "task.end_each_row=true")
    assert [row["tokens"] for row in rows] == [10] * 4  # of 9 x (3 + 1 + 1) tokens


@pytest.mark.slow
def test_no_bound_is_below_the_entropy_and_samples_have_the_datas_lengths(train, tmp_path):
    """A text is 1 to 8 ones, so its entropy is log 8, over 5.5 tokens with the end token."""
    rng = np.random.default_rng(0)
    for name, count in (("train", 20_000), ("test", 800)):
        write_rows(
            tmp_path / f"{name}.jsonl", [{"text": "1" * n} for n in rng.integers(1, 9, count)]
        )
    data = [f"data.path={tmp_path}/train.jsonl", "data.validation_share=0", "data.max_length=24"]
    options = ["model=tiny", "objective=mdlm", "trainer.max_steps=500", "trainer.val_samples=0"]
    run_dir = train("a", *data, *options)
    task = "task=perplexity", f"task.path={tmp_path}/test.jsonl", "task.draws=8"
    results, _ = evaluate(tmp_path / "e", f"checkpoint={run_dir}/export", *task)
    entropy = 800 * math.log(8) / results["tokens"]
    assert entropy - 3 * results["bound_monte_carlo_stderr"] < results["bound"] < 1.4 * entropy

    sampling = {"sampler": "analytic", "refinement_steps": 64, "temperature": 1, "top_p": 1}
    lm = mercury.load(run_dir / "export")
    replies = lm.generate([""] * 300, seed=list(range(300)), max_tokens=23, **sampling)
    lengths = np.array([len(reply.text) for reply in replies])
    assert np.isin(lengths, range(1, 9)).mean() > 0.85 and abs(lengths.mean() - 4.5) < 0.7
    assert lengths.std() == pytest.approx(np.arange(1, 9).std(), rel=0.3)
