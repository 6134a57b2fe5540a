"""The lm-evaluation-harness adapter, against that harness's own back end for transformers."""

import json
import math

import pytest
import torch
import transformers
from helpers import (
    byte_tokenizer,
    diffusion_config,
    language_model,
    mercury_cli,
    random_model,
    write_rows,
)

import mercury
from mercury.logs import log_to_stderr

pytest.importorskip("lm_eval")
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM


def requests(*arguments):
    return [Instance("loglikelihood", {}, one, n) for n, one in enumerate(arguments)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    folder, shape = tmp_path_factory.mktemp("llama"), {"hidden_size": 32, "intermediate_size": 32}
    shape |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 64}
    shape |= {
        "vocab_size": len(byte_tokenizer()),
        "initializer_range": 0.3,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)).save_pretrained(folder)
    byte_tokenizer().save(folder)
    return str(folder)


def test_it_agrees_with_the_back_end_for_transformers(llama):
    ours, theirs = (
        mercury.HarnessModel(llama, batch_size=2),
        HFLM(llama, device="cpu", dtype="float32"),
    )
    chat = [{"role": "user", "content": "hello"}]
    for templated in (False, True):
        opening = {m.apply_chat_template(chat) for m in (ours, theirs)} if templated else {"hello"}
        (context,) = opening
        asked = requests(
            *((context + x, {"until": ["e"], "max_gen_toks": 9, "do_sample": False}) for x in "12")
        )
        assert ours.generate_until(asked) == theirs.generate_until(asked)
        pairs = [(context, " world"), (context + " ", "there"), (context, "1")]
        asked = requests(
            *pairs, *([] if templated else [("", "hello")]), *((context, str(n)) for n in range(10))
        )
        found, wanted = ours.loglikelihood(asked), theirs.loglikelihood(asked)
        assert [x for x, _ in found] == pytest.approx([x for x, _ in wanted], abs=1e-3)
        assert [x for _, x in found] == [x for _, x in wanted]
    asked = requests(("hello world 123",))
    assert ours.loglikelihood_rolling(asked) == pytest.approx(
        theirs.loglikelihood_rolling(asked), abs=1e-3
    )


def test_a_model_without_a_causal_stream_gives_its_bound(tmp_path):
    vocab = len(byte_tokenizer()) + 1
    model = random_model(vocab)
    model.untied_head.data.zero_()
    config = diffusion_config(vocab, whole_sequence=True, next_token_weight=0)
    language_model(model, config, tokenizer=byte_tokenizer()).save(tmp_path / "flat")
    adapter = mercury.HarnessModel(str(tmp_path / "flat"), noise_samples=256)
    ((nats, greedy),) = adapter.loglikelihood(requests(("hello", "1234567890")))
    assert nats == pytest.approx(-10 * math.log(vocab - 1), rel=0.1) and not greedy
    assert adapter.loglikelihood_rolling(requests(("1" * 200,))) == pytest.approx(
        [-200 * math.log(vocab - 1)], rel=0.05
    )


@pytest.mark.slow
def test_the_command_runs_a_task_of_the_harness(export, tmp_path):
    data = write_rows(
        tmp_path / "rows.jsonl", [{"q": "Ava has", "options": ["12", "zqzqzq"], "gold": 0}]
    )
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
    }
    task |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "q"}
    task |= {
        "doc_to_choice": "options",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "own.yaml").write_text(json.dumps(task))
    options = ["--tasks", "own", "--include_path", tmp_path, "--output_path", tmp_path / "out"]
    mercury_cli("lm-eval", "--model_args", f"checkpoint={export},refinement_steps=2", *options)
    (results,) = tmp_path.glob("out/**/results*.json")
    assert json.loads(results.read_text())["results"]["own"]["acc,none"] == 1


def test_a_long_reply_limit_never_cuts_the_prompt(llama, monkeypatch, capsys):
    log_to_stderr()
    ours = mercury.HarnessModel(str(llama), batch_size="auto:4", trust_remote_code=True)
    context_length, seen = ours._lm.config.model.context_length, []
    monkeypatch.setattr(ours._lm, "run", lambda prepared, size: seen.extend(prepared) or [])
    settings = [
        {"max_gen_toks": 32768, "num_beams": 1},
        {"max_completion_tokens": context_length, "until": "x", "top_k": 40},
    ]
    ours.generate_until(requests(*(("12345", one) for one in settings)))
    assert [x.prompt for x in seen] == [ours._encode("12345")] * 2 and not capsys.readouterr().err
    ours.generate_until(requests(("1" * context_length * 2, settings[0])))
    assert len(seen[-1].prompt) >= context_length // 2
    assert "1 of 1 prompts exceed the context" in capsys.readouterr().err
    with pytest.raises(mercury.MercuryError, match="num_beams"):
        ours.generate_until(requests(("1", {"num_beams": 4})))


def test_the_seed_chooses_the_noise_of_the_bound(export):
    def bound(seed):
        adapter = mercury.HarnessModel(str(export), bound=True, noise_samples=2, seed=seed)
        return adapter.loglikelihood(requests(("Mia has", " 47 stamps and 8 more")))[0][0]

    assert bound(1) == bound(1) != bound(2)
