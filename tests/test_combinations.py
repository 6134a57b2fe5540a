"""Seeded draws of features together. Each works, or is refused by the name of an option."""

import collections
import itertools
import random
import re

import pytest
from helpers import EXPERTS, QUICK, mercury_cli

import mercury
from mercury.engine.decoding import SAMPLERS

KINDS = {
    "block": [],
    "uniform": ["noise=uniform", "schedule=geometric"],
    "windows": [
        "model.sliding_window=24",
        "model.self_conditioning=true",
        "data.prompt_dropout=0.5",
    ],
    "whole": ["objective=mdlm", "data.max_length=512"],
}
STEP = ["trainer.max_steps=2", "trainer.val_rows=0", "trainer.val_samples=0", "optimizer.lr=0.1"]
LOADING = {
    "quantize": [None, "fp8", "int8"],
    "kv_cache": [None, None, "fp8", "int4", "adaptive"],
    "kv_budget": [None, "40KB"],
}
DECODING = {
    "sampler": list(SAMPLERS),
    "cache": [None, None, None, "exact", "none", "prefix", "dual"],
    "refinement_steps": [1, 3, 6],
    "temperature": [0, 0.8],
    "block_size": [None, None, 5],
    "revision": [None, None, None, 0.3],
    "response_format": [None, None, "json_object"],
    "guidance": [None, None, 1.5],
    "template": [None, None, None, ["Then ", 3, " has", 2], ["Then", 4]],
    "top_k": [None, None, 5],
    "repetition_penalty": [None, None, 1.3],
    "min_tokens": [None, None, None, 6],
    "logprobs": [None, None, 2],
    "stop": [None, None, None, "."],
    "sub_block_size": [None, None, None, 2],
    "editing_threshold": [None, None, None, 0.2],
    "causal_first_token": [None, None, None, None, True],
    "draft_tokens": [None, None, None, None, 4],
    "tools": [None] * 5 + [[{"type": "function", "function": {"name": "count"}}]],
}
PROMPTS = ["Ava", "Mia has 47 stamps. " * 12, "Mia has 47 stamps. " * 12 + "How many?", "你好"]


@pytest.mark.parametrize(
    ("kind", "experts"),
    [*itertools.product(["block", "uniform", "whole"], [False, True]), ("windows", False)],
)
def test_features_work_together_or_are_refused_by_name(kind, experts, tmp_path):
    own = [*QUICK, *STEP, *KINDS[kind], *EXPERTS * experts, *["model.moe.experts=4"] * experts]
    mercury_cli("train", *own, f"run_dir={tmp_path}/plain")
    adapted = [f"init_from={tmp_path}/plain/export", "lora.rank=2", f"run_dir={tmp_path}/lora"]
    mercury_cli("train", *own, *adapted)

    rng, outcomes = random.Random(f"{kind} {experts}"), collections.Counter()
    while outcomes["works"] < 12:
        folder, batch_size = rng.choice(["plain", "lora"]), rng.choice([2, 4])
        loading, decoding = ({k: rng.choice(v) for k, v in x.items()} for x in (LOADING, DECODING))
        lm, drawn = mercury.load(tmp_path / folder / "export", **loading), loading | decoding
        options = {**decoding, "max_tokens": 20, "seed": 0}
        try:
            alone = lm.generate(PROMPTS, batch_size=1, **options)
        except mercury.MercuryError as error:
            named = [x for x in drawn if drawn[x] and re.match(rf"{x}\b|.*kv_budget", str(error))]
            assert named, (drawn, error)
            outcomes["refused"] += 1
            continue
        batched = lm.generate(PROMPTS, batch_size=batch_size, **options)
        assert [out.token_ids for out in batched] == [out.token_ids for out in alone], (
            folder,
            drawn,
        )
        for out, in_batch in zip(alone, batched, strict=True):
            assert (out.text, out.finish_reason) == (in_batch.text, in_batch.finish_reason)
            if decoding["sampler"] != "verified":  # Its drafts follow the load.
                assert out.forward_passes == in_batch.forward_passes
            assert lm.config.diffusion.mask_token_id not in out.token_ids
            if template := decoding["template"]:
                assert (
                    all(part in out.text for part in template[::2]) and out.finish_reason == "stop"
                )
                continue
            assert out.finish_reason == "stop" or len(out.token_ids) == 20
            assert out.text.startswith("{") or not decoding["response_format"] or decoding["tools"]
            if decoding["logprobs"]:
                assert [entry.token_id for entry in out.logprobs] == out.token_ids
        outcomes["works"] += 1
    assert outcomes["refused"]
