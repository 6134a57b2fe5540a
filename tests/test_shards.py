"""Weights that are drawn, read and written a few rows at a time, and checkpoints as models."""

import json
import pickle
import re
import shutil

import pytest
import torch
from helpers import (
    EXPERTS,
    QUICK,
    ROOT,
    diffusion_config,
    language_model,
    mercury_cli,
    random_model,
    refusal,
)

import mercury
from mercury.checkpoint import export as exports
from mercury.checkpoint.loading import LoadOverrides, open_for_training
from mercury.checkpoint.shards import ShardedTensors, write_shards
from mercury.errors import MercuryError
from mercury.model import weights
from mercury.model.config import ModelConfig, MoEConfig
from mercury.model.transformer import Transformer
from mercury.model.weights import ALL_ROWS, RowShard, share_of_rows
from mercury.training.start import _with_mask_row

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

STAND_INS = sorted(path.parent for path in ROOT.glob("tests/reference/**/model.safetensors"))
STAND_INS = [folder for folder in STAND_INS if "dflash" not in str(folder)]  # a draft model


def in_shares(read, name, num_rows, count=3):
    return torch.cat([read(name, share_of_rows(num_rows, n, count)) for n in range(count)])


def test_shares_are_those_of_torch_chunk():
    for num_rows in range(1, 20):
        for count in range(1, 9):
            shares = [
                torch.arange(num_rows)[share_of_rows(num_rows, n, count)] for n in range(count)
            ]
            wanted = torch.arange(num_rows).chunk(count)
            assert [x.tolist() for x in shares if len(x)] == [x.tolist() for x in wanted]


def test_a_large_model_is_drawn_by_rows_from_the_usual_distributions(monkeypatch):
    monkeypatch.setattr(weights, "MAX_DRAWN_WHOLE", 0)
    monkeypatch.setattr(weights, "_CHUNK_VALUES", 300)
    moe = MoEConfig(16, expert_width=16, router="sigmoid", dense_layers=1)
    config = ModelConfig(200, 8, 2, 64, moe=moe, time_conditioning=True, qkv_bias=True)
    read = weights.random_weights(config, seed=1)
    torch.manual_seed(0)
    for name, usual in Transformer(config).state_dict().items():
        whole = read(name, ALL_ROWS)
        assert whole.equal(in_shares(read, name, len(usual))), name
        assert whole.std().item() == pytest.approx(usual.std().item(), rel=0.2), name
        assert whole.mean().item() == pytest.approx(
            usual.mean().item(), abs=0.4 * usual.std().item()
        ), name
    assert not read("embedding", ALL_ROWS).equal(
        weights.random_weights(config, 2)("embedding", ALL_ROWS)
    )


@pytest.mark.parametrize("folder", STAND_INS, ids=lambda folder: folder.name)
def test_any_family_can_be_read_by_rows(folder):
    options = {"mask_token_id": 1} if re.match("llada[2_]|a2d|fast", folder.name) else {}
    read = open_for_training(str(folder), LoadOverrides(**options)).read_weights
    for name, wanted in mercury.load(folder, **options).model.state_dict().items():
        assert in_shares(read, name, len(wanted)).equal(mercury.kernels.native.unpacked(wanted)), (
            name
        )


@pytest.mark.parametrize(("mask", "vocab_size"), [(7, 8), (4, 7)])
def test_the_mask_row_is_the_mean_in_whichever_share_it_falls(mask, vocab_size):
    table = torch.arange(14.0).view(7, 2)
    read = _with_mask_row(lambda _, rows: table[rows], mask, vocab_size)
    wanted = torch.cat([table[:mask], table[:mask].mean(0, keepdim=True), table[mask + 1 :]])
    for count in range(1, 10):
        assert in_shares(read, "embedding", vocab_size, count).equal(wanted)


