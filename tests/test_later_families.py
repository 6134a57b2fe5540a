"""Nemotron, LLaDA2.1, LLaDA-MoE, dllm, Fast-dLLM v2, BD3-LM and Qwen3-MoE, against their code."""

import json
import shutil

import pytest
import torch
from helpers import document, mercury_cli, write_rows
from safetensors.torch import load_file, save_file
from servers import serving
from stand_ins import (
    MADE,
    MORE,
    STORED,
    edited,
    expected,
    folder_of,
    lacking,
    random_qwen_moe,
    random_sdar_moe,
    stand_in,
)

import mercury
from mercury import MercuryError
from mercury.diffusion.layout import Row, flat_indices, make_batch, predicting_indices
from mercury.model.attention import Layout

# How many tokens follow a shared page, and how many of the whole are the prompt.
LENGTHS = [(0, 1), (0, 8), (0, 64), (3, 67), (8, 72), (70, 134)]


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)


@torch.no_grad()
def logits_under(lm, tokens, block_start, is_clean, position=None):
    position = torch.arange(tokens.shape[1]) if position is None else position
    fields = torch.zeros_like(position), position, block_start, is_clean
    return lm.model.head.logits(lm.model(tokens, Layout(*(x.expand(tokens.shape) for x in fields))))


@pytest.mark.parametrize("name", STORED[1:])
def test_logits_are_the_authors(name):
    assert_close(stand_in(name).logits(expected(name)["input_ids"]), expected(name)["logits"])


def test_nemotrons_two_streams_and_its_growing_queries(tmp_path):
    lm, wanted, position = stand_in("nemotron"), expected("nemotron"), torch.arange(16)
    assert_close(lm.logits(wanted["clean_ids"]), wanted["causal_logits"])
    prefix = wanted["prefix_length"]
    found = logits_under(lm, wanted["input_ids"], position.clamp(max=prefix), position < prefix)
    assert_close(found, wanted["logits"])

    rope = json.loads((MORE / "nemotron/config.json").read_text())["rope_parameters"]
    rope["original_max_position_embeddings"] = int(wanted["short_original_length"])
    short = mercury.load(edited("nemotron", tmp_path / "short", rope_parameters=rope))
    assert_close(short.logits(wanted["clean_ids"]), wanted["causal_logits_short"])
    # The engine's replayed passes scale the queries too.
    reply = short.generate([5, 6], sampler="autoregressive", max_tokens=20, ignore_eos=True)
    logits = short.logits([5, 6, *reply.token_ids])[0, 1:-1]
    logits[:, wanted["mask_token_id"]] = -torch.inf
    assert logits.argmax(1).tolist() == reply.token_ids


def test_training_lays_out_the_blocks_that_the_authors_attend_to():
    lm, wanted = stand_in("bd3lm"), expected("bd3lm")
    clean = wanted["clean_ids"][0].tolist()
    batch = make_batch([Row([document(clean[:1], clean[1:])], [0])], lm.config.diffusion)
    tokens = torch.cat([wanted["clean_ids"], wanted["input_ids"]], 1)[:1]
    with torch.no_grad():
        found = lm.model.head.logits(lm.model(tokens, batch.layout))
    assert_close(found[0, 16:], wanted["logits_clean_context"][0])

    lm, wanted = stand_in("a2d_bd3lm"), expected("a2d_bd3lm")
    ids, first = wanted["input_ids"][0].tolist(), int(wanted["first_block_length"])
    row = Row([document(ids[: first + 8], ids[first + 8 :])], [0])
    layout = make_batch([row], lm.config.diffusion).layout.indexed((0, slice(16)))
    found = logits_under(lm, wanted["input_ids"], layout.block_start, layout.is_clean)
    assert_close(found, wanted["logits_short_first_block"])


