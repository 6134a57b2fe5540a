"""A model family as a plugin: the example against transformers, its option, and its mistakes."""

import json
import shutil
from dataclasses import dataclass, make_dataclass, replace

import pytest
import torch
from helpers import ROOT, byte_tokenizer, evaluate, mercury_cli, refusal, write_rows
from safetensors.torch import load_file, save_file
from servers import serving

import mercury
from mercury import MercuryError
from mercury.checkpoint.families import FAMILIES
from mercury.checkpoint.families.llama import Qwen2
from mercury.extend import register

EXAMPLE = ROOT / "examples/plugins/phi3_family.py"
STAND_INS = ROOT / "tests/reference/checkpoints"
WINDOW, CONTEXT = 24, 96


def random_phi3(**settings):
    from transformers import Phi3Config, Phi3ForCausalLM

    torch.manual_seed(0)
    config = Phi3Config(
        vocab_size=300,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=CONTEXT,
        rope_theta=500.0,
        pad_token_id=None,
        eos_token_id=None,
        **settings,
    )
    model = Phi3ForCausalLM(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@pytest.fixture(autouse=True)
def phi3_family(monkeypatch):
    """Register the example for one test, and return its class."""
    monkeypatch.setattr(FAMILIES, "_entries", dict(FAMILIES._entries))
    monkeypatch.setattr(FAMILIES, "_modules", dict(FAMILIES._modules))
    names = {"__name__": __name__}
    exec(EXAMPLE.read_text(), names)
    return names["Phi3"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi3")
    random_phi3(sliding_window=WINDOW).save_pretrained(folder)
    byte_tokenizer().save(folder)
    return folder


def edited(folder, tmp_path, **changes):
    copy = shutil.copytree(folder, tmp_path / "edited")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | changes))
    return copy


def variant(base, fields=(), **attributes):
    """Register a subclass of a family, under the name "variant" unless it is given another."""
    namespace = {"name": "variant", **attributes}
    cls = make_dataclass("Variant", fields, bases=(base,), frozen=True, namespace=namespace)
    return register(cls)


def assert_same_logits(lm, theirs, length):
    ids = torch.randint(300, (2, length))
    torch.testing.assert_close(lm.logits(ids), theirs(ids).logits, atol=2e-4, rtol=0)


def greedy(theirs, ids, count):
    return theirs.generate(torch.tensor([ids]), max_new_tokens=count)[0, len(ids) :].tolist()


def test_the_example_is_short_and_imports_only_public_names():
    lines = EXAMPLE.read_text().splitlines()
    assert len(lines) < 60
    assert [line.split()[1] for line in lines if line.startswith("from mercury")] == [
        "mercury.extend"
    ]


@pytest.mark.parametrize("settings", [{}, {"tie_word_embeddings": True}, {"head_dim": 12}])
def test_the_example_has_the_logits_of_transformers(settings, tmp_path):
    theirs = random_phi3(**settings)
    theirs.save_pretrained(tmp_path)
    assert_same_logits(mercury.load(tmp_path), theirs, CONTEXT)


def test_the_example_reads_the_configs_of_transformers_4(folder, tmp_path):
    older = edited(folder, tmp_path, rope_parameters=None, rope_theta=500.0, rope_scaling=None)
    assert mercury.load(older).config == mercury.load(folder).config


def test_its_option_lifts_the_limit_that_the_window_sets(folder):
    exact = mercury.load(folder, ignore_sliding_window=None)
    assert exact.config.model.context_length == WINDOW
    assert_same_logits(exact, random_phi3(sliding_window=WINDOW), WINDOW)
    longer = mercury.load(folder, ignore_sliding_window=True)
    assert longer.config.model.context_length == CONTEXT
    assert_same_logits(longer, random_phi3(), CONTEXT)


def test_commands_take_the_option_and_an_export_needs_no_plugin(folder, tmp_path, capsys):
    prompt, option = list(range(40)), "ignore_sliding_window=true"
    prompts = write_rows(tmp_path / "in.jsonl", [{"prompt": prompt}])
    sample = f"checkpoint={folder}", f"prompts={prompts}", "temperature=0", "max_tokens=6"
    assert str(WINDOW) in refusal("sample", *sample)
    mercury_cli("sample", *sample, "ignore_eos=true", option)
    assert json.loads(capsys.readouterr().out)["token_ids"] == greedy(random_phi3(), prompt, 6)

    questions = write_rows(tmp_path / "questions.jsonl", [{"prompt": "1 + 2 " * 6, "answer": "3"}])
    task = "task=custom", f"task.path={questions}", "max_tokens=2"
    results, _ = evaluate(tmp_path / "results", f"checkpoint={folder}", *task, option)
    assert results["prompts_too_long"] == 0 and results["tokens"] > 0

    mercury_cli("export", f"checkpoint={folder}", f"output={tmp_path / 'export'}", option)
    del FAMILIES._entries["phi3"]
    assert_same_logits(mercury.load(tmp_path / "export"), random_phi3(), CONTEXT)


@pytest.mark.slow
def test_info_and_training_take_the_option(folder, tmp_path, capsys):
    mercury_cli("info", f"checkpoint={folder}", "ignore_sliding_window=true")
    assert f"at length {CONTEXT}" in capsys.readouterr().out
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3]}])
    run = ["experiment=finetune", f"init_from={folder}", f"data.path={rows}", "data.max_length=8"]
    run += ["trainer.max_steps=1", "trainer.val_samples=0", f"run_dir={tmp_path}/run"]
    mercury_cli("train", *run, "ignore_sliding_window=true")
    assert mercury.load(tmp_path / "run/export").config.model.context_length == CONTEXT