def test_a_large_export_is_written_in_several_files(tmp_path, monkeypatch):
    lm = language_model(random_model(), diffusion_config())
    exports.save_export(lm.export(), tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(exports, "MAX_FILE_BYTES", 20_000)
        exports.save_export(lm.export(), tmp_path / "model")
    index = json.loads((tmp_path / "model/model.safetensors.index.json").read_text())
    files = {path.name for path in tmp_path.glob("model/*.safetensors")}
    assert len(files) > 2 and files == set(index["weight_map"].values())
    assert mercury.load(tmp_path / "model").fingerprint() == lm.fingerprint()
    exports.save_export(lm.export(), tmp_path / "model")
    assert [path.name for path in tmp_path.glob("model/model*")] == ["model.safetensors"]


@pytest.fixture
def shards(tmp_path):
    values = torch.arange(12.0).view(6, 2)
    write_shards({"x": RowShard(values.shape, 0, values)}, tmp_path / "shards", None)
    assert ShardedTensors(tmp_path / "shards").read("x", slice(2, 5)).equal(values[2:5])
    return tmp_path / "shards"


def test_a_shard_that_is_cut_short_is_refused(shards):
    (file,) = shards.glob("*.distcp")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(MercuryError, match=r"cannot read .*shards"):
        ShardedTensors(shards).read("x")


def test_an_index_that_names_code_is_refused(shards):
    (shards / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(MercuryError, match=r"names builtins\.print, and no code is run"):
        ShardedTensors(shards)


def test_the_last_checkpoints_are_kept_and_each_is_a_model(train, tmp_path, capsys):
    command = [*QUICK, *EXPERTS, "trainer.checkpoint_every_n_steps=1", "optimizer.decay_share=0"]
    command += ["optimizer.warmup_steps=0"]
    run_dir = train("long", *command, "trainer.max_steps=4", "trainer.keep_checkpoints=3")
    names = {path.name for path in run_dir.glob("checkpoints/*")}
    assert names == {"last.ckpt", "step_2.ckpt", "step_3.ckpt", "step_4.ckpt"}
    shorter = train("short", *command, "trainer.max_steps=2")
    lm = mercury.load(run_dir / "checkpoints/step_2.ckpt")
    assert lm.fingerprint() == mercury.load(shorter / "export").fingerprint()
    assert lm.encode("Hi") == mercury.load(shorter / "export").encode("Hi")
    train("long", *command, "trainer.max_steps=5")  # Without the option, none is removed.
    assert names == {path.name for path in run_dir.glob("checkpoints/*")}
    missing = f"checkpoint={run_dir}/checkpoints/step_1.ckpt"
    assert "its folder has last.ckpt, step_2.ckpt" in refusal("sample", missing, "--prompt", "Hi")


def test_a_checkpoint_of_lora_loads_merged_and_can_be_trained_from(train, export, tmp_path):
    command = [*QUICK, "trainer.max_steps=2"]
    run_dir = train("lora", *command, f"init_from={export}", "lora.rank=2", "lora.alpha=6")
    checkpoint = run_dir / "checkpoints/last.ckpt"
    mercury_cli("export", f"checkpoint={checkpoint}", f"output={tmp_path}/copy")
    wanted = mercury.load(run_dir / "export").fingerprint()
    assert mercury.load(tmp_path / "copy").fingerprint() == wanted
    further = [
        train(name, *command, f"init_from={x}")
        for name, x in (("a", checkpoint), ("b", run_dir / "export"))
    ]
    assert len({mercury.load(folder / "export").fingerprint() for folder in further}) == 1


def test_a_checkpoint_without_its_shards_says_so(tmp_path):
    shutil.copytree(ROOT / "tests/formats/2/run", tmp_path / "run")
    shutil.rmtree(next(tmp_path.glob("run/checkpoints/step_*")))
    with pytest.raises(MercuryError, match=r"cannot read .*step_2-.*No such file"):
        mercury.load(tmp_path / "run/checkpoints/last.ckpt")
