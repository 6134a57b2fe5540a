"""Other projects' checkpoints, against their own code's outputs and against transformers."""

import json
import os
import shutil

import pytest
import torch
from helpers import ROOT, byte_tokenizer, mercury_cli, python, refusal, write_rows
from safetensors.torch import load_file, save_file

import mercury
from mercury import MercuryError
from mercury.checkpoint import tensors
from mercury.checkpoint.loading import read_model_config
from mercury.logs import log_to_stderr
from mercury.text.tokenizer import Tokenizer

STAND_INS = ROOT / "tests/reference/checkpoints"
OUTPUTS = {"dream": "shifted_logits", "sedd": "log_score"}
FAMILIES = ["llada", "dream", "sdar", "llada2", "mdlm", "sedd"]
SMALL = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64, "rope_theta": 500.0}


def expected(family):
    return load_file(STAND_INS / family / "expected.safetensors")


def lacking(family):
    """What the family's config does not say."""
    return {"mask_token_id": int(expected(family)["mask_token_id"])} if family == "llada2" else {}


def stand_in(family, **options):
    return mercury.load(STAND_INS / family, **lacking(family), **options)


def edited(tmp_path, family, edit):
    folder = shutil.copytree(STAND_INS / family, tmp_path / family)
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def from_transformers(folder, kind="llama", **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{**SMALL, "eos_token_id": None, **settings})
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="50KB")
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_the_familys_own_and_survive_an_export(family, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_MAX_CHUNK_VALUES", 100)  # every tensor arrives in chunks
    wanted = expected(family)
    lm = stand_in(family, block_size=int(wanted["block_size"]) if family == "llada2" else None)
    logits = lm.logits(wanted["input_ids"], sigma=wanted.get("sigma"))
    torch.testing.assert_close(logits, wanted[OUTPUTS.get(family, "logits")], atol=2e-4, rtol=0)
    lm.save(tmp_path / "export")
    again = mercury.load(tmp_path / "export")
    assert again.logits(wanted["input_ids"], sigma=wanted.get("sigma")).equal(logits)
    assert (
        again.config == lm.config
        and again.config.diffusion.mask_token_id == wanted["mask_token_id"]
    )


def test_llada2_has_blocks_of_32_and_mdlm_needs_no_sigma():
    for family, name in (("llada2", "logits_one_block"), ("mdlm", "logits")):
        found = stand_in(family).logits(expected(family)["input_ids"])
        torch.testing.assert_close(found, expected(family)[name], atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("length", [1, 6, 70])
def test_greedy_decoding_is_a_plain_loop_over_the_logits(family, length):
    lm, size = stand_in(family, block_size=4), 4
    mask, whole = lm.config.diffusion.mask_token_id, lm.config.diffusion.objective.whole_sequence
    prompt = [(7 * index) % 80 for index in range(length)]
    tokens = torch.tensor(prompt + [mask] * (12 if whole else 12 + -length % size))
    for start in range(length if whole else length - length % size, len(tokens), size):
        while (hidden := tokens[start : start + size] == mask).any():
            sigma = -(1 - (tokens[length:] == mask).float().mean()).clamp(min=1e-3).log()
            logits = lm.logits(tokens, sigma)[0, start : start + size]
            logits[:, mask] = -torch.inf
            sure, best = logits.softmax(1).max(1)
            slot = (sure * hidden).argmax()
            tokens[start + slot] = best[slot]
    options = {"sampler": "confidence", "temperature": 0, "max_tokens": 12, "ignore_eos": True}
    assert lm.generate(prompt, **options).token_ids == tokens[length : length + 12].tolist()


@pytest.mark.parametrize(
    ("run", "options"),
    [
        ("low_confidence", {"sampler": "confidence", "refinement_steps": 4}),
        ("threshold", {"refinement_steps": 8}),
        ("threshold_prefix_cache", {"refinement_steps": 8, "cache": "prefix"}),
        ("threshold_dual_cache", {"refinement_steps": 8, "cache": "dual"}),
    ],
)
def test_lladas_and_fast_dllms_runs_are_reproduced(run, options):
    record, lm = json.loads((STAND_INS / "llada/generation.json").read_text()), stand_in("llada")
    engine, settled_at = lm.engine(1), {}
    chosen = lm.options(temperature=0, max_tokens=16, block_size=8, **options)
    reply = engine.submit(lm.request(record["prompt"], chosen))
    while engine.step():
        for slot in (~reply.is_masked[8:]).nonzero()[0]:
            settled_at.setdefault(slot, reply.forward_passes - 1)
    wanted = record["runs"][run]
    assert reply.token_ids == wanted["new_tokens"]
    assert [settled_at[slot] for slot in range(16)] == wanted["committed_at_pass"]


@pytest.mark.parametrize("kv_cache", ["full", "int4"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llada", {"cache": "prefix"}),
        ("dream", {"cache": "dual"}),
        ("sedd", {"cache": "dual", "block_size": 20, "sampler": "analytic"}),
        ("sdar", {"block_size": 16}),
        ("llada2", {"block_size": 12}),
    ],
)
def test_replies_depend_on_neither_batch_nor_sharing_nor_swapping(family, options, kv_cache):
    prompts = [[*range(60), *range(size)] for size in (3, 10, 14, 70)]
    options = {**options, "seed": 0, "max_tokens": 100, "ignore_eos": True, "refinement_steps": 2}
    free = stand_in(family, kv_cache=kv_cache)
    alone = [free.generate(prompt, **options) for prompt in prompts]
    whole = free.config.diffusion.objective.whole_sequence
    budget = free.engine(1).cache.peak_bytes(250, 250 if whole else 32)
    assert free.generate(prompts, **options) == alone
    assert (
        stand_in(family, kv_cache=kv_cache, kv_budget=budget).generate(prompts, **options) == alone
    )
    assert whole or free.generate(prompts, cache="none", **options) == alone


@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_a_shifted_model_feeds_the_slot_before_its_block(cache, tmp_path):
    """With one layer, keys depend on their own token alone, so these caches are exact."""
    folder = edited(tmp_path, "dream", lambda config: config.update(num_hidden_layers=1))
    weights = load_file(STAND_INS / "dream/model.safetensors")
    save_file({k: v for k, v in weights.items() if ".1." not in k}, folder / "model.safetensors")
    lm, options = mercury.load(folder), {"seed": 0, "max_tokens": 24, "block_size": 8}
    assert lm.generate([1, 2, 3], cache=cache, **options) == lm.generate([1, 2, 3], **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_fine_tuning_on_token_ids_lowers_the_bound(family, tmp_path, capsys):
    answers = [[*range(first, first + 9)] for first in range(20)]
    rows = [{"input_ids": [1, 2, 3, *one], "labels": [-100] * 3 + one} for one in answers]
    data = write_rows(tmp_path / "ids.jsonl", [*rows, {"input_ids": [*range(40)]}])
    mercury_cli(
        *("train", "experiment=finetune", f"init_from={STAND_INS / family}", f"data.path={data}"),
        *(f"data.validation_path={data}", "data.max_length=24", "trainer.max_steps=8"),
        "trainer.val_monte_carlo_error=0.15",
        *(f"run_dir={tmp_path}", "max_tokens=8", *(f"{k}={v}" for k, v in lacking(family).items())),
    )
    lines = capsys.readouterr().err.splitlines()
    before, after = (
        float(line.split("bound ")[1].split()[0]) for line in lines if "bound " in line
    )
    assert after < 0.95 * before
    tuned, start = mercury.load(tmp_path / "export").config, stand_in(family).config
    assert (tuned.model, tuned.diffusion) == (start.model, start.diffusion)


@pytest.mark.parametrize("family", FAMILIES)
def test_fp8_on_import_equals_fp8_of_the_export(family, tmp_path):
    stand_in(family).save(tmp_path / "export")
    direct, later = (
        stand_in(family, quantize="fp8"),
        mercury.load(tmp_path / "export", quantize="fp8"),
    )
    assert direct.logits([1, 2, 3], 0.5).equal(later.logits([1, 2, 3], 0.5))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
        ("llama", {"rope_parameters": LLAMA3 | ORIGINAL, "head_dim": 32}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e3}}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 16, "attention_bias": True}),
    ],
)
def test_autoregressive_models_are_transformers(kind, settings, tmp_path):
    theirs, ids = from_transformers(tmp_path, kind, **settings), torch.randint(300, (2, 150))
    lm = mercury.load(tmp_path)
    torch.testing.assert_close(lm.logits(ids), theirs(ids).logits, atol=2e-4, rtol=0)
    wanted = theirs.generate(ids[:1, :60], max_new_tokens=10, do_sample=False)[0, 60:]
    assert lm.generate(ids[0, :60], temperature=0, max_tokens=10).token_ids == wanted.tolist()
    with pytest.raises(MercuryError, match="experiment=convert"):
        lm.generate([1], sampler="threshold")


