"""Training, every sampler, evaluation and the server, through their CUDA branches.

These run on a GPU. Without one, `test_simulated_gpu.py` runs them on `simulated_gpu.py`.
"""

import json
import math
import sys
import warnings

import pytest
import torch
from fastapi.testclient import TestClient
from helpers import (
    EXPERTS,
    QUICK,
    diffusion_config,
    evaluate,
    language_model,
    logged,
    mercury_cli,
    random_model,
)
from test_block_drafter import drafter_run

import mercury
from mercury.engine.decoding import SAMPLERS
from mercury.engine.kv_cache import gpu_plan
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.engine.model_runner import graphs_of
from mercury.kernels import dispatch, sampling
from mercury.model.config import MoEConfig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

ON_GPU = [*(x for x in QUICK if x != "device=cpu"), "trainer.max_steps=2"]
ON_GPU += ["trainer.log_every_n_steps=1", "trainer.val_rows=2", "max_tokens=4"]
PROMPTS = [[3, 1], [n % 23 for n in range(61)]]


@pytest.fixture(autouse=True)
def no_check_fails(monkeypatch):
    """A kernel or a graph that fails its check only warns, and the slow path would hide that."""
    monkeypatch.setattr("mercury.model.peak._GPU_MATRIX_SIZE", 64)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*failed its check")
        yield


@pytest.fixture
def pytorch_alone(use_kernels):
    """Triton's interpreter is slow, so most of the cases about devices go without the kernels."""
    use_kernels("off")


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("trained")
    mercury_cli("train", *QUICK, *EXPERTS, "trainer.max_steps=2", f"run_dir={run_dir}")
    return run_dir / "export"


def small(dtype=torch.float32, **shape):
    shape = {"layers": 1, "heads": 2, "kv_heads": 1, "head_width": 16, **shape}
    return random_model(context_length=200, **shape).to("cuda", dtype)


@pytest.mark.parametrize(
    "options",
    [
        [],
        [*EXPERTS, "trainer.gradient_checkpointing=true", "trainer.micro_batch_tokens=1"],
        ["noise=uniform", "objective=sedd", "optimizer=adamw", "task=word_problems"],
        ["model.self_conditioning=true", "model.sliding_window=4"],
    ],
)
def test_training_is_in_bfloat16_by_default_and_close_to_the_cpu(
    train, capsys, options, pytorch_alone
):
    options = [*ON_GPU, *options, "trainer.val_questions=2"]
    found = train("gpu", *options)
    assert capsys.readouterr().err.startswith("device: cuda:0 (")
    wanted = train("cpu", *options, "device=cpu")
    for name in "train/loss", "val/bound":
        assert logged(found, name) == pytest.approx(logged(wanted, name), rel=0.02)
        assert logged(found, name) != pytest.approx(logged(wanted, name), rel=1e-7)


def test_training_with_the_kernels_and_then_resuming_on_the_last_gpu(train, capsys, use_kernels):
    options = [*ON_GPU, "data.batch_size=1", "trainer.val_rows=0", "trainer.val_samples=0"]
    train("run", *options, "trainer.max_steps=1")
    assert any(name == "the loss kernel" and ok for (name, *_), ok in dispatch.VERDICTS.items())
    count = torch.cuda.device_count()
    opening = capsys.readouterr().err.splitlines()[0]
    assert "bf16-mixed" in opening and (
        count == 1 or f"{count - 1} of {count} GPUs left" in opening
    )
    use_kernels("off")
    try:
        assert sorted(logged(train("run", *options, f"device=cuda:{count - 1}"), "train/loss")) == [
            1,
            2,
        ]
    finally:
        torch.cuda.set_device(0)


@pytest.mark.parametrize(
    "options",
    [
        ["lora.rank=2"],
        ["drafter.rank=2"],
        ["teacher.sampler=confidence", "teacher.max_tokens=4", "data.limit=8"],
    ],
)
def test_training_from_a_checkpoint(train, export, options, pytorch_alone):
    shape = ["model.moe.router=sigmoid", f"init_from={export}"]
    run_dir = train("run", *ON_GPU, *shape, *options)
    assert math.isfinite(logged(run_dir, "train/loss")[2])


@pytest.mark.parametrize("vocabulary", ["8", "null"])
def test_training_a_block_drafter(tmp_path, pytorch_alone, vocabulary):
    options = [*drafter_run(tmp_path), "device=auto", f"block_drafter.vocabulary={vocabulary}"]
    mercury_cli("train", *options, f"run_dir={tmp_path}/run")
    lm = mercury.load(tmp_path / "run/export", "cuda")
    replies = (
        lm.generate([1, 2], sampler=x, temperature=0) for x in ("verified", "autoregressive")
    )
    assert len({tuple(reply.token_ids) for reply in replies}) == 1


