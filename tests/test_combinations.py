"""Seeded draws of features together. Each works, or is refused by the name of an option."""

import collections
import dataclasses
import random
import re

import pytest
from helpers import EXPERTS, QUICK, mercury_cli

import mercury
from mercury.engine.decoding import SAMPLERS

KINDS = {
    "block": [],
    "uniform": ["noise=uniform", "schedule=geometric"],
    "whole": ["objective=mdlm", "data.max_length=192"],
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
}
PROMPTS = ["Ava", "Mia has 47 stamps. " * 12, "Mia has 47 stamps. " * 12 + "How many?", "你好"]


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize("kind", KINDS)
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
        if decoding["sampler"] == "verified":  # Its drafts follow the load.
            alone, batched = (
                [dataclasses.replace(x, forward_passes=0) for x in replies]
                for replies in (alone, batched)
            )
        assert batched == alone, (folder, drawn)
        for out in alone:
            assert lm.config.diffusion.mask_token_id not in out.token_ids
            assert (len(out.token_ids) == 20) == (out.finish_reason == "length")
            assert out.text.startswith("{") or not decoding["response_format"]
        outcomes["works"] += 1
    assert outcomes["refused"]