@pytest.mark.parametrize("spare_rows", [0, 5])
@pytest.mark.parametrize("tied", [False, True])
def test_conversion_adds_a_mask_and_keeps_the_clean_stream(tmp_path, spare_rows, tied):
    size, folder = len(byte_tokenizer()), tmp_path / "llama"
    theirs = from_transformers(folder, vocab_size=size + spare_rows, tie_word_embeddings=tied)
    byte_tokenizer().save(folder)
    (tmp_path / "text.txt").write_text("hello world\nhello there")
    command = ["experiment=convert", f"data.path={tmp_path / 'text.txt'}", f"run_dir={tmp_path}/a"]
    assert "init_from" in refusal("train", *command)
    mercury_cli(
        "train", *command, f"init_from={folder}", "trainer.max_steps=1", "optimizer.lr=1e-12"
    )
    lm, ids = mercury.load(tmp_path / "a/export"), torch.randint(size, (1, 20))
    assert lm.config.diffusion.mask_token_id == size and lm.config.chat
    assert lm.config.model.vocab_size == size + max(spare_rows, 1)
    wanted = theirs(ids).logits[..., :size]
    torch.testing.assert_close(lm.logits(ids)[..., :size], wanted, atol=2e-4, rtol=0)
    assert lm.generate("hello", max_tokens=16, ignore_eos=True).forward_passes <= 4


