"""A training step against the same objective on transformers' Llama, with full logits.

    python benchmarks/training_speed.py [SHAPE ...]

Both have the same weights, batch and noise, 49,152 tokens in the vocabulary, and PyTorch's fused
AdamW. The losses must agree. The peak is of all that the step holds: weights, optimizer state,
gradients and activations.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from workload import peak_bytes, preset, random_batch

from mercury.checkpoint.families.llama import Llama
from mercury.diffusion.layout import NO_TARGET, Batch
from mercury.diffusion.objective import Objective
from mercury.model.attention import as_bias, visible
from mercury.model.transformer import Transformer

VOCAB, ROWS, LENGTH, REPEATS = 49_152, 4, 512, 2
SHAPES = "small", "base", "smol"


def stock_llama(model: Transformer) -> Any:
    shape = model.config
    settings: dict[str, Any] = {
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_width,
        "tie_word_embeddings": True,
    }
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    views = Llama().views(shape, model.state_dict())
    llama.load_state_dict({name: torch.cat(list(x)) for name, x in views.items()}, strict=False)
    return llama


def stock_loss(llama: Any, objective: Objective, batch: Batch) -> Tensor:
    """Only the positions that have a loss go through the softmax, as careful code would have it."""
    noised = objective.add_noise(batch)
    mask = as_bias(visible(batch.layout, batch.layout), torch.float32)
    logits = llama(noised.tokens, mask, batch.layout.position, use_cache=False).logits
    scored = noised.scored | (batch.next_token != NO_TARGET)
    target = torch.where(noised.scored, batch.tokens, batch.next_token)[scored]
    weight = torch.where(noised.scored, noised.weight / noised.sigma.expm1(), 1)[scored]
    return (weight * F.cross_entropy(logits[scored], target, reduction="none")).sum()


def stepper(model: torch.nn.Module, loss: Callable[[], Tensor]) -> Callable[[], float]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> float:
        (value := loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return step


def compare(name: str) -> None:
    config, diffusion = preset(name, VOCAB, LENGTH, "model.qk_norm=false")
    model, batch = Transformer(config), random_batch(diffusion, ROWS, LENGTH)
    llama, objective = stock_llama(model), Objective(diffusion, VOCAB)
    steps = [
        stepper(model, lambda: objective.loss(model, batch).total.sum()),
        stepper(llama, lambda: stock_loss(llama, objective, batch)),
    ]
    ours, theirs = (step() for step in steps)
    assert abs(ours / theirs - 1) < 1e-4, (ours, theirs)
    held = 3 * sum(parameter.nbytes for parameter in model.parameters())
    peaks = [held + peak_bytes(step) for step in steps]
    times: list[list[float]] = [[], []]
    for _ in range(REPEATS):
        for step, times_of_step in zip(steps, times, strict=True):
            began = time.perf_counter()
            step()
            times_of_step.append(time.perf_counter() - began)
    speeds = [ROWS * LENGTH / min(times_of_step) for times_of_step in times]
    print(
        f"{name:13} {speeds[0]:.0f} against {speeds[1]:.0f} tokens/s ({speeds[0] / speeds[1]:.2f}x)"
        f"   {peaks[0] / 1e9:.2f} against {peaks[1] / 1e9:.2f} GB ({peaks[0] / peaks[1]:.2f}x)",
        flush=True,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in sys.argv[1:] or SHAPES:
        compare(name)
