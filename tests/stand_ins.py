"""Small random checkpoints of the later families: stored ones, and ones that transformers makes."""

import json
import shutil

import torch
from helpers import ROOT
from safetensors.torch import load_file

import mercury

MORE = ROOT / "tests/reference/more"
STORED = ["nemotron", "llada21", "llada_moe", "a2d_mdlm", "a2d_bd3lm", "fast_dllm_v2", "bd3lm"]
MADE = ["qwen3_moe", "sdar_moe", "diffusion_gemma"]

SLIDING, GLOBAL = "sliding_attention", "full_attention"
GEMMA_SHAPES = [
    {
        **{"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4},
        **{"head_dim": 8, "num_key_value_heads": 2},
        **{"global_head_dim": 16, "num_global_key_value_heads": 1},
        **{"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12},
        **{"sliding_window": 6, "layer_types": [SLIDING, GLOBAL]},
    },
    {
        **{"hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 6},
        **{"head_dim": 12, "num_key_value_heads": 3, "global_head_dim": 24},
        **{"num_experts": 5, "top_k_experts": 1, "moe_intermediate_size": 8},
        **{"sliding_window": 70, "layer_types": [GLOBAL, SLIDING, SLIDING, GLOBAL]},
        "rms_norm_eps": 1e-3,
    },
]
VISION = {"model_type": "gemma4_vision", "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
VISION |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
VISION |= {"position_embedding_size": 4, "patch_size": 2}
QWEN_MOE = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
QWEN_MOE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
QWEN_MOE |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}


def expected(name):
    return load_file(MORE / name / "expected.safetensors")


def lacking(name):
    """The options for what the stand-in's config does not say."""
    if name not in STORED or name in ("nemotron", "bd3lm"):
        return {}
    wanted = expected(name)
    return {key: int(wanted[key]) for key in ("mask_token_id", "block_size") if key in wanted}


def stand_in(name, folder=None, **options):
    return mercury.load(folder or MORE / name, **lacking(name) | options)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edited(name, folder, **changes):
    edit_json(shutil.copytree(MORE / name, folder) / "config.json", **changes)
    return folder


def saved_with_noise(model, folder, deviation=0.2):
    for tensor in {x.data_ptr(): x for x in model.state_dict().values()}.values():
        tensor += deviation * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return model.eval()


def random_qwen_moe(folder, **settings):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    return saved_with_noise(Qwen3MoeForCausalLM(Qwen3MoeConfig(**QWEN_MOE | settings)), folder)


def random_sdar_moe(folder, **settings):
    """SDAR's mixture is Qwen3's under another name, with block-causal attention."""
    model = random_qwen_moe(folder, **settings)
    changes = {"model_type": "sdar_moe", "architectures": ["SDARMoeForCausalLM"]}
    edit_json(folder / "config.json", **changes, mask_token_id=95)
    return model


def random_gemma(folder, shape=GEMMA_SHAPES[0]):
    from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

    torch.manual_seed(0)
    text = {"vocab_size": 96, "num_hidden_layers": len(shape["layer_types"]), **shape}
    config = DiffusionGemmaConfig(text_config=text, vision_config=dict(VISION), canvas_length=8)
    model = DiffusionGemmaForBlockDiffusion(config)
    return saved_with_noise(model, folder)


def folder_of(name, scratch):
    """Return the folder of any of `STORED` and `MADE`."""
    if name in STORED:
        return MORE / name
    make = dict(zip(MADE, (random_qwen_moe, random_sdar_moe, random_gemma), strict=True))[name]
    make(scratch / name)
    return scratch / name
