"""An estimate of the memory that a training step needs on each device, from shapes alone.

It takes every row to be `data.max_length` tokens long. `benchmarks/memory_estimate.py` compares it
with measured peaks. A slot is a token in one stream, so block diffusion has two for each token.
"""

import math
from typing import NamedTuple

import torch
from torch import nn

from mercury.checkpoint.export import Export
from mercury.kernels.head_loss import CHUNK_LOGITS
from mercury.model.config import LayerSpec, ModelConfig
from mercury.model.devices import total_memory
from mercury.model.mlp import MIN_WIDTH_TO_RECOMPUTE, up_width
from mercury.model.moe import Experts
from mercury.training.config import RunConfig, TrainerConfig
from mercury.training.optimizer import MAX_BATCH_VALUES, parameter_groups

_FLOAT32 = 4  # bytes
# These are the bytes of Python with its libraries and its allocator's spare memory, as fitted by
# `benchmarks/memory_estimate.py`, or of CUDA's context with NCCL's buffers.
_RUNTIME = {"cpu": 1.05e9, "cuda": 2e9}
_MUON_COPIES = 5  # of a batch of matrices, in the Newton-Schulz iteration
_LOGIT_COPIES = {"cpu": 3, "cuda": 1}  # of a chunk; on a GPU the loss is one kernel
_MAX_VALIDATION_SHARE = 1 / 8  # of a device, for a whole copy of sharded weights


class Estimate(NamedTuple):
    """The bytes on one device, at the moment when they add up to the most."""

    runtime: float
    weights: float
    optimizer: float  # its moments, and the EMA
    gradients: float
    copies: float  # of weights: gathered, cast to bfloat16, or in Muon's iteration
    activations: float

    @property
    def peak(self) -> float:
        return sum(self)


def device_memory(settings: TrainerConfig, device: torch.device) -> float:
    """Return the bytes that one rank may use. The processes of a CPU share its memory."""
    if settings.device_memory is not None:
        return settings.device_memory
    return total_memory(device) / (1 if device.type == "cuda" else settings.devices or 1)


def validates_whole_copy(settings: TrainerConfig, model_bytes: float, memory: float) -> bool:
    """Return whether each rank validates on a whole model, and not on a layer at a time."""
    return not settings.shards_weights or model_bytes <= _MAX_VALIDATION_SHARE * memory


def estimate(config: RunConfig, planned: Export, device_type: str, rows: int) -> Estimate:
    """Return the peak of a step whose micro-batches have `rows` rows."""
    settings = config.trainer
    state = _State(config, planned)
    compute = 2 if settings.is_mixed else _FLOAT32
    weights = state.weights
    if config.rl.kl_weight:  # Each device has a whole reference model.
        reference = compute if device_type == "cuda" else _FLOAT32
        weights += reference * sum(x.numel() for x in planned.model.parameters())
    fixed = _RUNTIME[device_type], weights, state.optimizer
    activations = _activations(config, planned, device_type, rows, compute)
    # When the first backward pass of a single device begins, no gradient exists yet.
    is_one_pass = config.micro_batches_per_step == 1
    early_gradients = state.head_gradient + (0 if is_one_pass else state.gradients)
    moments = [
        Estimate(*fixed, early_gradients, state.copies_in_pass(compute), activations),
        Estimate(*fixed, state.gradients, state.copies_in_update(), 0),
    ]
    return max(moments, key=lambda moment: moment.peak)


