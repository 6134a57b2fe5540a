"""Each layer is built, rotated and counted by its own spec."""

import dataclasses

import torch
from helpers import diffusion_config, language_model, random_model

from mercury.model.config import ModelConfig, MoEConfig
from mercury.model.flops import flop_costs
from mercury.model.transformer import Transformer

SHARED = {"vocab_size": 24, "context_length": 96, "width": 32, "tie_embeddings": False}
FIRST = {"heads": 4, "kv_heads": 2, "head_width": 8, "mlp_width": 48}
SECOND = {"heads": 3, "kv_heads": 1, "head_width": 12, "rope_width": 4, "rope_base": 50.0}
SECOND |= {"moe": MoEConfig(4, 3, 8)}


class TwoKindsOfLayer(ModelConfig):
    def _layer_spec(self, index):
        return ModelConfig(**SHARED, **(FIRST, SECOND)[index]).layer_specs[0]


def test_specs_are_derived_and_are_no_part_of_the_config():
    moe = MoEConfig(4, dense_layers=1)
    config = ModelConfig(24, 96, layers=3, kv_heads=2, head_width=8, rope_width=4, moe=moe)
    assert [spec.moe for spec in config.layer_specs] == [None, moe, moe]
    assert {(spec.heads, spec.kv_heads, spec.head_width) for spec in config.layer_specs} == {
        (4, 2, 8)
    }
    assert [rope.rotated_width for rope in config.rope_specs] == [4]
    assert "layer_specs" not in dataclasses.asdict(config)
    assert dataclasses.replace(config, head_width=16).layer_specs[0].head_width == 16


@torch.no_grad()
def test_a_layer_that_differs_computes_what_a_model_of_such_layers_does():
    mixed = Transformer(TwoKindsOfLayer(**SHARED, layers=2))
    for name, parameter in mixed.layers[0].named_parameters():
        if name.endswith(".out.weight"):  # The first layer then adds nothing.
            parameter.zero_()
    alone = random_model(layers=1, **SECOND)
    weights = {name.replace("layers.0", "layers.1"): x for name, x in alone.state_dict().items()}
    mixed.load_state_dict(mixed.state_dict() | weights)
    tokens = torch.randint(23, (2, 20))
    found, wanted = (language_model(x, diffusion_config()).logits(tokens) for x in (mixed, alone))
    torch.testing.assert_close(found, wanted)


def test_the_flops_of_layers_that_differ_add_up():
    mixed = flop_costs(TwoKindsOfLayer(**SHARED, layers=2))
    first, second = (flop_costs(ModelConfig(**SHARED, layers=1, **x)) for x in (FIRST, SECOND))
    assert mixed.per_token == first.per_token + second.per_token
    assert mixed.per_attention_pair == {None: 4 * (4 * 8 + 3 * 12)}
    # The terms are the fused projection, the output projection, the router and three experts.
    assert second.per_token == 2 * (32 * 5 * 12 + 36 * 32 + 4 * 32 + 3 * 3 * 32 * 8)