def test_a_row_of_prompts_may_have_its_own_suffix(tmp_path, capsys):
    rows = [{"prompt": [5, 6]}, {"prompt": [5, 6], "suffix": [40, 41, 42]}]
    options = [
        f"prompts={write_rows(tmp_path / 'in.jsonl', rows)}",
        "temperature=0",
        "max_tokens=8",
    ]
    mercury_cli("sample", f"checkpoint={STAND_INS / 'llada'}", *options, "suffix=[7,8]")
    found = [json.loads(line)["token_ids"] for line in capsys.readouterr().out.splitlines()]
    wanted = [
        stand_in("llada").generate([5, 6], suffix=ids, temperature=0, max_tokens=8).token_ids
        for ids in ([7, 8], [40, 41, 42])
    ]
    assert found == wanted and wanted[0] != wanted[1]


def test_end_tokens_and_sampling_defaults_come_along():
    card = stand_in("sdar").config
    assert card.end_token_ids == (88, 90)
    assert card.decoding == {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "refinement_steps": 4}


@pytest.mark.parametrize("rules", [True, False])
def test_a_tokenizer_comes_along_without_its_remote_code(tmp_path, rules):
    from transformers import AutoTokenizer

    folder = tmp_path / "model"
    from_transformers(folder)
    byte_tokenizer().save(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "own.py").write_text("raise SystemExit('remote code ran')")
    template = "{% for m in messages %}<|user|>{{ m.content }}<|system|>\n{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    if not rules:
        from tokenizers import Tokenizer

        rules_file = folder / "tokenizer.json"
        Tokenizer.from_file(str(rules_file)).model.save(str(folder))
        added = json.loads(rules_file.read_text())["added_tokens"]
        settings["added_tokens_decoder"] = {token.pop("id"): token for token in added}
        rules_file.unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    lm, hello = mercury.load(folder), byte_tokenizer().encode("hello")
    assert lm.request("hello", lm.options()).prompt[:-1] == [2, *hello, 1]
    assert lm.config.end_token_ids == (0, 1)  # the template ends a turn with another token
    plain = mercury.load(folder, chat=False)
    assert plain.request("hello", plain.options()).prompt == hello
    lm.save(tmp_path / "export")
    assert AutoTokenizer.from_pretrained(tmp_path / "export").encode("hello") == hello