@pytest.mark.parametrize("sampler", sorted(SAMPLERS))
def test_every_sampler_gives_the_replies_of_the_cpu(sampler, pytorch_alone):
    config = diffusion_config()
    options = {"sampler": sampler, "seed": 0, "max_tokens": 6, "top_p": 0.9}
    replies = [
        [reply.token_ids for reply in language_model(model, config).generate(PROMPTS, **options)]
        for model in (small(), small().cpu())
    ]
    assert replies[0] == replies[1]


@pytest.mark.parametrize("sampler", ["entropy_bound", "verified"])
def test_windows_and_self_conditioning_give_the_replies_of_the_cpu(sampler, pytorch_alone):
    config = diffusion_config(noise="uniform", scores="posterior")
    shape = {"layers": 2, "sliding_window": 5, "global_layers": (1,), "self_conditioning": True}
    options = {"sampler": sampler, "seed": 0, "max_tokens": 6}
    replies = [
        [reply.token_ids for reply in language_model(model, config).generate(PROMPTS, **options)]
        for model in (small(**shape), small(**shape).cpu())
    ]
    assert replies[0] == replies[1]


@pytest.mark.parametrize("cache", ["full", "adaptive"])
def test_graphs_replay_through_growth_and_finished_pages(use_kernels, monkeypatch, cache):
    monkeypatch.setattr(gpu_plan, "MIN_KEYS_TO_SPLIT", 66)
    monkeypatch.setattr(gpu_plan, "_MAX_KEY_SPLITS", 2)
    lm = language_model(small(), diffusion_config(), cache=CacheConfig(cache))
    prompts = [[n % size for n in range(length)] for size, length in ((5, 61), (7, 60), (9, 59))]
    options = {"sampler": "autoregressive", "temperature": 0, "max_tokens": 9}
    found = lm.generate(prompts, **options)
    # With a quantised cache, the three passes that finish a page have a graph of their own.
    assert len(graphs_of(lm.model)) == {"full": 2, "adaptive": 3}[cache]
    use_kernels("off")
    assert found == lm.generate(prompts, **options)


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_a_model_with_experts_has_graphs_on_an_h100(tmp_path, quantize):
    model = small(moe=MoEConfig(4, expert_width=16)).cpu()
    language_model(model, diffusion_config()).save(tmp_path / "model")
    lm = mercury.load(tmp_path / "model", "cuda", "auto", quantize=quantize)
    assert lm.model.dtype == torch.bfloat16
    lm.generate([1, 2], sampler="autoregressive", max_tokens=5)
    assert bool(graphs_of(lm.model)) == (torch.cuda.get_device_capability() == (9, 0))


def test_a_pool_doubles_and_swapped_requests_come_back(pytorch_alone):
    def run(budget):
        lm = language_model(small(), diffusion_config(), cache=CacheConfig(kv_budget=budget))
        options = lm.options(temperature=0, max_tokens=80, refinement_steps=1)
        engine, capacities, replies = lm.engine(5), set(), []
        for step in engine.drain(lm.request([n] * (12 * n), options) for n in range(1, 6)):
            capacities.add(engine.cache.full.capacity)
            replies += [sequence.token_ids for sequence in step.finished]
        return sorted(replies), capacities, engine.cache.full.page_bytes

    wanted, capacities, page_bytes = run(None)
    assert capacities <= {5, 10, 20}
    found, capacities, _ = run(6 * page_bytes)
    assert found == wanted and max(capacities) == 6


@pytest.mark.parametrize("winner", [True, False])
def test_the_draws_do_not_depend_on_which_sampling_step_was_faster(monkeypatch, winner):
    contests = []
    monkeypatch.setattr(sampling, "_FUSED_IS_FASTER", {})
    monkeypatch.setattr(sampling, "is_faster", lambda *_: contests.append(1) or winner)
    generator = torch.manual_seed(0)
    hidden, head = (
        torch.randn(n, 16, generator=generator).to("cuda", torch.bfloat16) for n in (65, 24)
    )
    ones = torch.ones(65, device="cuda")
    params = sampling.SamplingParams(ones, ones, torch.arange(65, device="cuda"))
    wanted = sampling.sample_logits(hidden.float() @ head.float().T, params)
    for _ in range(2):
        assert sampling.sample_tokens(hidden, head, params).token.equal(wanted.token)
    assert contests == [1]


@pytest.mark.parametrize("task", ["word_problems", "perplexity"])
def test_evaluation(tmp_path, export, capsys, task, pytorch_alone):
    options = ["max_tokens=4", "limit=2"]
    if task == "perplexity":
        options = [f"task.path={export.parent}/logs/held_out.jsonl", "task.monte_carlo_error=1"]
    results, rows = evaluate(tmp_path, f"checkpoint={export}", f"task={task}", *options)
    assert rows and "bfloat16" in json.dumps(results)
    assert "device: cuda:0 (" in capsys.readouterr().err


