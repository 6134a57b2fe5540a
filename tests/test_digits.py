"""The digits example, which uses only what is public, and a tokenizer with a closed vocabulary."""

import ast
import importlib

import numpy as np
import pytest
from helpers import ROOT

from mercury import MercuryError

EXAMPLE = ROOT / "examples/digits"


def test_it_imports_only_public_modules():
    nodes = [
        node for path in EXAMPLE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    ]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {x.name for node in nodes if isinstance(node, ast.Import) for x in node.names}
    assert {name for name in modules if name.startswith("mercury")} == {"mercury", "mercury.extend"}


@pytest.mark.slow
def test_a_short_run_captions_better_than_chance_and_keeps_given_pixels(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    digits = importlib.import_module("digits")
    training, held_out = digits.load_splits()
    lm = digits.train(training, tmp_path, ["trainer.max_steps=200"])
    captioned, *_ = digits.measure(lm, training, held_out, drawings=1).values()
    assert captioned > 0.2
    picture = np.where(np.arange(64) % 3, held_out.pictures[0], digits.UNKNOWN)
    mended = digits.inpaint(lm, "seven", picture)
    assert ((mended == picture) | (picture == digits.UNKNOWN)).all() and mended.max() <= 16
    assert lm.generate([digits.START], template=["two", 2], logprobs=1).text.split()[0] == "two"
    with pytest.raises(MercuryError, match="cannot encode 'eleven'"):
        digits.draw(lm, "eleven", 1)