@pytest.mark.parametrize(
    ("family", "edit", "message"),
    [
        ("dream", {"model_type": "mamba"}, "unknown model family 'mamba'"),
        ("dream", {"use_sliding_window": True}, "use_sliding_window=True"),
        ("dream", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("dream", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "type 'dynamic'"),
        ("dream", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("dream", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("dream", {"hidden_size": "big"}, "hidden_size must be a whole number"),
        ("dream", {"tie_word_embeddings": True}, "lm_head.weight is unexpected"),
        ("dream", {"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ("sdar", {"intermediate_size": 8}, r"gate_proj.weight has shape \[72, 40\], not \[8, 40\]"),
        ("llada", {"alibi": True}, "alibi=True"),
        ("llada", {"n_layers": 1}, "model.transformer.blocks.1.* is unexpected"),
        ("llada2", {}, "give mask_token_id"),
        ("llada2", {"score_function": "softmax"}, "score_function"),
        ("sedd", {"noise": {"type": "cosine"}}, "type='cosine'"),
        ("sedd", {"graph": {"type": "uniform"}}, "scale_by_sigma"),
        ("sedd", {"graph": {}}, "has no 'type'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, edit, message):
    with pytest.raises(MercuryError, match=message):
        mercury.load(edited(tmp_path, family, lambda config: config.update(edit)))


def test_a_tied_head_may_be_stored_twice(tmp_path):
    folder = edited(tmp_path, "dream", lambda config: config.update(tie_word_embeddings=True))
    weights = load_file(STAND_INS / "dream/model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, folder / "model.safetensors")
    assert mercury.load(folder).model.head.weight.equal(weights["lm_head.weight"].float())


def test_a_pickle_runs_no_code_and_a_lost_shard_is_named(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = edited(tmp_path, "sedd", dict)
    torch.save({"weight": Marker()}, folder / "pytorch_model.bin")
    with pytest.raises(MercuryError, match="no code is run"):
        mercury.load(folder)
    assert not (tmp_path / "ran").exists()
    (edited(tmp_path, "sdar", dict) / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(MercuryError, match="model-00002-of-00002"):
        mercury.load(tmp_path / "sdar")


def test_an_export_opens_by_hub_id_and_has_a_model_card(tmp_path):
    from huggingface_hub import ModelCard

    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    stand_in("sdar").save(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    card = ModelCard.load(repository / "snapshots" / commit / "README.md")
    assert card.data.pipeline_tag == "text-generation" and "blocks of 4" in card.text
    code = "import mercury; lm = mercury.load('someone/tiny'); print(lm.logits([1]).sum().item())"
    done = python("-c", code, env={**os.environ, "HF_HUB_CACHE": str(tmp_path)})
    assert float(done.stdout) == stand_in("sdar").logits([1]).sum().item(), done.stderr
    with pytest.raises(MercuryError, match="is no folder, and the hub did not give it"):
        mercury.load("someone/absent")


REFUSED_CONFIGS = {"llada22": "expert_capacity=48"}


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/reference/configs/*.json")), ids=lambda path: path.stem
)
def test_a_real_config_loads_or_is_refused_by_name(tmp_path, path):
    shutil.copy(path, tmp_path / "config.json")
    if path.stem in REFUSED_CONFIGS:
        with pytest.raises(MercuryError, match=REFUSED_CONFIGS[path.stem]):
            read_model_config(str(tmp_path))
        return
    mask = {"mask_token_id": 1} if path.stem.startswith(("llada2", "sdar")) else {}
    mask = {} if "mask_token_id" in json.loads(path.read_text()) else mask
    lm = mercury.load(tmp_path, device=torch.device("meta"), **mask)
    options = lm.options()
    if lm.config.diffusion.denoises:
        assert options.refinement_steps == options.block_size
        assert options.temperature <= 0.2 or path.stem.startswith("sdar")
    assert lm.config.start_token == (path.stem == "dream")


@pytest.mark.parametrize(
    ("turn_end", "is_chat", "warning"),
    [("<|eot_id|>", False, "taken for a base model"), ("{{ eos_token }}", True, "<|role|> is not")],
)
def test_a_template_whose_markers_are_not_tokens(tmp_path, capsys, turn_end, is_chat, warning):
    log_to_stderr()
    from_transformers(tmp_path)
    byte_tokenizer().save(tmp_path)
    template = f"{{% for m in messages %}}<|role|>{{{{ m.content }}}}{turn_end}{{% endfor %}}"
    (tmp_path / "chat_template.jinja").write_text(template)
    assert mercury.load(tmp_path).config.chat == is_chat and warning in capsys.readouterr().err
    assert mercury.load(tmp_path, chat=True).config.chat and not capsys.readouterr().err


def test_a_tokenizer_with_remote_code_loads_by_hub_id_as_from_a_folder(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--own", "a" * 40
    folder = repository / "snapshots" / commit
    byte_tokenizer().save(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert Tokenizer.load("someone/own").encode("hello") == byte_tokenizer().encode("hello")