def authors_runs():
    """Yield each recorded run with the options that stand for it."""
    for name in ("nemotron", "llada21", "a2d_bd3lm", "fast_dllm_v2"):
        record = json.loads((MORE / name / "generation.json").read_text())
        for label, run in record["runs"].items():
            options = {x: run.get(x) for x in ("threshold", "editing_threshold", "max_post_steps")}
            options["sub_block_size"] = record.get("sub_block_length")
            if "steps" in run:
                options["refinement_steps"] = run["steps"] // 2
            elif label == "one_per_pass":
                options["sampler"] = "confidence"
            elif label in ("self_speculation", "autoregressive"):
                options["sampler"] = label.replace("self_speculation", "verified")
            if not run.get("block_cache"):  # That approximation is not implemented.
                prompt = run.get("prompt") or record["prompt"]
                yield pytest.param(name, prompt, options, run, id=f"{name}-{label}")


@pytest.mark.parametrize(("name", "prompt", "options", "run"), list(authors_runs()))
def test_the_authors_runs_are_reproduced_pass_by_pass(name, prompt, options, run):
    lm, inputs = stand_in(name), []
    engine = lm.engine(1)
    schedule = engine.scheduler.schedule

    def recording():
        batch = schedule()
        inputs.extend(x.plan.input.tokens[x.plan.input.clean_end :].tolist() for x in batch)
        return batch

    engine.scheduler.schedule = recording
    chosen = lm.options(max_tokens=len(run["new_tokens"]), **options)
    reply = engine.submit(lm.request(prompt, chosen))
    while engine.step():
        pass
    assert reply.token_ids == run["new_tokens"]
    if "pass_inputs" in run:
        assert [block for block in inputs if block] == run["pass_inputs"]


def test_nemotrons_own_noisy_stream_drafts():
    options = {"max_tokens": 60, "ignore_eos": True}
    lm, prompt = stand_in("nemotron"), [59, 79, 42, 19, 80, 69, 2]
    reply = lm.generate(prompt, sampler="verified", draft_lookup="none", draft_tokens=7, **options)
    assert reply.token_ids == lm.generate(prompt, sampler="autoregressive", **options).token_ids
    assert reply.forward_passes < 60


@pytest.mark.parametrize(
    "settings",
    [
        {"norm_topk_prob": True, "head_dim": 12},
        {"norm_topk_prob": True, "num_experts_per_tok": 1, "tie_word_embeddings": True},
        {"norm_topk_prob": False, "num_hidden_layers": 4, "decoder_sparse_step": 2},
        {"num_hidden_layers": 3, "mlp_only_layers": [1], "attention_bias": True},
    ],
)
@torch.no_grad()
def test_qwen3_moe_and_sdars_are_transformers(tmp_path, settings):
    theirs, ids = random_qwen_moe(tmp_path / "qwen", **settings), torch.randint(95, (2, 20))
    assert_close(mercury.load(tmp_path / "qwen").logits(ids), theirs(ids).logits)
    theirs, block = random_sdar_moe(tmp_path / "sdar", **settings), torch.arange(20) // 4
    mask = (block[:, None] >= block).expand(2, 1, 20, 20)
    assert_close(mercury.load(tmp_path / "sdar").logits(ids), theirs(ids, mask).logits)


