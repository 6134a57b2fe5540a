"""Templates: given tokens at any positions, and gaps that the model fills together."""

import dataclasses
import json
import random

import pytest
import torch
from helpers import (
    byte_tokenizer,
    diffusion_config,
    language_model,
    mercury_cli,
    random_model,
    refusal,
)
from servers import serving

from mercury import MercuryError
from mercury.engine.decoding import SAMPLERS

END, PROMPT = 0, [3, 4, 5]
WHOLE = {"whole_sequence": True, "next_token_weight": 0}
KINDS = {
    "block": diffusion_config(),
    "whole": diffusion_config(**WHOLE),
    "shifted": diffusion_config(logit_shift=True, **WHOLE),
    "uniform": diffusion_config(noise="uniform"),
    "whole uniform": diffusion_config(noise="uniform", **WHOLE),
    "block-causal": dataclasses.replace(diffusion_config(next_token_weight=0), block_causal=True),
}
EXTRAS = [{}, {}, {"editing_threshold": 0.0}, {"sub_block_size": 2}, {"causal_first_token": True}]
EXTRAS += [{"cache": "dual", "block_size": 3}, {"guidance": 2.0}]


def lm_of(kind):
    return language_model(random_model(), KINDS[kind], (END,))


@pytest.mark.parametrize("kind", KINDS)
def test_given_tokens_never_change(kind):
    lm, rng, worked = lm_of(kind), random.Random(kind), set()
    for sampler in [name for name in SAMPLERS if name not in SAMPLERS.added_by_users()] * 12:
        # A given token may be the end token or the mask. None is a gap.
        wanted = [
            rng.choice([None, None, END, 23, rng.randrange(23)]) for _ in range(rng.randint(0, 14))
        ]
        wanted.insert(rng.randint(0, len(wanted)), None)
        if rng.random() < (0.8 if sampler == "autoregressive" else 0.2):
            wanted.sort(key=lambda token: token is None)
        template = [1 if token is None else [token] for token in wanted]
        options = {"refinement_steps": rng.choice([1, 3, 8]), "logit_bias": {END: 100}}
        try:
            updates = list(
                lm.stream(
                    PROMPT,
                    template=template,
                    sampler=sampler,
                    seed=0,
                    **options,
                    **rng.choice(EXTRAS),
                )
            )
        except MercuryError:
            continue
        worked.add(sampler)
        out = updates[-1].result
        assert out.finish_reason == "stop"
        for token, given in zip(out.token_ids, wanted, strict=True):
            assert token != END if given is None else token == given, (sampler, template)
    assert {"euler", "analytic", "entropy_bound"} <= worked
    assert ("autoregressive" in worked) == KINDS[kind].predicts_next_token


def test_gaps_are_filled_together_from_both_sides():
    lm = lm_of("whole")
    out = lm.generate(PROMPT, template=[[7], 2, [8, 9], 1], temperature=0, refinement_steps=1)
    logits = lm.logits([*PROMPT, 7, 23, 23, 8, 9, 23])[0, len(PROMPT) :]
    best = logits.index_fill(1, torch.tensor([END, 23]), -torch.inf).argmax(1).tolist()
    assert (out.token_ids, out.forward_passes) == ([7, *best[1:3], 8, 9, best[5]], 1)


def test_a_template_that_only_begins_a_reply_equals_a_longer_prompt():
    lm, options = (
        lm_of("block"),
        {"sampler": "autoregressive", "temperature": 0, "ignore_eos": True},
    )
    continued = lm.generate([*PROMPT, 7, 8], max_tokens=5, **options)
    assert lm.generate(PROMPT, template=[[7, 8], 5], **options).token_ids[2:] == continued.token_ids


def test_a_model_that_cannot_see_past_a_gap_says_so(caplog):
    lm, template = lm_of("block"), [2, [7, 8, 9]]
    for sampler in "autoregressive", "verified":
        with pytest.raises(MercuryError, match=f"after a gap, which sampler={sampler} cannot see"):
            lm.generate(PROMPT, template=template, sampler=sampler)
    lm.generate(PROMPT, template=template, block_size=5)
    lm.generate(PROMPT, template=[[6] * 5, 1, [7], 6])
    lm_of("whole").generate(PROMPT, template=template, block_size=2)
    assert not caplog.text
    lm.generate([PROMPT] * 3, template=template)
    assert caplog.text.count("beyond that gap's block of 4 tokens") == 1


def test_text_is_given_as_typed_and_sets_the_length():
    tokenizer = byte_tokenizer()
    size = len(tokenizer) + 1
    lm = language_model(
        random_model(size),
        diffusion_config(size, **WHOLE),
        tokenizer.end_ids,
        tokenizer,
        decoding={"max_tokens": 2},
    )
    parts = ["The ", 3, " sat <|endoftext|> 你", 0, "", 1]
    out = lm.generate("hello", template=parts, seed=0)
    assert out.text.startswith("The ") and parts[2] in out.text
    assert not set(tokenizer.end_ids) & set(out.token_ids)
    assert "░" in next(lm.stream("hello", template=parts, sampler="confidence")).draft


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"template": "The 3"}, "template is a list"),
        ({"template": [[1], -1]}, "one part is -1"),
        ({"template": [2.5]}, "one part is 2.5"),
        ({"template": [True]}, "one part is True"),
        ({"template": [[1, 2], 0]}, "template has no gap"),
        ({"template": [[24], 1]}, "template: token ids must be"),
        ({"template": ["a", 1]}, "template: text needs a tokenizer"),
        ({"template": [10**12]}, "template is too long"),
        ({"template": [5], "max_tokens": 4}, "template has 5 tokens, and max_tokens is 4"),
        ({"template": [5], "stop": "a"}, "stop needs a reply with no template"),
        ({"template": [5], "response_format": "json_object"}, "cannot go with response_format"),
        ({"template": [5], "sampler": "verified"}, "cannot go with sampler=verified"),
    ],
)
def test_what_cannot_work_is_refused(options, cause):
    with pytest.raises(MercuryError, match=cause):
        lm_of("block").generate(PROMPT, **options)


def test_the_command_line_and_the_server_agree(export, capsys):
    template = ["Then, ${a} ", 20, " = 7", 2]
    options = f"checkpoint={export}", "--prompt", "Ava", "temperature=0", "guidance=1.5"
    mercury_cli("sample", *options, f"template={json.dumps(template)}")
    printed = capsys.readouterr()
    assert printed.out.startswith(template[0]) and "block_size" in printed.err
    assert "not valid JSON" in refusal("sample", *options, "template=[The, 3]")
    body = {"messages": [{"role": "user", "content": "Ava"}], "temperature": 0, "guidance": 1.5}
    with serving(export, "port=0") as server:
        status, answer = server.call("/v1/chat/completions", body | {"template": template})
        assert status == 200 and "block_size" in answer["warning"]
        assert answer["choices"][0]["message"]["content"] + "\n" == printed.out
        status, answer = server.call("/v1/chat/completions", body | {"template": [10**9]})
        assert status == 400 and answer["error"]["param"] == "template"
