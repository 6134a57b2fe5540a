"""Classifier-free guidance, against its formula on two plain passes."""

import numpy as np
import pytest
import torch
from helpers import QUICK, diffusion_config, document, language_model, random_model, refusal

from mercury import MercuryError
from mercury.data.batches import MicroBatches
from mercury.data.corpus import Corpus
from mercury.engine.kv_cache.block_manager import CacheConfig

MASK, PROMPT = 23, [3, 4, 5, 6]
WHOLE = diffusion_config(whole_sequence=True, next_token_weight=0)


def guided_log_probs(lm, prompt, rest, scale):
    conditional, unconditional = lm.logits([prompt + rest, [MASK] * len(prompt) + rest])[..., :MASK]
    return (unconditional + scale * (conditional - unconditional)).log_softmax(1)


@pytest.mark.parametrize("scale", [0.5, 1.0, 2.5])
@pytest.mark.parametrize("head_bias", [False, True])
def test_lladas_sampler_with_guidance_equals_two_plain_passes(scale, head_bias):
    lm = language_model(random_model(head_bias=head_bias), WHOLE)
    reply, wanted = [MASK] * 6, {}
    for _ in reply:
        log_probs, tokens = guided_log_probs(lm, PROMPT, reply, scale)[len(PROMPT) :].max(1)
        place = max((x for x in range(6) if reply[x] == MASK), key=lambda x: log_probs[x])
        reply[place], wanted[place] = tokens[place].item(), log_probs[place].item()
    options = {"sampler": "confidence", "refinement_steps": 6, "max_tokens": 6, "logprobs": 0}
    out = lm.generate(PROMPT, guidance=scale, temperature=0, **options)
    assert (out.token_ids, out.forward_passes) == (reply, 6)
    found = [entry.logprob for entry in out.logprobs]
    print("differs by", max(abs(found[x] - wanted[x]) for x in range(6)))
    assert found == pytest.approx([wanted[x] for x in range(6)], abs=1e-4)


def test_the_clean_stream_is_guided_across_pages():
    lm, prompt = language_model(random_model(), diffusion_config()), PROMPT * 15
    options = {"sampler": "autoregressive", "max_tokens": 12, "logprobs": 0, "seed": 0}
    out = lm.generate(prompt, guidance=1.7, **options)
    log_probs = guided_log_probs(lm, prompt, out.token_ids, 1.7)[len(prompt) - 1 :]
    wanted = log_probs[range(12), out.token_ids].tolist()
    assert [entry.logprob for entry in out.logprobs] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"revision": 0.5, "refinement_steps": 6}])
def test_a_reply_is_the_same_in_a_mixed_batch_under_swapping_and_in_chunks(options):
    model = random_model(context_length=256)
    lm = language_model(model, diffusion_config())
    prompts = [PROMPT * count for count in (15, 30, 15, 16, 1, 31)]
    chosen = [{"guidance": x, "max_tokens": 20, "seed": 0, **options} for x in (2, 0.5, 1, 3, 1, 2)]
    alone = [
        lm.generate(x, cache="none", **y).token_ids for x, y in zip(prompts, chosen, strict=True)
    ]
    assert alone[0] != alone[2]
    budget = 7 * lm.engine(1).cache.full.page_bytes
    small = language_model(model, diffusion_config(), cache=CacheConfig(kv_budget=budget))
    for engine in lm.engine(6), small.engine(6), lm.engine(6, prefill_tokens=16):
        requests = (lm.request(x, lm.options(**y)) for x, y in zip(prompts, chosen, strict=True))
        sequences = [engine.submit(request) for request in requests]
        for _ in engine.drain():
            assert engine.cache.bytes_in_use <= engine.cache.budget
        assert [sequence.token_ids for sequence in sequences] == alone
        assert engine.cache.bytes_in_use == 0


@pytest.mark.parametrize(
    ("diffusion", "shape", "options", "cause"),
    [
        (diffusion_config(noise="uniform"), {}, {}, "a mask token"),
        (diffusion_config(), {}, {"sampler": "verified"}, "does not draft"),
        (diffusion_config(), {"logit_soft_cap": 5.0}, {}, "no soft cap"),
    ],
)
def test_what_cannot_be_guided_is_refused(diffusion, shape, options, cause):
    with pytest.raises(MercuryError, match=f"guidance needs .*{cause}"):
        language_model(random_model(**shape), diffusion).generate(PROMPT, guidance=2, **options)


def test_training_masks_that_share_of_the_prompts_and_nothing_else(tmp_path):
    row = [document(np.array(PROMPT), [7, 8, 0], canvas=7)]
    corpus = Corpus(tmp_path, "rows", lambda: iter([row] * 400))
    (batch,) = MicroBatches(corpus, WHOLE, 400, 1, 0, prompt_dropout=0.25)[0].batches
    is_dropped = (batch.tokens[:, :4] == MASK).all(1)
    assert 0.18 < is_dropped.float().mean() < 0.32
    assert (batch.tokens[~is_dropped, :4] == torch.tensor(PROMPT)).all()
    assert (batch.tokens[:, 4:] == torch.tensor([7, 8, 0])).all() and not batch.can_be_hit[
        :, :4
    ].any()


def test_dropping_prompts_needs_prompts_and_a_mask(text, tmp_path):
    options = "data.prompt_dropout=0.1", f"run_dir={tmp_path}/run"
    assert "no effect on texts" in refusal("train", *text, *options)
    assert "no mask token" in refusal("train", *QUICK, "noise=uniform", *options)