def test_llada_moe_may_have_dense_layers_and_a_shared_expert(tmp_path):
    """A shared expert beside silent routed ones is a dense MLP."""
    weights, generator = load_file(MORE / "llada_moe/model.safetensors"), torch.manual_seed(0)
    shapes = {"gate_proj": (20, 48), "up_proj": (20, 48), "down_proj": (48, 20)}
    mlp = {name: 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    silent = {k: x * ("down_proj" not in k) for k, x in weights.items()}
    for layer in range(2):
        silent |= {f"model.layers.{layer}.shared_expert.{k}.weight": x + 0 for k, x in mlp.items()}
    dense = {k: x for k, x in silent.items() if not k.startswith("model.layers.1.mlp")}
    dense = {k.replace("1.shared_expert", "1.mlp"): x for k, x in dense.items()}
    sizes = {"shared_expert_intermediate_size": 20, "dense_intermediate_size": 20}
    found = []
    for frequency, tensors in (([1, 1], silent), ([1, 0], dense)):
        folder = edited("llada_moe", tmp_path / str(frequency), moe_layer_freq=frequency, **sizes)
        save_file(tensors, folder / "model.safetensors")
        found.append(stand_in("llada_moe", folder).logits([1, 2, 3, 4]))
    assert_close(*found)


@pytest.mark.parametrize("prompt_length", [1, 5, 8])
@torch.no_grad()
def test_fast_dllms_shift_neither_leaks_the_answer_nor_reads_another_block(prompt_length):
    lm = stand_in("fast_dllm_v2")
    diffusion, ids = lm.config.diffusion, list(range(10, 34))
    documents = [document([1, 2], [3, 4, 5]), document(ids[:prompt_length], ids[prompt_length:])]
    batch = make_batch([Row(documents, [0]), Row(documents[:1], [0])], diffusion)
    targets = flat_indices(batch.can_be_hit & (batch.layout.document == 1))
    masked = torch.where(batch.can_be_hit, diffusion.mask_token_id, batch.tokens)
    hidden = lm.model(
        masked, batch.layout, None, predicting_indices(batch.layout, targets, diffusion)
    )
    # Each prediction is the one that decoding makes, from the earlier blocks and masks alone.
    for position, found in zip(range(prompt_length, 24), lm.model.head.logits(hidden), strict=True):
        known = max(position // 8 * 8, prompt_length)
        context = ids[:known] + [diffusion.mask_token_id] * (position // 8 * 8 + 8 - known)
        assert_close(found, lm.logits(context)[0, position - 1])


@pytest.mark.parametrize("name", STORED + MADE)
def test_a_reply_depends_on_neither_batch_nor_sharing_nor_swapping_nor_cache(name, tmp_path):
    folder = folder_of(name, tmp_path)
    prompts = [[*range(20, 84), *range(12, 12 + size)][-length:] for size, length in LENGTHS]
    options = {"seed": 0, "temperature": 0.8, "max_tokens": 40, "ignore_eos": True}
    options |= {"refinement_steps": 3}
    free = stand_in(name, folder)
    alone = [free.generate(prompt, **options) for prompt in prompts]
    assert free.generate(prompts, **options) == alone
    budget = free.engine(1).cache.peak_bytes(190, 16)
    assert stand_in(name, folder, kv_budget=budget).generate(prompts, **options) == alone
    assert free.generate(prompts, cache="none", **options) == alone


@pytest.mark.parametrize("name", STORED + MADE)
def test_it_is_fine_tuned_and_exported(name, tmp_path):
    folder, answers = folder_of(name, tmp_path), [[*range(x, x + 9)] for x in range(12, 24)]
    rows = [{"input_ids": [4, 2, 3, *one], "labels": [-100] * 3 + one} for one in answers]
    data = write_rows(tmp_path / "ids.jsonl", rows)
    mercury_cli(
        *("train", "experiment=finetune", f"init_from={folder}", f"data.path={data}"),
        *(f"data.validation_path={data}", "data.max_length=24", "trainer.max_steps=6"),
        *("trainer.val_monte_carlo_error=0.5", "trainer.val_samples=0", f"run_dir={tmp_path}/a"),
        *(f"{key}={value}" for key, value in lacking(name).items()),
    )
    start, tuned = stand_in(name, folder), mercury.load(tmp_path / "a/export")
    assert (tuned.config.model, tuned.config.diffusion) == (
        start.config.model,
        start.config.diffusion,
    )
    assert tuned.options() == start.options()
    assert tuned.loss(rows, seed=0) < 0.95 * start.loss(rows, seed=0)

    start.save(tmp_path / "copy")
    again, options = mercury.load(tmp_path / "copy"), {"seed": 0, "max_tokens": 12}
    assert again.config == start.config
    assert again.generate([5, 6], **options) == start.generate([5, 6], **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", STORED + MADE)
def test_it_is_served(name, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder = shutil.copytree(folder_of(name, tmp_path), tmp_path / "with_tokenizer" / name)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(96)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(folder)
    request = {"prompt": "w20 w30 w40", "max_tokens": 12, "seed": 0}
    with serving(folder, *(f"{k}={v}" for k, v in lacking(name).items())) as server:
        status, body = server.call("/v1/completions", {"model": "any", **request})
    wanted = stand_in(name, folder).generate(request.pop("prompt"), **request).text
    assert status == 200 and body["choices"][0]["text"] == wanted != ""


def test_dllms_kind_comes_from_the_option_or_the_name(tmp_path):
    folder = shutil.copytree(MORE / "a2d_bd3lm", tmp_path / "model")
    with pytest.raises(MercuryError, match=r"attention=full .* attention=block"):
        stand_in("a2d_bd3lm", folder)
    assert stand_in("a2d_bd3lm", folder, attention="block").config == stand_in("a2d_bd3lm").config
    assert stand_in("a2d_bd3lm", attention="full").config.diffusion.objective.whole_sequence
    with pytest.raises(MercuryError, match="attention=full contradicts the model's, block"):
        stand_in("llada21", attention="full")


@pytest.mark.parametrize(
    ("name", "edits"), [("LLaDA2.1-mini", True), ("LLaDA2.0-mini", False), ("llada2-16b", False)]
)
def test_only_llada21_edits_by_default(tmp_path, name, edits):
    folder = shutil.copytree(MORE / "llada21", tmp_path / f"models--a--{name}/snapshots/0a1b")
    assert stand_in("llada21", folder).options().editing_threshold == (0.9 if edits else None)


@pytest.mark.parametrize("max_post_steps", [0, 1, 16])
def test_an_edit_may_write_or_remove_an_end_token(tmp_path, max_post_steps):
    lm = stand_in("llada21", edited("llada21", tmp_path / "ends", eos_token_id=[3, 9, 55, 92]))
    prompts = torch.randint(10, 50, (30, 11), generator=torch.manual_seed(0)).tolist()
    options = {"editing_threshold": 0, "max_post_steps": max_post_steps, "max_tokens": 21}
    replies = lm.generate(prompts, **options)
    assert {reply.finish_reason for reply in replies} == {"stop", "length"}
    assert not any({3, 9, 55, 92, 95}.intersection(reply.token_ids) for reply in replies)


@pytest.mark.parametrize("steps", [1, 2, 3, 5])
def test_sub_blocks_keep_to_the_passes_of_their_block(steps):
    options = {"sub_block_size": 2, "refinement_steps": steps, "threshold": 1, "ignore_eos": True}
    reply = stand_in("a2d_bd3lm").generate([5] * 8, sampler="threshold", max_tokens=16, **options)
    assert len(reply.token_ids) == 16 and reply.forward_passes == 2 * steps


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fast_dllm_v2", {"sampler": "analytic"}, "needs causal_first_token=true"),
        ("fast_dllm_v2", {"causal_first_token": False}, "needs causal_first_token=true"),
        ("fast_dllm_v2", {"editing_threshold": 0.5}, "editing_threshold needs"),
        ("llada21", {"causal_first_token": True}, "causal_first_token needs a next-token loss"),
        ("llada21", {"sampler": "euler", "sub_block_size": 2}, "sub_block_size needs"),
        ("nemotron", {"max_post_steps": 3}, "max_post_steps needs editing_threshold"),
        ("nemotron", {"entropy_bound": 1}, "entropy_bound has no effect"),
        ("nemotron", {"sampler": "entropy_bound", "stable_passes": 3}, "uniform noise"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(name, options, message):
    with pytest.raises(MercuryError, match=message):
        stand_in(name).options(**options)
