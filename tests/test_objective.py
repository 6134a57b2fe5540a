"""The training loss: its value, its noise, and what each slot may see."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import Scripted, diffusion_config, document, random_model

from mercury.diffusion.layout import Document, Row, make_batch, make_batches
from mercury.diffusion.loss_output import LossOutput
from mercury.diffusion.objective import Objective


def rows_of(*documents):
    return [Row([one], [index]) for index, one in enumerate(documents)]


def test_losses_are_sums_so_a_batch_can_be_split_any_way():
    def logits(tokens, layout, sigma):  # the target 0 costs 4 nats after a 1, and 1 after a 0
        chance = torch.where(tokens == 1, -4.0, -1.0).exp()
        return torch.stack([chance, 1 - chance, chance], 1).log()

    config, model = diffusion_config(3, score_entropy_weight=0), Scripted(3, logits)
    rows, objective = rows_of(document([1], [0]), document([0], [0, 0, 0])), Objective(config, 3)
    for batches in ([make_batch(rows, config)], make_batches(rows, config)):
        loss = LossOutput.join(objective.loss(model, batch) for batch in batches)
        assert loss.total.sum() / loss.num_targets.sum() == pytest.approx(1.75)


@pytest.mark.parametrize("noise", ["absorbing", "uniform"])
def test_no_targets_give_zero(noise):
    config, model = diffusion_config(noise=noise), random_model()
    loss = Objective(config, 24).loss(model, make_batch(rows_of(document([1, 2], [])), config))
    loss.total.sum().backward()
    assert loss.total.item() == loss.num_targets.item() == 0
    assert not model.embedding.grad.any()


@pytest.mark.parametrize("whole_sequence", [False, True])
@pytest.mark.parametrize("noise", ["absorbing", "uniform"])
def test_a_row_has_the_same_loss_alone_and_beside_a_long_one(whole_sequence, noise):
    config = diffusion_config(noise=noise, whole_sequence=whole_sequence)
    model, objective = random_model(time_conditioning=True), Objective(config, 24)
    rows = rows_of(document([1, 2], [3, 4, 5, 6, 0], canvas=12), document([1], [7] * 500))
    alone, together = (objective.loss(model, make_batch(some, config)) for some in (rows[:1], rows))
    assert alone.num_targets[0] == together.num_targets[0] == 5
    torch.testing.assert_close(
        alone.total[0], together.score_entropy[0] + together.next_token[0], rtol=1e-5, atol=1e-5
    )


def test_a_block_sees_only_the_clean_past_of_its_own_document():
    config, model = diffusion_config(), random_model()
    documents = [document([1, 2, 3], range(4, 16)), document([1], [5, 6, 7])]
    batch = make_batch([Row(documents, [0])], config)
    ours, position, clean = batch.layout.document == 0, batch.layout.position, batch.layout.is_clean
    block = ours & ~clean & (position >= 7) & (position < 11)

    def moves_block(changed):
        before = model(batch.tokens, batch.layout)[block]
        return not torch.equal(before, model(batch.tokens + changed, batch.layout)[block])

    assert not moves_block(ours & clean & (position >= 7))  # its own clean copy, and all after it
    assert not moves_block(ours & ~clean & ~block)
    assert not moves_block(~ours)
    assert moves_block(ours & clean & (position == 6))


@pytest.mark.parametrize("whole_sequence", [False, True])
def test_noise_spares_the_prompt_and_the_end_token_fills_the_last_block(whole_sequence):
    config = diffusion_config(whole_sequence=whole_sequence)
    batch = make_batch(rows_of(document([1, 2, 3], [4, 5, 6, 7, 0], canvas=11)), config)
    assert batch.tokens[batch.can_be_hit].tolist() == [4, 5, 6, 7, 0, 0, 0, 0]
    noised = Objective(config, 24).add_noise(batch, min_time=1 - 1e-12)
    noisy_stream = noised.tokens[~batch.layout.is_clean].tolist()
    assert noisy_stream == [1, 2, 3] * whole_sequence + [23] * 8


def test_the_weights_mix_the_two_losses():
    config = diffusion_config(score_entropy_weight=0.5, next_token_weight=2)
    batch = make_batch(rows_of(document([1], range(2, 18))), config)
    loss = Objective(config, 24).loss(random_model(), batch)
    assert loss.score_entropy > 0 and loss.next_token > 0
    torch.testing.assert_close(
        loss.total[0], (0.5 * loss.score_entropy + 2 * loss.next_token).sum()
    )


def test_a_block_with_two_runs_of_targets_has_one_noisy_copy():
    config = dataclasses.replace(
        diffusion_config(block_size=8, next_token_weight=0), block_causal=True
    )
    rng = np.random.default_rng(0)
    for _ in range(50):
        target = np.array([False, *(rng.random(18) < 0.5), True])
        batch = make_batch([Row([Document(rng.integers(20, size=20), target)], [0])], config)
        positions = batch.layout.position[batch.can_be_hit & ~batch.is_filler]
        assert positions.tolist() == np.flatnonzero(target).tolist()
