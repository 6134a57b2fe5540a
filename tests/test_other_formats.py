"""`mercury export` for transformers and for PEFT, and PEFT's adapters coming in."""

import json
import shutil

import pytest
import torch
from helpers import (
    ROOT,
    byte_tokenizer,
    diffusion_config,
    language_model,
    mercury_cli,
    random_model,
    refusal,
    write_rows,
)
from safetensors.torch import load_file
from stand_ins import MADE, MORE, STORED, edit_json, folder_of, lacking, saved_with_noise

import mercury
from mercury import MercuryError
from mercury.checkpoint import export
from mercury.model.config import MoEConfig, RopeScaling

FIRST = ROOT / "tests/reference/checkpoints"
IDS = torch.arange(3, 23)[None]


def exported(checkpoint, output, *options, to="transformers"):
    mercury_cli("export", f"checkpoint={checkpoint}", f"output={output}", f"format={to}", *options)
    return output


def in_transformers(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.requires_grad_(False)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)


def assert_opens_in_transformers(checkpoint, output, text):
    """transformers reads the text as we do, and gives the same logits for it."""
    from transformers import AutoTokenizer

    lm, theirs = mercury.load(checkpoint), in_transformers(exported(checkpoint, output))
    ids = AutoTokenizer.from_pretrained(output)(text, add_special_tokens=False)["input_ids"]
    assert ids == lm.tokenizer.encode(text)
    ours = lm.logits(ids)
    found = theirs.float()(torch.tensor([ids])).logits
    torch.testing.assert_close(found, ours, atol=1e-3, rtol=0)
    return ours


def tensors_in(folder):
    if (folder / "pytorch_model.bin").exists():
        return torch.load(folder / "pytorch_model.bin")
    files = folder.glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def random_llama(folder, **settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=len(byte_tokenizer()), **sizes, **settings)
    byte_tokenizer().save(folder)
    return saved_with_noise(LlamaForCausalLM(config), folder)


def fine_tune(init_from, run_dir, *options, experiment="finetune"):
    rows = [{"input_ids": [*range(first, first + 12)]} for first in range(3, 12)]
    data = write_rows(run_dir.with_suffix(".jsonl"), rows)
    mercury_cli(
        *("train", f"experiment={experiment}", f"init_from={init_from}", f"data.path={data}"),
        *("data.max_length=24", "trainer.max_steps=3", "trainer.val_samples=0"),
        *("trainer.val_monte_carlo_error=0.9", f"run_dir={run_dir}", *options),
    )
    return mercury.load(run_dir / "export")


@pytest.mark.parametrize(
    ("shape", "model_type"),
    [
        ({"tie_embeddings": True}, "qwen3"),
        ({"drafter_rank": 2, "stream_embedding": True, "self_conditioning": True}, "qwen3"),
        ({"rope_scaling": RopeScaling("yarn", 4.0, 16, 1.0, 8.0, 1.2)}, "qwen3"),
        ({"qk_norm": False, "rope_scaling": RopeScaling("llama3", 8.0, 16, 1.0, 4.0)}, "llama"),
        ({"qk_norm": False, "qkv_bias": True}, "qwen2"),
        ({"moe": MoEConfig(4, 2, 8, dense_layers=1)}, "qwen3_moe"),
        ({"moe": MoEConfig(4, 1, 8)}, "qwen3_moe"),
    ],
)
def test_a_causal_stream_opens_in_transformers(tmp_path, shape, model_type, monkeypatch):
    monkeypatch.setattr(export, "MAX_FILE_BYTES", 20_000)
    lm = language_model(random_model(**shape), diffusion_config())
    lm.save(tmp_path / "ours")
    theirs = in_transformers(exported(tmp_path / "ours", tmp_path / "theirs"))
    assert theirs.config.model_type == model_type
    assert_close(theirs(IDS).logits, lm.logits(IDS))
    reply = lm.generate(IDS[0], sampler="autoregressive", temperature=0, max_tokens=30)
    assert theirs.generate(IDS, max_new_tokens=30)[0, 20:].tolist() == reply.token_ids