def test_the_server_takes_the_option(folder, tmp_path, monkeypatch):
    shutil.copy(EXAMPLE, tmp_path)
    text = "0123456789" * 4
    lm = mercury.load(folder, ignore_sliding_window=True, chat=False)
    assert len(lm.encode(text)) > WINDOW
    wanted = lm.generate(text, temperature=0, max_tokens=6).text
    monkeypatch.setenv("MERCURY_PLUGINS", str(tmp_path))
    with serving(folder, "ignore_sliding_window=true") as server:
        body = {"model": "any", "prompt": text, "temperature": 0, "max_tokens": 6}
        status, answer = server.call("/v1/completions", body)
    assert status == 200 and answer["choices"][0]["text"] == wanted


@pytest.mark.parametrize(
    ("checkpoint", "options", "message"),
    [
        (None, {"ignore_sliding_windows": True}, "did you mean 'ignore_sliding_window'"),
        (None, {"ignore_sliding_window": 3}, "ignore_sliding_window must be true or false"),
        ("absent", {"quantise": "int8"}, "unknown option 'quantise'; did you mean 'quantize'"),
        ("absent", {"prepack": False}, "unknown option 'prepack'"),
        (
            STAND_INS / "dream",
            {"ignore_sliding_window": False},
            "option of the family 'phi3', and this checkpoint is of the family 'dream'",
        ),
        (
            ROOT / "tests/formats/2/export",
            {"ignore_sliding_window": True},
            "option of the family 'phi3', and this checkpoint is a Mercury export",
        ),
    ],
)
def test_a_wrong_option_is_refused_in_one_line(folder, checkpoint, options, message):
    with pytest.raises(MercuryError, match=message) as error:
        mercury.load(checkpoint or folder, **options)
    assert "\n" not in str(error.value)


def test_long_rope_is_refused(folder, tmp_path):
    with pytest.raises(MercuryError, match="rope_type='longrope'"):
        mercury.load(edited(folder, tmp_path, rope_parameters={"rope_type": "longrope"}))


def test_an_architecture_wins_over_the_model_type(tmp_path):
    """A family that declares full attention and shifted logits makes a Dream of a Qwen2."""
    dream = mercury.load(STAND_INS / "dream")
    folder = edited(STAND_INS / "dream", tmp_path, model_type="qwen2", architectures=["Mine"])
    assert not mercury.load(folder).config.diffusion.denoises
    as_dream = {"start_token": True, "decoding_defaults": {"temperature": 0.2}}
    variant(Qwen2, architectures=("Mine",), attention="full", logit_shift=True, **as_dream)
    assert mercury.load(folder).config == dream.config
    variant(Qwen2, name="rival", architectures=("Mine",))
    with pytest.raises(MercuryError, match="'variant' and 'rival' both claim"):
        mercury.load(folder)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"name": "llama"}, "a family named 'llama' already"),
        ({"name": "mercury"}, "cannot be named 'mercury'"),
        ({"attention": "ful"}, "did you mean 'full'"),
        ({"logit_shift": True}, "logit_shift needs attention = 'full'"),
        ({"architectures": "Mine"}, "must be a tuple"),
    ],
)
def test_a_family_that_cannot_work_is_not_registered(phi3_family, attributes, message):
    with pytest.raises(MercuryError, match=message):
        variant(phi3_family, **attributes)


def test_an_option_may_not_take_a_name_of_load(phi3_family, folder):
    variant(phi3_family, [("chat", bool, False)])
    with pytest.raises(MercuryError, match="declares the option 'chat'"):
        mercury.load(folder)


def test_a_tensor_that_would_stay_unfilled_is_named(phi3_family, folder, tmp_path):
    @dataclass(frozen=True)
    class WithNorms(phi3_family):
        def model_config(self, source):
            return replace(super().model_config(source), qk_norm=True)

    @dataclass(frozen=True)
    class Copying(phi3_family):
        def map_tensors(self, model, ours):
            return super().map_tensors(model, ours) | {
                "lm_head.weight": ours["untied_head"].clone()
            }

    folder = edited(folder, tmp_path, model_type="variant")
    for family, message in [
        (WithNorms, "maps 0 values to layers.0.attention.body.query_norm.weight, which has 8"),
        (Copying, "maps lm_head.weight to a copy"),
    ]:
        variant(family)
        with pytest.raises(MercuryError, match=message):
            mercury.load(folder)


def test_a_stored_tensor_may_be_transposed_and_have_any_name(phi3_family, folder, tmp_path):
    name = "model.layers.0.mlp.down_proj.weight"

    @dataclass(frozen=True)
    class Transposed(phi3_family):
        def map_tensors(self, model, ours):
            mapping = super().map_tensors(model, ours)
            mapping["down.scale"] = mapping.pop(name).T
            return mapping

    variant(Transposed)
    folder = edited(folder, tmp_path, model_type="variant")
    weights = load_file(folder / "model.safetensors")
    weights["down.scale"] = weights.pop(name).T.contiguous()
    save_file(weights, folder / "model.safetensors")
    assert_same_logits(mercury.load(folder), random_phi3(), WINDOW)
    with pytest.raises(MercuryError, match=r"down\.scale does not fill whole rows"):
        mercury.load(folder, quantize="int8")