@pytest.mark.parametrize("options", [[], ["quantize=int8", "kv_cache=int4"], ["dtype=float16"]])
def test_sampling_json_from_the_command_line(export, capsys, options, pytorch_alone):
    schema = json.dumps({"type": "boolean"})
    mercury_cli(
        "sample", f"checkpoint={export}", "--prompt", "Hi", f"response_format={schema}", *options
    )
    assert capsys.readouterr().out.strip() in ("true", "false")


@pytest.mark.parametrize("sampler", ["threshold", "verified"])
def test_penalties_logprobs_tools_and_decisions(export, sampler):
    from mercury.api.decisions import Question, decision_request, probabilities_of

    lm, on_cpu = (mercury.load(export, device=device) for device in ("cuda", "cpu"))
    options = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.2, "logprobs": 2, "seed": 0}
    reply = lm.generate("Ava", sampler=sampler, min_tokens=6, max_tokens=6, **options)
    assert [entry.token_id for entry in reply.logprobs] == reply.token_ids
    wanted = on_cpu.score("Ava", reply.token_ids)
    assert lm.score("Ava", reply.token_ids) == pytest.approx(wanted, abs=0.01)
    tools = {"tools": [{"name": "f"}], "tool_choice": "required", "parallel_tool_calls": False}
    chat = [{"role": "user", "content": "Ava"}]
    assert lm.generate(chat, sampler=sampler, max_tokens=200, **tools, **options).tool_calls
    (decided,) = lm.run([decision_request(lm, "Ava", [Question("?", "ab")])], 1)
    assert sum(probabilities_of(decided)[0]) == pytest.approx(1)


def test_a_template_with_guidance(export):
    options = {"template": ["Then", 2, " has", 1], "guidance": 2.0, "logprobs": 0, "seed": 0}
    options |= {"refinement_steps": 1, "temperature": 0}
    replies = (mercury.load(export, device=x).generate("Ava", **options) for x in ("cuda", "cpu"))
    found, wanted = ([entry.logprob for entry in reply.logprobs] for reply in replies)
    assert found == pytest.approx(wanted, abs=0.02)


@pytest.mark.parametrize("likelihood", ["grpo", "espo"])
def test_rl(export, train, likelihood):
    options = ["experiment=rl", f"init_from={export}", "task=word_problems", "task.count=2"]
    options += ["rl.questions=4", "rl.group_size=2", "data.batch_size=2", "max_tokens=2"]
    options += ["rl.steps_per_round=2", "rl.kl_weight=0.1", "trainer.max_steps=2"]
    run_dir = train("run", *options, f"rl.likelihood={likelihood}")
    assert 0 <= logged(run_dir, "train/kl")[2] < 0.1
    assert logged(run_dir, "train/skipped_steps") == {2: 0}


def test_the_server(export):
    from mercury.serving.access import Access
    from mercury.serving.app import make_app
    from mercury.serving.async_engine import AsyncEngine
    from mercury.serving.server import ServeConfig

    config = ServeConfig(checkpoint=str(export), decoding={})
    lm = config.load(config.checkpoint)
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}
    with TestClient(make_app(AsyncEngine(lm, config), "model", Access())) as client:
        answer = client.post("/v1/chat/completions", json={"model": "model", **request}).json()
    wanted = lm.generate(request["messages"], max_tokens=4, temperature=0)
    assert lm.model.device.type == "cuda"
    assert answer["choices"][0]["message"]["content"] == wanted.text


@pytest.mark.skipif("simulated_gpu" not in sys.modules, reason="this tests the simulation")
class TestPlantedFaults:
    def test_a_tensor_left_on_the_host(self, monkeypatch, pytorch_alone):
        lm = language_model(small(), diffusion_config())
        lm.model.layers[0].mlp.norm.cpu()
        with pytest.raises(RuntimeError, match="rms_norm was given tensors on several devices"):
            lm.generate([1, 2], max_tokens=2)

    def test_a_wait_inside_a_capture(self, monkeypatch):
        def waiting(activation, hidden, real=mercury.model.mlp.activate):
            return real(activation, hidden) if hidden.isfinite().all() else hidden

        monkeypatch.setattr("mercury.model.mlp.activate", waiting)
        lm = language_model(small(), diffusion_config())
        with pytest.raises(UserWarning, match=r"a CUDA graph failed.*__bool__ makes the host wait"):
            lm.generate([1, 2], sampler="autoregressive", max_tokens=5)

    def test_a_host_pointer_in_a_kernel(self):
        from mercury.kernels.score_entropy import masked_entropy

        logits = torch.zeros(1, 8, device="cuda")
        with pytest.raises(RuntimeError, match="a Triton kernel was given pointers"):
            masked_entropy(logits, logits[:, 0], torch.tensor([1]), None, False)

    def test_a_graph_does_not_see_new_python_values(self):
        x, factor, graph = torch.ones(1, device="cuda"), 2, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * factor
        factor = 3
        x.fill_(5)
        graph.replay()
        assert y.item() == 10
