"""Mercury against transformers' `generate` and diffusers' `LLaDA2Pipeline`, on the same weights.

    python benchmarks/peers.py [--checkpoint HuggingFaceTB/SmolLM2-135M-Instruct]

128 tokens follow a prompt of 128, at temperature 0.7 and top-p 0.95. Diffusion takes 4 passes for
each block of 32 whatever it writes, so this measures engines and no quality. The contenders take
turns, and each figure is the median of its turns.
"""

import argparse
import dataclasses
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers

import mercury
from mercury.api import LanguageModel
from mercury.api.presets import any_diffusion
from mercury.evaluation.speed import BenchConfig, Mode, measure
from mercury.kernels import native
from mercury.model.placement import measured_peak

PROMPT, LENGTH, BLOCK, STEPS = 128, 128, 32, 4
SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_p": 0.95}
PARTS = {
    "products": ("linear", "linear_int8"),
    "attention": ("paged_attention",),
    "norms, RoPE and SwiGLU": ("rms_norm", "rotate", "swiglu"),
    "sampling step": ("sample",),
}


class BlockCausal(torch.nn.Module):
    """A Llama under the mask that the pipeline expects its model to make."""

    def __init__(self, llama: Any) -> None:
        super().__init__()
        self.llama, self.passes, self.device, self.dtype = llama, 0, llama.device, llama.dtype

    def forward(self, ids: torch.Tensor, position_ids: torch.Tensor, **_: Any) -> Any:
        self.passes, block = self.passes + 1, position_ids[0] // BLOCK
        mask = torch.where(block[:, None] >= block, 0.0, -torch.inf)[None, None]
        return self.llama(ids, mask, position_ids, use_cache=False, logits_to_keep=BLOCK)


def peers(checkpoint: str) -> dict[str, Callable[[], None]]:
    llama: Any = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    ids, model = torch.randint(llama.config.vocab_size - 1, (1, PROMPT)), BlockCausal(llama)
    library: Any = diffusers
    pipeline = library.LLaDA2Pipeline(model, library.BlockRefinementScheduler())
    pipeline.set_progress_bar_config(disable=True)

    def generate() -> None:
        lengths = {"min_new_tokens": LENGTH, "max_new_tokens": LENGTH}
        out = llama.generate(ids, attention_mask=ids * 0 + 1, do_sample=True, **lengths, **SAMPLING)
        assert out.shape[1] == PROMPT + LENGTH

    def refine() -> None:
        model.passes = 0
        pipeline(
            input_ids=ids,
            mask_token_id=llama.config.vocab_size - 1,
            output_type="seq",
            **{"gen_length": LENGTH, "block_length": BLOCK, "num_inference_steps": STEPS},
            **{"threshold": 1.0, "editing_threshold": None, "eos_early_stop": False, **SAMPLING},
        )
        assert model.passes == LENGTH // BLOCK * STEPS, model.passes

    llama.generate(ids[:, :8], attention_mask=ids[:, :8] * 0 + 1, max_new_tokens=2)
    return {"transformers generate": generate, "diffusers LLaDA2Pipeline": refine}


def ours(lm: LanguageModel, mode: Mode) -> dict[str, Any]:
    config = BenchConfig(block_size=BLOCK, refinement_steps=STEPS, **SAMPLING)
    return measure(lm, config.options(lm, mode, LENGTH), 1, PROMPT)


def profile(lm: LanguageModel) -> str:
    """The time inside each kind of C kernel, with its Python wrapper."""
    spent: dict[str, float] = defaultdict(float)

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            began, out = time.perf_counter(), function(*arguments)
            spent[part] += time.perf_counter() - began
            return timed(part, out) if callable(out) else out

        return wrapper

    real = {name: getattr(native, name) for names in PARTS.values() for name in names}
    for part, names in PARTS.items():
        vars(native).update({name: timed(part, real[name]) for name in names})
    options = {"block_size": BLOCK, "refinement_steps": STEPS, "max_tokens": LENGTH, **SAMPLING}
    began = time.perf_counter()
    lm.generate(list(range(PROMPT)), sampler="confidence", ignore_eos=True, **options)
    total = time.perf_counter() - began
    vars(native).update(real)
    shares = {part: spent[part] for part in PARTS} | {"all else": total - sum(spent.values())}
    return ", ".join(f"{part} {seconds / total:.1%}" for part, seconds in shares.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    models = {kind: mercury.load(arguments.checkpoint, quantize=kind) for kind in ("none", "int8")}
    for lm in models.values():
        lm.card = dataclasses.replace(lm.card, diffusion=any_diffusion(lm.card.model))
    others, speeds, peaks, flops = peers(arguments.checkpoint), defaultdict(list), [], {}
    modes: tuple[Mode, ...] = "autoregressive", "diffusion"
    for _ in range(arguments.turns):
        for name, work in others.items():
            began = time.perf_counter()
            work()
            speeds[name].append(LENGTH / (time.perf_counter() - began))
        for kind, lm in models.items():
            for mode in modes:
                figures, name = ours(lm, mode), f"Mercury {mode}, quantize={kind}"
                speeds[name].append(figures["tokens_per_second"])
                flops[name] = figures["flops_per_token"]
        peaks.append(measured_peak(torch.device("cpu"), torch.float32))
    base, peak = statistics.median(speeds["transformers generate"]), statistics.median(peaks)
    print(f"{torch.get_num_threads()} threads; a large product reaches {peak / 1e9:.0f} GFLOP/s")
    for name, own in speeds.items():
        speed = statistics.median(own)
        share = f"  {flops[name] * speed / peak:.0%} of the peak" if name in flops else ""
        spread = f"({min(own):.1f} to {max(own):.1f})"
        print(f"{name:40}{speed:6.1f} tokens/s {spread:17} {speed / base:5.2f}x{share}")
    for kind, lm in models.items():
        print(f"diffusion, quantize={kind}: {profile(lm)}")


if __name__ == "__main__":
    main()
