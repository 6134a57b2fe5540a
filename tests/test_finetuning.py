"""LoRA and filling in the middle."""

import random

import numpy as np
import pytest
import torch
from helpers import (
    SMALL,
    byte_tokenizer,
    diffusion_config,
    document,
    logged,
    mercury_cli,
    merged,
    random_model,
    refusal,
    state_of,
    write_rows,
)

import mercury
from mercury.data.packing import Packer
from mercury.diffusion.layout import Row, make_batch
from mercury.model.config import MoEConfig
from mercury.text.fill_in import FillIn
from mercury.training.adapters import add_lora
from mercury.training.config import LoraConfig


@pytest.mark.parametrize("moe", [None, MoEConfig(4, 2, 16, shared=1)])
@torch.no_grad()
def test_adapters_start_as_no_change_and_merge_exactly(moe):
    model, config = random_model(moe=moe, qkv_bias=True), LoraConfig(3, 6)
    batch = make_batch([Row([document([1, 2], range(20))], [0])], diffusion_config())
    before = model(batch.tokens, batch.layout)
    add_lora(model, config, 0)
    assert model(batch.tokens, batch.layout).equal(before)
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    assert len(trained) == (24 if moe else 16) and all(".lora." in name for name in trained)
    for parameter in trained.values():
        parameter.data.normal_(std=0.2)
    after, plain = (
        model(batch.tokens, batch.layout),
        merged(model, config),
    )
    assert (after - before).abs().max() > 0.1
    torch.testing.assert_close(plain(batch.tokens, batch.layout), after, atol=1e-4, rtol=0)


def test_lora_trains_resumes_samples_and_is_evaluated(train, export, tmp_path):
    command = ["experiment=finetune", f"init_from={export}", "lora.rank=2", "max_tokens=8"]
    rows = [{"prompt": f"Ava has {n}", "response": "#### 7"} for n in range(60)]
    command += [f"data.path={write_rows(tmp_path / 'a.jsonl', rows)}", "optimizer.lr=0.03"]
    train("a", *command, "trainer.max_steps=10")
    run_dir = train("a", *command, "trainer.max_steps=20")
    nats = logged(run_dir, "val/causal")
    assert nats[20] < nats[10] < nats[0]
    assert all(".lora." in name for name in state_of(run_dir))

    base, tuned = (mercury.load(path).model.state_dict() for path in (export, run_dir / "export"))
    for name, weight in base.items():
        if name.endswith(("qkv.weight", "up.weight", "out.weight")):
            assert torch.linalg.matrix_rank(tuned[name] - weight, rtol=1e-3) == 2
        else:
            assert tuned[name].equal(weight)
    task = ["task=word_problems", "limit=2", "max_tokens=8", f"run_dir={tmp_path}/e"]
    mercury_cli("evaluate", f"checkpoint={run_dir}/export", *task)
    assert (tmp_path / "e/results.json").exists()
    assert "lora.rank is 2, not 4" in refusal(
        "train", *command, "lora.rank=4", f"run_dir={run_dir}"
    )


def packer(max_length, share):
    tokenizer = byte_tokenizer()
    return Packer(tokenizer, max_length, False, fill_in=FillIn.of(tokenizer), fim_share=share)


@pytest.mark.parametrize("seed", range(5))
def test_gapped_texts_fit_and_lose_no_character(seed):
    rng = random.Random(seed)
    text, pieces = "".join(rng.choices("hello wörld你好\n", k=rng.randrange(1, 600))), []
    for (one,) in packer(96, 1.0).rows([text]):
        assert len(one.tokens) <= 96 and one.tokens[-1] == byte_tokenizer().end_id
        given, middle = (byte_tokenizer().decode(one.tokens[x]) for x in (~one.target, one.target))
        around = given.removeprefix("<|fim_prefix|>").removesuffix("<|fim_middle|>")
        pieces.append(around.replace("<|fim_suffix|>", middle))
    assert "".join(pieces) == text


def test_the_share_is_kept_and_a_chat_stays_a_chat():
    gapped = [packer(96, 0.3).documents(f"text {n}")[0].canvas > 0 for n in range(1000)]
    assert np.mean(gapped) == pytest.approx(0.3, abs=0.05)
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    (plain,), (kept, _) = (packer(96, share).documents(chat) for share in (0.0, 1.0))
    assert kept.tokens.tolist() == plain.tokens.tolist()


def test_a_block_model_learns_to_read_the_suffix(train, tmp_path):
    """The first letter of a text can be known only from those after it."""
    rows = [{"text": letter * size} for letter in "1234" for size in (2, 3)]
    options = [f"data.path={write_rows(tmp_path / 'a.jsonl', rows * 2)}", "data.validation_share=0"]
    options += [*SMALL, "data.fim_share=1", "trainer.max_steps=150", "optimizer.lr=0.01"]
    lm = mercury.load(train("a", *options, "data.batch_size=8", "block_size=4") / "export")
    markers = lm.config.fill_in
    assert [len(ids) for ids in (markers.prefix, markers.suffix, markers.middle)] == [1, 1, 1]
    mixed = Packer(lm.tokenizer, 64, False, fill_in=markers, fim_share=1.0)
    for row in rows:
        (one,) = mixed.documents(row["text"])
        given, wanted = (
            one.tokens[~one.target].tolist(),
            lm.tokenizer.decode(one.tokens[one.target]),
        )
        cut = given.index(markers.suffix[0])
        prefix, suffix = map(lm.tokenizer.decode, (given[:cut], given[cut:]))
        assert lm.request(prefix, lm.options(suffix=suffix)).prompt == given
        if prefix or suffix:
            for sampler in ("threshold", "autoregressive"):
                out = lm.generate(prefix, suffix=suffix, temperature=0, sampler=sampler)
                assert set(out.text) <= set(row["text"]) and out.finish_reason == "stop", wanted
    with pytest.raises(mercury.MercuryError, match="not with chat messages"):
        lm.generate([{"role": "user", "content": "1"}], suffix="1")
    message = refusal("train", *options, "objective=mdlm", f"run_dir={tmp_path}/b")
    assert "they fill any gap" in message
