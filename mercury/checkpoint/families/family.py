"""What a family has to say, and the means to say it briefly."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.tensors import Views
from mercury.diffusion.config import DiffusionConfig, ObjectiveConfig
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.schema import Count, Index, check

Tensors = Mapping[str, Tensor]

# How LLaDA and Dream are usually decoded.
IN_BLOCKS_OF_32 = {"block_size": 32}


class Settings(dict[str, Any]):
    """A foreign config. Keys that nothing asks for are incidental."""

    def __missing__(self, key: str) -> Any:
        raise MercuryError(f"config.json has no '{key}'")

    def count(self, key: str, default: int | None = None) -> int:
        value = default if self.get(key) is None and default is not None else self[key]
        return check(key, value, Count)

    def ids(self, key: str) -> tuple[int, ...]:
        return () if self.get(key) is None else check(key, self[key], tuple[Index, ...])

    def section(self, key: str) -> "Settings":
        return Settings(check(key, self.get(key) or {}, dict))

    def require(self, **implemented: Any) -> None:
        """Refuse a feature that is set to anything but its value here, or one of a tuple."""
        for key, allowed in implemented.items():
            value = self.get(key)
            if value is not None and value not in (
                allowed if type(allowed) is tuple else [allowed]
            ):
                raise MercuryError(f"{key}={value!r:.80} in config.json is not implemented")


class Family(ABC):
    @abstractmethod
    def shape(self, settings: Settings) -> ModelConfig: ...

    @abstractmethod
    def card(self, settings: Settings, mask_token_id: int | None) -> CheckpointConfig:
        """Without what the tokenizer and the generation config add."""

    @abstractmethod
    def views(self, shape: ModelConfig, ours: Tensors) -> Views:
        """Where each of the family's tensors goes in `ours`."""

    def absent_tokenizer(self, shape: ModelConfig) -> str | None:
        """The hub id of a tokenizer that the family uses and does not ship."""
        return None


def masked(mask_token_id: int | None, block_size: int | None = None) -> DiffusionConfig:
    """Masked diffusion with full attention, or block-causal attention if there is a block size."""
    if mask_token_id is None:
        raise MercuryError("neither config nor tokenizer names the mask token; give mask_token_id")
    objective = ObjectiveConfig(next_token_weight=0, whole_sequence=block_size is None)
    if block_size is None:
        return DiffusionConfig(mask_token_id=mask_token_id, objective=objective)
    return DiffusionConfig(
        mask_token_id=mask_token_id, objective=objective, block_size=block_size, block_causal=True
    )


def module(ours: Tensors, name: str, *theirs: str, sizes: list[int] | None = None) -> Views:
    """The weight and any bias of our module, cut by rows among one or more of `theirs`."""
    views: Views = {}
    for kind in ("weight", "bias"):
        if (tensor := ours.get(f"{name}.{kind}")) is not None:
            parts = tensor.split(sizes) if sizes else tensor.chunk(len(theirs))
            views |= {f"{one}.{kind}": [part] for one, part in zip(theirs, parts, strict=True)}
    return views


def qkv_sizes(shape: ModelConfig) -> list[int]:
    return [heads * shape.head_width for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
