"""A run's micro-batches follow from a cap and from the memory, and one that cannot fit says so."""

import pytest
import torch
from helpers import QUICK, AfterStep, diffusion_config, logged, mercury_cli, random_model, refusal

from mercury.diffusion.layout import Document, Row, make_batch
from mercury.model.config import MoEConfig
from mercury.schema import ByteSize
from mercury.training import memory, run

GPT2 = "data.tokenizer=null", "data.vocab_size=50257"


def info(capsys, *options):
    mercury_cli("info", *options)
    return {line[:20].strip(): line[20:] for line in capsys.readouterr().out.splitlines()}


def peak(rows):
    return ByteSize.parse("peak", rows["estimated peak"].partition(",")[0])


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ("", "32 x 16 rows"),
        ("trainer=ddp trainer.devices=8", "4 x 16 rows"),
        ("trainer=ddp trainer.devices=8 trainer.num_nodes=8", "1 x 8 rows"),
        ("trainer.micro_batch_tokens=100", "512 x 1 rows"),
        ("data.batch_size=34", "17 x 2 rows"),
        ("trainer.device_memory=8GB", "256 x 2 rows"),
        ("trainer.accumulate_grad_batches=2", "2 x 256 rows"),
    ],
)
def test_the_accumulation_follows_the_cap_and_the_memory(capsys, options, step):
    rows = info(capsys, "experiment=owt_mdlm", *GPT2, *options.split())
    assert rows["a device's step"].startswith(step)
    assert ("fits" in rows["estimated peak"]) == (step != "2 x 256 rows")


def test_sharding_divides_the_state_of_the_largest_recipe(capsys):
    rows = info(capsys, "experiment=mercury", *GPT2)
    parameters = int(rows["total parameters"].replace(",", ""))
    assert ByteSize.parse("weights", rows["weights"]) == pytest.approx(
        4 * parameters / 64, rel=1e-3
    )
    assert peak(rows) < 40e9 and "bf16-mixed" in rows["strategy"]
    assert (
        "does not fit"
        in info(
            capsys,
            "experiment=mercury",
            *GPT2,
            "trainer.num_nodes=1",
            "trainer.devices=2",
            "trainer.expert_parallel=2",
        )["estimated peak"]
    )


@pytest.mark.parametrize("shape", [{}, {"mlp_width": 1024}, {"moe": MoEConfig(8, expert_width=64)}])
def test_a_layer_keeps_about_what_the_estimator_counts(shape):
    tokens = torch.randint(20, (4, 32), generator=torch.manual_seed(0)).numpy()
    rows = [Row([Document(row, row >= 0, ends=False)], [0]) for row in tokens[:, :16]]
    batch = make_batch(
        rows, diffusion_config(score_entropy_weight=1, whole_sequence=True, next_token_weight=0)
    )

    def kept(layers):
        model = random_model(layers=layers, width=64, head_width=16, **shape)
        weights = {x.untyped_storage().data_ptr() for x in model.parameters()}
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            hidden = model(batch.tokens, batch.layout)
        assert hidden.requires_grad
        return model.config, sum(size for address, size in sizes.items() if address not in weights)

    (config, two), (_, one) = kept(2), kept(1)
    counted = memory._layer_bytes(config, config.layer_specs[1], 4, 0)
    assert counted == pytest.approx((two - one) / batch.tokens.numel(), rel=0.15)


def test_the_cap_changes_nothing_that_is_learnt(train, capsys):
    command = [*QUICK, "trainer.max_steps=3", "trainer.log_every_n_steps=1"]
    whole, parts = train("a", *command), train("b", *command, "trainer.micro_batch_tokens=1")
    errors = capsys.readouterr().err
    assert errors.startswith("device: cpu, 32-true\n") and errors.count("4 micro-batches of 1") == 1
    assert logged(parts, "train/loss") == pytest.approx(logged(whole, "train/loss"), rel=1e-4)


def test_a_model_that_cannot_fit_is_refused_before_the_data_is_opened(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "Source", None)
    options = "model=moe_large", "data.path=none.txt", "trainer.device_memory=80GB", "device=cpu"
    message = refusal("train", *options, f"run_dir={tmp_path}/run")
    assert "which has 80 GB; try trainer=fsdp" in message and not (tmp_path / "run").exists()


def test_long_rows_are_refused_for_text_and_only_warned_of_for_chats(tmp_path, train, capsys):
    options = [*QUICK, "data.max_length=30000", "trainer.device_memory=2GB", "trainer.max_steps=1"]
    assert (train("chats", *options) / "export").exists()
    assert "warning: with rows of 30000 tokens, this run needs" in capsys.readouterr().err
    (tmp_path / "text.txt").write_text("one\n\ntwo")
    text = f"data.path={tmp_path}/text.txt", "data.word_problems=null", f"run_dir={tmp_path}/text"
    assert "trainer.gradient_checkpointing=true" in refusal("train", *options, *text)


def test_running_out_of_memory_names_the_options_that_help(train):
    allocate = AfterStep(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(
        SystemExit, match=r"^error: out of memory; lower trainer.micro_batch_tokens"
    ):
        train("run", *QUICK, callback=allocate)
