"""A draft tree is verified as if each of its paths were the only one, in every attention path."""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import c_kernels, diffusion_config, language_model, random_model

from mercury.engine.decoding import SAMPLERS
from mercury.engine.drafting.tree import DraftTree, grow
from mercury.engine.kv_cache.attention_metadata import attention_metadata
from mercury.engine.kv_cache.block_manager import BlockTable, CacheConfig, KVCache
from mercury.engine.kv_cache.spans import PassInput
from mercury.engine.model_runner import ModelRunner
from mercury.extend import Drafter
from mercury.schema import ByteSize


@torch.inference_mode()
def hidden_states(model, passes, precision="full"):
    """The hidden states of every row of the last pass of one sequence."""
    cache = KVCache(model.config, CacheConfig(precision), model.device, model.dtype)
    table, runner = BlockTable(), ModelRunner(model)
    for pass_input in passes:
        span = cache.reserve(table, pass_input)
        cache.allocate()
        metadata = attention_metadata(cache, [span], [(0, np.arange(span.start, span.stop))])
        hidden = runner.run(cache, metadata, {"tokens": pass_input.tokens[span.start :]})
    return hidden


def random_tree(rng, start, trunk, masks, branches):
    """The input of a pass, and for each clean row from the root on, the indices of its path."""
    paths = {index: list(range(index + 1)) for index in range(start - 1, start + trunk)}
    parents = []
    for index in range(start + trunk + masks, start + trunk + masks + branches):
        parents.append(rng.choice(list(paths)))
        paths[index] = [*paths[parents[-1]], index]
    tokens = np.array(rng.choices(range(23), k=start + trunk + masks + branches))
    return PassInput(tokens, start, trunk, branch_parents=tuple(parents)), paths


def check_against_paths(model, seed, start, shape, close):
    tree, paths = random_tree(random.Random(seed), start, *shape)
    prompt = PassInput(tree.tokens[: start - 1], start - 1)
    found = hidden_states(model, [prompt, tree])
    for index, path in paths.items():
        alone = hidden_states(model, [prompt, PassInput(tree.tokens[path], len(path))])
        assert close(found[index - start + 1], alone[-1])
    # The masks see the trunk, and no branch.
    trunk, masks, _ = shape
    unbranched = hidden_states(
        model, [prompt, PassInput(tree.tokens[: start + trunk + masks], start, trunk)]
    )
    assert close(found[: len(unbranched)], unbranched)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("start", "shape"), [(5, (2, 0, 6)), (60, (3, 4, 12)), (63, (0, 0, 9)), (120, (1, 2, 60))]
)
def test_in_c_a_node_has_the_very_bits_of_its_path_alone(start, shape, dtype):
    c_kernels()
    model = random_model(context_length=256, heads=6, head_width=20).to(dtype)
    check_against_paths(model, start, start, shape, torch.equal)


@pytest.mark.parametrize(
    ("kernels", "start", "shape"), [("off", 60, (2, 3, 55)), ("on", 61, (1, 2, 4))]
)
def test_a_node_sees_its_ancestors_in_pytorch_and_in_triton(use_kernels, kernels, start, shape):
    use_kernels(kernels)
    model = random_model(context_length=256, layers=1 if kernels == "on" else 2)
    check_against_paths(model, 0, start, shape, lambda x, y: torch.allclose(x, y, atol=1e-4))


@dataclass
class Scatter(Drafter):
    """Offers most tokens in a random order, so that the accepted path is seldom the trunk."""

    name = "scatter"

    def next_tokens(self, sequence, path):
        rng = random.Random(hash((sequence.num_committed, path)))
        return [(token, 0.5 * rng.random()) for token in rng.sample(range(4), 3)]


@pytest.fixture
def scatter(monkeypatch):
    monkeypatch.setitem(SAMPLERS._entries, "scatter", Scatter)
    monkeypatch.setitem(SAMPLERS._modules, "scatter", __name__)


@pytest.mark.parametrize("seed", range(8))
def test_accepted_branches_move_into_place(scatter, seed):
    rng = random.Random(seed)
    precision = ["full", "full", "fp8", "int4"][seed % 4]
    model, config = random_model(5, seed, context_length=200), diffusion_config(5, block_size=8)
    model.untied_head.data *= 0.6
    start = rng.choices(range(4), k=70)
    prompts = [start[:size] for size in (1, 50, 63, 70, 70)]
    options = {"temperature": rng.choice([0, 1]), "seed": seed, "max_tokens": 80}
    lm = language_model(model, config, cache=CacheConfig(precision))
    wanted = lm.generate(prompts, sampler="autoregressive", **options)
    if seed % 2:  # Some sequences are swapped out.
        budget = ByteSize(2 * lm.engine(1).cache.peak_bytes(200, 17))
        lm = language_model(model, config, cache=CacheConfig(precision, budget))
    found = lm.generate(prompts, sampler="scatter", draft_tokens=rng.choice([7, 30]), **options)
    assert [out.token_ids for out in found] == [out.token_ids for out in wanted]
    assert sum(out.forward_passes for out in found) < 0.7 * 80 * len(prompts)


@pytest.mark.parametrize("seed", range(5))
def test_best_first_growth_finds_the_tree_with_the_most_expected_tokens(seed):
    def next_tokens(path):
        return list(enumerate(np.random.default_rng([seed, len(path), *path]).dirichlet([3, 3])))

    def survival(path):
        return np.prod([next_tokens(path[:n])[token][1] for n, token in enumerate(path)])

    tree = DraftTree(next_tokens, max_depth=3, max_size=4, context=0)
    grow([tree], lambda *_: True)
    paths = [x for depth in (1, 2, 3) for x in itertools.product(range(2), repeat=depth)]
    trees = [x for x in itertools.combinations(paths, 4) if all(p[:-1] in ((), *x) for p in x)]
    assert tree.expected_tokens == pytest.approx(max(sum(map(survival, x)) for x in trees))
