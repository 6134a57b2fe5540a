"""The model as it would be exported now, on every rank, for validation and for rollouts.

Usually each rank has a whole copy. If the weights are sharded and a copy would crowd the device,
each layer is gathered just before it runs and dropped after. All ranks must then take part in every
gather, so after using the model, a rank communicates first through `results_of_all_ranks`.
"""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mercury.model.transformer import Transformer, meta_model
from mercury.model.weights import ALL_ROWS, with_lora_merged
from mercury.training.memory import device_memory, validates_whole_copy
from mercury.training.module import DiffusionModule
from mercury.training.optimizer import EMA

Value = TypeVar("Value")


class EmaModel:
    """Fills a meta `model` with the EMA of the weights of `module`, with any LoRA merged in.

    Without `averaged` it takes the weights themselves, as rollouts do.
    """

    @classmethod
    def of_backbone(cls, module: DiffusionModule, averaged: bool = True) -> "EmaModel":
        """Return the module's own architecture, in the precision in which its device decodes."""
        is_gpu = module.strategy.root_device.type == "cuda"
        dtype = module.compute_dtype if is_gpu else torch.float32
        return cls(module, meta_model(module.model.config, dtype), averaged)

    def __init__(self, module: DiffusionModule, model: Transformer, averaged: bool = True) -> None:
        self._averaged = averaged
        self.model = model.eval().requires_grad_(False)
        self._module = module
        self._strategy = module.strategy
        names = dict(module.model.named_parameters())
        self._read = with_lora_merged(self._gather, names, module.config.lora.scale)
        settings = module.config.trainer
        memory = device_memory(settings, self._strategy.root_device)
        size = sum(parameter.nbytes for parameter in model.parameters())
        fits = validates_whole_copy(settings, size, memory)
        self._is_whole = all(self._strategy.values_of_all_ranks(fits))

        for name, part in model.named_modules():
            if self._is_whole or not name.startswith("layers"):
                self._fill(part, name, recurse=False)
        if not self._is_whole:
            for index, layer in enumerate(model.layers):
                layer.register_forward_pre_hook(functools.partial(self._before_layer, index))
                layer.register_forward_hook(self._after_layer)

    def results_of_all_ranks(self, result: Value) -> list[Value]:
        """Return each rank's `result`, once all of them have finished with the model."""
        while not self._is_whole and self._any_rank_begins_pass(False):
            for index, layer in enumerate(self.model.layers):
                self._fill(layer, f"layers.{index}")
                self._after_layer(layer)
        return self._strategy.values_of_all_ranks(result)

    def _before_layer(self, index: int, layer: nn.Module, inputs: Any) -> None:
        if index == 0:
            self._any_rank_begins_pass(True)
        self._fill(layer, f"layers.{index}")

    def _after_layer(self, layer: nn.Module, *_: Any) -> None:
        layer.to("meta")

    def _any_rank_begins_pass(self, this_rank_does: bool) -> bool:
        flag = torch.tensor(int(this_rank_does), device=self._strategy.root_device)
        return bool(self._strategy.all_reduce(flag))

    @torch.inference_mode(False)
    @torch.no_grad()
    def _fill(self, part: nn.Module, prefix: str, recurse: bool = True) -> None:
        values = {}
        for tensors in part.named_parameters, part.named_buffers:
            for name, tensor in tensors(recurse=recurse):
                whole = self._read(f"{prefix}.{name}".lstrip("."), ALL_ROWS)
                values[name] = whole.to(tensor.dtype)
        part.load_state_dict(values, strict=False, assign=True)

    def _gather(self, name: str, rows: slice) -> Tensor:
        module = self._module
        if name in module.buffer_ema:
            buffer = module.buffer_ema[name] if self._averaged else module.model.get_buffer(name)
            return buffer[rows]
        parameter = module.model.get_parameter(name)
        has_ema = module.config.optimizer.ema_decay and parameter.requires_grad
        return self._strategy.gather(parameter, EMA if has_ema and self._averaged else None)[rows]
