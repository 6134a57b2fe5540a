"""Diffusion decoding on a fixed workload, against transformers and diffusers' `LLaDA2Pipeline`.

128 tokens follow a prompt of 128, at temperature 0.7 and top-p 0.95, and the prompt's time counts.
Diffusion takes 4 passes for each block of 32 whatever it writes, so this measures engines and no
quality. `peers.py` runs it.
"""

import dataclasses
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import diffusers
import limits
import torch
import transformers
from workload import load_in

from mercury.api import LanguageModel
from mercury.api.presets import default_diffusion
from mercury.tuning.bench import BenchConfig, measure

PROMPT, LENGTH, BLOCK, STEPS = 128, 128, 32, 4
SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_p": 0.95}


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


def ours(lm: LanguageModel) -> dict[str, Any]:
    config = BenchConfig(block_size=BLOCK, refinement_steps=STEPS, **SAMPLING)
    return measure(lm, config.options(lm, "diffusion", LENGTH), 1, PROMPT)


def compare(checkpoint: str, turns: int) -> None:
    """Print the medians of the contenders' turns."""
    models = {precision: load_in(checkpoint, precision) for precision in limits.WEIGHT_DTYPES}
    for lm in models.values():
        lm.config = dataclasses.replace(lm.config, diffusion=default_diffusion(lm.config.model))
    others, speeds, shares = peers(checkpoint), defaultdict(list), defaultdict(list)
    for _ in range(turns):
        for name, work in others.items():
            began = time.perf_counter()
            work()
            speeds[name].append(LENGTH / (time.perf_counter() - began))
        for precision, lm in models.items():
            metrics, name = ours(lm), f"Mercury diffusion, {precision}"
            flops = metrics["flops_per_token"] * metrics["tokens_per_second"]
            speeds[name].append(metrics["tokens_per_second"])
            shares[name].append(flops / limits.flops_per_second(precision))
    base = statistics.median(speeds["transformers generate"])
    for name, found in speeds.items():
        speed, spread = statistics.median(found), f"({min(found):.1f} to {max(found):.1f})"
        share = f"{statistics.median(shares[name]):4.0%} of arithmetic" if shares[name] else ""
        print(f"{name:28}{speed:6.1f} {spread:17} {speed / base:5.2f}x  {share}")