def test_a_quantised_export_is_written_in_floating_point(tmp_path):
    language_model(random_model(), diffusion_config()).save(tmp_path / "ours")
    exported(tmp_path / "ours", tmp_path / "int8", "quantize=int8", to="mercury")
    theirs = in_transformers(exported(tmp_path / "int8", tmp_path / "theirs"))
    assert_close(theirs(IDS).logits, mercury.load(tmp_path / "int8", quantize="none").logits(IDS))


@pytest.mark.parametrize(
    ("shape", "objective", "message"),
    [
        ({"moe": MoEConfig(4, 2, 8, router="sigmoid")}, {}, "no form for model.moe.router=sigmoid"),
        ({"moe": MoEConfig(4, 2, 8, shared=1)}, {}, "model.moe.shared=1"),
        ({"moe": MoEConfig(4, 2, 8), "qk_norm": False}, {}, "model.qk_norm=False"),
        ({"time_conditioning": True}, {}, "model.time_conditioning=True"),
        ({"sliding_window": 8}, {}, "model.sliding_window=8"),
        ({}, {"next_token_weight": 0}, "no causal stream"),
    ],
)
def test_what_has_no_such_form_is_refused_by_name(tmp_path, shape, objective, message):
    language_model(random_model(**shape), diffusion_config(**objective)).save(tmp_path / "ours")
    command = f"checkpoint={tmp_path / 'ours'}", f"output={tmp_path / 'out'}", "format=transformers"
    assert message in refusal("export", *command) and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", [*sorted(x.name for x in FIRST.iterdir()), *STORED, *MADE])
def test_an_import_returns_to_its_own_layout_with_the_originals_tensors(name, tmp_path):
    folder = FIRST / name if (FIRST / name).exists() else folder_of(name, tmp_path)
    options = {"mask_token_id": 95} if name == "llada2" else lacking(name)
    arguments = [f"{key}={value}" for key, value in options.items()]
    mercury.load(folder, **options).save(tmp_path / "ours")
    direct = exported(folder, tmp_path / "direct", *arguments)
    wanted = tensors_in(folder)
    for found in map(tensors_in, (direct, exported(tmp_path / "ours", tmp_path / "later"))):
        assert found.keys() == wanted.keys()
        assert all(found[key].float().equal(tensor.float()) for key, tensor in wanted.items())
    original, written = (json.loads((x / "config.json").read_text()) for x in (folder, direct))
    assert original.items() <= written.items()


def test_a_fine_tuned_import_keeps_its_layout_and_its_authors_code(tmp_path, capsys):
    folder = shutil.copytree(MORE / "fast_dllm_v2", tmp_path / "base")
    (folder / "modeling.py").write_text("raise SystemExit('this is only copied')")
    tuned = fine_tune(folder, tmp_path / "run", "mask_token_id=94", "block_size=4")
    out = exported(tmp_path / "run/checkpoints/last.ckpt", tmp_path / "out")
    again = mercury.load(out, mask_token_id=94)
    assert again.config.diffusion == tuned.config.diffusion
    assert again.logits(IDS).equal(tuned.logits(IDS)) and (out / "modeling.py").exists()
    shutil.rmtree(folder)
    exported(tmp_path / "run/export", tmp_path / "without")
    assert "lacks the original's Python files" in capsys.readouterr().err


@pytest.mark.parametrize("base", ["llama", "llada"])
def test_a_converted_model_gives_its_causal_stream(tmp_path, base):
    random_llama(tmp_path / "llama", tie_word_embeddings=True)
    folder = tmp_path / "llama" if base == "llama" else FIRST / base
    tuned = fine_tune(folder, tmp_path / "run", experiment="convert")
    theirs = in_transformers(exported(tmp_path / "run/export", tmp_path / "out"))
    assert_close(theirs(IDS).logits, tuned.logits(IDS))
    assert theirs.generation_config.suppress_tokens == [tuned.config.diffusion.mask_token_id]


