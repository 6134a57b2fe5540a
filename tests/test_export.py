"""The export: what is saved comes back, and what is damaged is refused by name."""

import json

import pytest
import torch
from helpers import byte_tokenizer, diffusion_config, python, random_model
from safetensors.torch import load_file, save_file

import mercury
from mercury.api import LanguageModel
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import Export, save_export
from mercury.diffusion.schedules import Geometric
from mercury.text.bpe import train_bpe


def exported(folder, tokenizer=None, **objective):
    model = random_model(300, time_conditioning=True)
    config = diffusion_config(300, schedule=Geometric(0.01, 9), **objective)
    export = Export(
        CheckpointConfig(model.config, config, (0,), False, {"max_tokens": 9}), model, tokenizer
    )
    save_export(export, folder)
    return LanguageModel(export)


@pytest.mark.parametrize(
    "objective", [{}, {"noise": "uniform", "scores": "free", "whole_sequence": True}]
)
def test_a_round_trip_changes_nothing(tmp_path, objective):
    saved, loaded = exported(tmp_path, byte_tokenizer(), **objective), mercury.load(tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert loaded.config == saved.config
    assert loaded.logits([[1, 2, 3]], sigma=0.5).equal(saved.logits([[1, 2, 3]], sigma=0.5))
    assert loaded.generate("hello", seed=0) == saved.generate("hello", seed=0)


def test_a_folder_without_a_tokenizer_works_on_ids(tmp_path):
    exported(tmp_path)
    out = mercury.load(tmp_path, dtype="bfloat16", block_size=3).generate(
        [5], refinement_steps=1, ignore_eos=True
    )
    assert (len(out.token_ids), out.forward_passes, out.text) == (9, 3, "")


def test_whole_sequence_logits_see_the_future_and_free_ones_are_log_scores(tmp_path):
    lm = exported(tmp_path, scores="free", whole_sequence=True)
    scores = lm.logits([[1, 299, 3], [1, 299, 4]], sigma=torch.tensor([0.5, 0.5]))
    assert not scores[0, 1].equal(scores[1, 1]) and scores[0, 1, 299] == 0
    with pytest.raises(mercury.MercuryError, match="give sigma"):
        lm.logits([[1]])


def test_a_tokenizer_may_be_supplied_but_not_replaced(tmp_path):
    train_bpe(["jello"] * 3, 300).save(tmp_path / "other")
    exported(tmp_path / "bare"), exported(tmp_path / "whole", byte_tokenizer())
    assert mercury.load(tmp_path / "bare", tokenizer=tmp_path / "other").generate("a", seed=0).text
    with pytest.raises(mercury.MercuryError, match="has its own tokenizer"):
        mercury.load(tmp_path / "whole", tokenizer=tmp_path / "other")


def test_exporting_again_keeps_a_users_files(tmp_path):
    exported(tmp_path / "export")
    (tmp_path / "export/notes.md").write_text("mine")
    exported(tmp_path / "export", scores="free")
    assert (tmp_path / "export/notes.md").read_text() == "mine"
    assert mercury.load(tmp_path / "export").config.diffusion.objective.scores == "free"
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


def test_a_renamed_tensor_is_named(tmp_path):
    exported(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    weights["final_norm.weight"] = weights.pop("norm.weight")
    save_file({name: x.clone() for name, x in weights.items()}, tmp_path / "other.safetensors")
    (tmp_path / "other.safetensors").replace(tmp_path / "model.safetensors")
    with pytest.raises(
        mercury.MercuryError, match=r"norm.weight is missing; final_norm.weight is unexp"
    ):
        mercury.load(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.update(format_version=3), "format version 3"),
        (lambda config: config.pop("model_type"), "not that of a Mercury export"),
        (lambda config: config.pop("diffusion"), "diffusion is required"),
        (lambda config: config["model"].update(widht=3), "did you mean 'model.width'"),
        (
            lambda config: config["model"].update(mlp_width=7),
            r"up.weight has shape \[96, 32\]",
        ),
        (lambda config: config["diffusion"].update(mask_token_id=300), "below model.vocab_size"),
    ],
)
def test_a_damaged_config_is_refused(tmp_path, edit, message):
    exported(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    edit(config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(mercury.MercuryError, match=message):
        mercury.load(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_cut_file_is_refused(tmp_path, name):
    exported(tmp_path, byte_tokenizer())
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100])
    with pytest.raises(mercury.MercuryError, match=name.partition(".")[0]):
        mercury.load(tmp_path)


def test_imports_stay_light():
    code = """import sys, mercury
assert "torch" not in sys.modules
mercury.load
assert not {"lightning", "hydra", "datasets", "transformers", "triton"} & set(sys.modules)"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
