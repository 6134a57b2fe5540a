"""SEDD and MDLM, which share a diffusion transformer: LayerNorm, GELU and time modulation."""

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.families.family import Family, Settings, Tensors, masked, module
from mercury.checkpoint.tensors import Views
from mercury.diffusion.config import DiffusionConfig, ObjectiveConfig
from mercury.diffusion.schedules import Geometric, LogLinear, Schedule
from mercury.model.config import ModelConfig

_GPT2_TOKENS = 50_257  # the last of them is its end token


class _DiT(Family):
    prefix = ""

    def absent_tokenizer(self, shape: ModelConfig) -> str | None:
        return "openai-community/gpt2" if _end_ids(shape) else None

    def views(self, shape: ModelConfig, ours: Tensors) -> Views:
        views: Views = {
            "vocab_embed.embedding": [ours["embedding"]],
            "output_layer.linear.weight": [ours["untied_head"][:, : shape.width]],
            "output_layer.linear.bias": [ours["untied_head"][:, shape.width]],
            **module(ours, "norm", "output_layer.norm_final"),
            **module(ours, "modulation", "output_layer.adaLN_modulation"),
            **module(ours, "time.first", "sigma_map.mlp.0"),
            **module(ours, "time.second", "sigma_map.mlp.2"),
        }
        for index in range(shape.layers):
            own, their = f"layers.{index}", f"blocks.{index}"
            views |= module(ours, f"{own}.attention.norm", f"{their}.norm1")
            views |= module(ours, f"{own}.attention.body.qkv", f"{their}.attn_qkv")
            views |= module(ours, f"{own}.attention.body.out", f"{their}.attn_out")
            views |= module(ours, f"{own}.mlp.norm", f"{their}.norm2")
            views |= module(ours, f"{own}.mlp.body.up", f"{their}.mlp.0")
            views |= module(ours, f"{own}.mlp.body.out", f"{their}.mlp.2")
            for kind in ("weight", "bias"):
                views[f"{their}.adaLN_modulation.{kind}"] = [
                    ours[f"{own}.{branch}.modulation.{kind}"] for branch in ("attention", "mlp")
                ]
        return {self.prefix + name: parts for name, parts in views.items()}


class MDLM(_DiT):
    prefix = "backbone."

    def shape(self, settings: Settings) -> ModelConfig:
        sizes = (settings.count(key) for key in ("vocab_size", "model_length", "hidden_dim"))
        return _shape(settings, not settings.get("time_conditioning", False), *sizes)

    def card(self, settings: Settings, mask_token_id: int | None) -> CheckpointConfig:
        shape = self.shape(settings)
        return CheckpointConfig(shape, masked(shape.vocab_size - 1), _end_ids(shape))


class SEDD(_DiT):
    def shape(self, settings: Settings) -> ModelConfig:
        model, graph = settings.section("model"), settings.section("graph")
        graph.require(type=("absorb", "uniform"))
        absorbing = graph["type"] == "absorb"
        # Free absorbing scores are relative to 1 / (e^sigma - 1) here, and uniform ones are not.
        Settings(scale_by_sigma=model.get("scale_by_sigma", False)).require(
            scale_by_sigma=absorbing
        )
        vocab = settings.count("tokens") + absorbing
        return _shape(model, False, vocab, model.count("length"), model.count("hidden_size"))

    def card(self, settings: Settings, mask_token_id: int | None) -> CheckpointConfig:
        shape, noise = self.shape(settings), settings.section("noise")
        noise.require(type=("loglinear", "geometric"))
        schedule: Schedule = LogLinear()
        if noise["type"] == "geometric":
            schedule = Geometric(noise["sigma_min"], noise["sigma_max"])
        objective = ObjectiveConfig(next_token_weight=0, scores="free", whole_sequence=True)
        diffusion = DiffusionConfig("uniform", None, schedule, objective)
        if settings["graph"]["type"] == "absorb":
            diffusion = DiffusionConfig("absorbing", settings["tokens"], schedule, objective)
        return CheckpointConfig(shape, diffusion, _end_ids(shape))


def _shape(
    model: Settings, time_is_zero: bool, vocab: int, context: int, width: int
) -> ModelConfig:
    heads = model.count("n_heads")
    return ModelConfig(
        vocab_size=vocab,
        context_length=context,
        layers=model.count("n_blocks"),
        width=width,
        heads=heads,
        kv_heads=heads,
        head_width=width // heads,
        mlp_width=4 * width,
        norm_eps=1e-5,
        qk_norm=False,
        tie_embeddings=False,
        time_conditioning=True,
        time_width=model.count("cond_dim"),
        norm="layer",
        mlp="gelu",
        mlp_bias=True,
        head_bias=True,
        output_modulation=True,
        time_is_zero=time_is_zero,
    )


def _end_ids(shape: ModelConfig) -> tuple[int, ...]:
    return (_GPT2_TOKENS - 1,) if shape.vocab_size - _GPT2_TOKENS in (0, 1) else ()