@torch.no_grad()
def test_a_lora_run_opens_in_peft_and_merged_in_transformers(tmp_path):
    from peft import PeftModel

    base = random_llama(tmp_path / "base")
    with torch.enable_grad():
        tuned = fine_tune(tmp_path / "base", tmp_path / "run", "lora.rank=2", "lora.alpha=6")
    wanted = tuned.logits(IDS)
    assert not torch.allclose(wanted, base(IDS).logits, atol=0.01)
    assert_close(
        in_transformers(exported(tmp_path / "run/export", tmp_path / "a"))(IDS).logits, wanted
    )
    adapter = exported(tmp_path / "run/export", tmp_path / "adapter", to="peft")
    assert_close(PeftModel.from_pretrained(base, adapter)(IDS).logits, wanted)
    assert_close(mercury.load(adapter).logits(IDS), wanted)

    with torch.enable_grad():
        fine_tune(tmp_path / "run/export", tmp_path / "second", "lora.rank=2")
        fine_tune(adapter, tmp_path / "whole")
    for run, message in (("second", "another project's model"), ("whole", "with lora.rank")):
        command = f"checkpoint={tmp_path / run}", f"output={tmp_path / 'b'}", "format=peft"
        assert message in refusal("export", *command)


def peft_adapter(folder, **settings):
    from peft import LoraConfig, get_peft_model

    random_llama(folder / "base")
    config = LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, **settings)
    model = get_peft_model(in_transformers(folder / "base"), config)
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.requires_grad * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return model.requires_grad_(False)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"up_proj": 2}},
        {"target_modules": ["k_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["o_proj", "lm_head"]},
    ],
)
def test_pefts_adapter_loads_onto_its_base(tmp_path, settings, capsys):
    theirs = peft_adapter(tmp_path, **settings)
    assert_close(mercury.load(tmp_path / "adapter").logits(IDS), theirs(IDS).logits)
    questions = write_rows(tmp_path / "questions.jsonl", [{"prompt": "1 + 2", "answer": "3"}])
    task = "task=custom", f"task.path={questions}", "max_tokens=2", f"run_dir={tmp_path}/e"
    mercury_cli("evaluate", f"checkpoint={tmp_path / 'adapter'}", *task, "quantize=int8")
    mercury_cli("info", f"checkpoint={tmp_path / 'adapter'}")
    assert "total parameters" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True in adapter_config.json"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"base_model_name_or_path": "/no/such/folder"}, "the adapter .*/no/such/folder"),
        ({"base_model_name_or_path": str(FIRST / "dream")}, "fits no tensor"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(tmp_path, change, message):
    peft_adapter(tmp_path, target_modules=["q_proj"])
    edit_json(tmp_path / "adapter/adapter_config.json", **change)
    with pytest.raises(MercuryError, match=message):
        mercury.load(tmp_path / "adapter")


def test_a_model_of_plain_text_keeps_its_start_token_and_gains_no_chat(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = byte_tokenizer()
    vocab, end_ids = len(tokenizer) + 1, (tokenizer.end_id,)
    model, config = random_model(vocab), diffusion_config(vocab)
    lm = language_model(model, config, end_ids, tokenizer, start_token=True, chat=False)
    lm.save(tmp_path / "ours")
    output = exported(tmp_path / "ours", tmp_path / "theirs")
    assert AutoTokenizer.from_pretrained(output).encode("hi") == lm.encode("hi")
    assert mercury.load(output).encode("hi") == lm.encode("hi")


def test_a_block_size_that_the_original_only_implies_is_written_once_it_differs(tmp_path):
    output = exported(FIRST / "llada2", tmp_path / "out", "block_size=8", "mask_token_id=5")
    assert mercury.load(output, mask_token_id=5).config.diffusion.block_size == 8


def test_an_adapter_that_unties_its_base_is_refused(tmp_path):
    from peft import LoraConfig, get_peft_model

    random_llama(tmp_path / "base", tie_word_embeddings=True)
    config = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    get_peft_model(in_transformers(tmp_path / "base"), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(MercuryError, match="ties to the head"):
        mercury.load(tmp_path / "adapter")