class _State:
    """The bytes that the weights and all that has their shape take on one device."""

    def __init__(self, config: RunConfig, planned: Export) -> None:
        self._settings = settings = config.trainer
        model = self._model = planned.model
        self._own_experts: set[nn.Parameter] = set()
        if settings.expert_parallel > 1:
            stacks = (module for module in model.modules() if isinstance(module, Experts))
            self._own_experts = {parameter for stack in stacks for parameter in stack.parameters()}
        stage = 3 if settings.strategy == "fsdp" else settings.zero_stage or 0

        self.weights = _FLOAT32 * self._held(list(model.parameters()), stage >= 3)
        self.gradients = self.optimizer = 0.0
        self._muon_sizes: list[int] = []
        for group in parameter_groups(model, config.optimizer):
            parameters = [model.get_parameter(name) for name in group["names"]]
            num_tensors = (1 if group.get("muon") else 2) + bool(config.optimizer.ema_decay)
            if settings.zero_stage:  # It has a second copy of its shard, and Muon has a scratch.
                num_tensors += 1 + bool(group.get("muon"))
            self.optimizer += _FLOAT32 * num_tensors * self._held(parameters, stage >= 1)
            self.gradients += _FLOAT32 * self._held(parameters, stage >= 2)
            if group.get("muon"):
                self._muon_sizes = [math.prod(parameter.shape[-2:]) for parameter in parameters]
        head = model.head.weight
        self.head_gradient = _FLOAT32 * head.numel() * head.requires_grad

    def _held(self, parameters: list[nn.Parameter], is_sharded: bool) -> float:
        """Return how many of the values of `parameters` one device holds."""
        in_experts = sum(x.numel() for x in parameters if x in self._own_experts)
        others = sum(x.numel() for x in parameters) - in_experts
        num_shards = self._settings.world_size if is_sharded else 1
        return in_experts / self._settings.expert_parallel + others / num_shards

    def copies_in_pass(self, compute: int) -> float:
        settings, model = self._settings, self._model
        layers = [list(layer.parameters()) for layer in model.layers]
        in_layers = sum(x.numel() for layer in layers for x in layer)
        copies = 0.0
        if settings.shards_weights:
            # Two layers are whole at once, with one's gradient, and so is all outside the layers.
            outside = sum(x.numel() for x in model.parameters()) - in_layers
            largest = max(sum(x.numel() for x in y if x not in self._own_experts) for y in layers)
            gathered = compute if settings.strategy == "fsdp" else _FLOAT32
            copies += 2 * _FLOAT32 * outside + (3 * gathered + _FLOAT32) * largest
        if settings.is_mixed:  # Autograd, or else autocast's cache, keeps each cast of a weight.
            if settings.strategy == "fsdp":
                cast = self._held(list(self._own_experts), True)
            else:
                cast = in_layers
            if settings.gradient_checkpointing and settings.shards_weights:
                cast /= len(layers)
            copies += compute * (cast + 2 * model.head.weight.numel())
        return copies

    def copies_in_update(self) -> float:
        if not self._muon_sizes:
            return 0
        largest = max(self._muon_sizes)
        batch = min(max(MAX_BATCH_VALUES, largest), largest * self._muon_sizes.count(largest))
        return _MUON_COPIES * _FLOAT32 * batch


def _activations(
    config: RunConfig, planned: Export, device_type: str, rows: int, compute: int
) -> float:
    """Return the bytes that autograd keeps for one micro-batch, and those of its loss."""
    model, diffusion = planned.config.model, planned.config.diffusion
    row_slots = config.data.max_length * (diffusion.denoises + diffusion.has_clean_stream)
    per_layer = [_layer_bytes(model, spec, compute, config.dropout) for spec in model.layer_specs]
    if config.trainer.gradient_checkpointing:
        per_slot = model.layers * _FLOAT32 * model.width + max(per_layer)
    else:
        per_slot = sum(per_layer)
    per_slot += max(per_layer) // 2  # The backward pass holds gradients of one layer's.
    # FlexAttention, on a GPU, makes no mask.
    mask = 0 if device_type == "cuda" else _FLOAT32 * row_slots
    logits = min(CHUNK_LOGITS[device_type], rows * config.data.max_length * model.vocab_size)
    return rows * row_slots * (per_slot + mask) + _LOGIT_COPIES[device_type] * _FLOAT32 * logits


def _layer_bytes(model: ModelConfig, spec: LayerSpec, compute: int, dropout: float) -> int:
    """Return what one layer keeps of one slot. The residual stream is always float32."""
    query, key = spec.heads * spec.head_width, spec.kv_heads * spec.head_width
    # Each branch keeps the input of its norm and that of its first product.
    total = 2 * model.width * (_FLOAT32 + compute)
    total += compute * (3 * query + 2 * key)
    if model.qk_norm:
        total += _FLOAT32 * (query + key)
    if model.time_conditioning:  # A branch keeps its norm's output, a scale, a gate and its result.
        total += 2 * model.width * (_FLOAT32 + 4 * compute)
    if dropout:
        total += 2 * model.width
    if spec.moe is None:
        return total + compute * _mlp_values(model, spec.mlp_width, may_recompute=True)
    moe = spec.moe
    per_expert = 2 * model.width + _mlp_values(model, moe.expert_width, may_recompute=False)
    shared = _mlp_values(model, moe.fused_shared_width, may_recompute=True)
    routing = _FLOAT32 * (model.width + 3 * moe.experts)
    return total + compute * (moe.active * per_expert + shared) + routing


def _mlp_values(model: ModelConfig, hidden_width: int, may_recompute: bool) -> int:
    first_output = up_width(model.mlp, hidden_width)
    recomputes = may_recompute and hidden_width >= MIN_WIDTH_TO_RECOMPUTE
    return first_output if recomputes else 2 * first_output
