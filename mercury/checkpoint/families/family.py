"""`Family`, the base class of a model family, and what the built-in families share.

A family is never a second implementation of a model. It says how to read its `config.json` as a
`ModelConfig`, and where each of its tensors goes in Mercury's one `Transformer`.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, get_args

from torch import Tensor

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import MODEL_TYPE
from mercury.checkpoint.families.source_config import SourceConfig
from mercury.checkpoint.tensors import Views
from mercury.diffusion.config import DiffusionConfig, ObjectiveConfig
from mercury.engine.options import PENALTY_OPTIONS
from mercury.errors import MercuryError, unknown
from mercury.model.config import LayerSpec, ModelConfig
from mercury.registry import Registered, Registry
from mercury.schema import without_none

Tensors = Mapping[str, Tensor]
TensorMap = dict[str, Tensor | Sequence[Tensor]]

FAMILIES = Registry[type["Family"]]("family")

Attention = Literal["causal", "block", "full", "two_streams"]
_SAMPLING_OPTIONS = "temperature", "top_p", "top_k", "min_p"
_ATTENTION_PATTERNS = get_args(Attention)


class Family(Registered):
    """How to load the checkpoints of one architecture.

    A subclass is a frozen dataclass, whose fields are options of `mercury.load`. It is chosen for a
    checkpoint whose config lists one of its `architectures`, or else has `name` as `model_type`.
    """

    registry = FAMILIES

    architectures: ClassVar[tuple[str, ...]] = ()
    # How the model was trained to attend. "causal" is an autoregressive model. "block" and "full"
    # are masked diffusion, with block-causal attention or with full attention over the sequence.
    # "two_streams" has both a causal stream and masked blocks, as the models trained here do.
    attention: ClassVar[Attention] = "causal"
    # With full attention, this is the default of the decoding option `block_size`. Otherwise it is
    # the size of a block, unless the config has one under `block_size_key`.
    default_block_size: ClassVar[int] = 32
    block_size_key: ClassVar[str] = "block_size"
    # Whether a masked token is predicted by the row before its own.
    logit_shift: ClassVar[bool] = False
    # Whether a plain text begins with the start token, even though the tokenizer does not add it.
    start_token: ClassVar[bool] = False
    # This is the mask in the authors' code, for when neither config nor tokenizer names one.
    default_mask_token_id: ClassVar[int | None] = None
    # The decoding options that its authors use. A block gets up to a pass for each token.
    decoding_defaults: ClassVar[Mapping[str, Any]] = {}
    # The names of stored tensors that the model does not need begin with one of these.
    unused_tensors: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def model_config(self, source: SourceConfig) -> ModelConfig:
        """Return the architecture that the checkpoint's `config.json` describes."""

    @abstractmethod
    def map_tensors(
        self, model: ModelConfig, ours: Tensors
    ) -> Mapping[str, Tensor | Sequence[Tensor]]:
        """Return where each stored tensor goes, by its name in the checkpoint.

        `ours` holds the tensors of Mercury's model under the names that an export gives them. A
        stored tensor goes to one of them, or to a view such as a range of its rows, or to a list of
        views that its rows fill in turn. This is called several times, also with tensors that have
        no values or only one column, so it must do nothing but take views.
        """

    def checkpoint_config(
        self, source: SourceConfig, mask_token_id: int | None
    ) -> CheckpointConfig:
        """Return the config, apart from what the tokenizer and the generation config add."""
        model, attention = self.model_config(source), self.attention_of(source)
        if mask_token_id is None and (self.default_mask_token_id or 0) < model.vocab_size:
            mask_token_id = self.default_mask_token_id
        decoding: dict[str, Any] = dict(self.decoding_defaults)
        if attention == "causal":
            diffusion = DiffusionConfig(objective=ObjectiveConfig(score_entropy_weight=0))
        elif attention == "full":
            diffusion = masked_diffusion(mask_token_id)
            decoding["block_size"] = self.default_block_size
            decoding.setdefault("refinement_steps", self.default_block_size)
        else:
            block_size = source.positive_int(self.block_size_key, self.default_block_size)
            diffusion = masked_diffusion(mask_token_id, block_size)
            decoding.setdefault("refinement_steps", block_size)
        if attention == "two_streams":
            diffusion = DiffusionConfig(mask_token_id=mask_token_id, block_size=block_size)
        diffusion = dataclasses.replace(diffusion, logit_shift=self.logit_shift)
        return CheckpointConfig(model, diffusion, decoding=decoding, start_token=self.start_token)

    def attention_of(self, source: SourceConfig) -> Attention:
        """Return how this checkpoint attends. A family whose checkpoints differ overrides it."""
        return self.attention

    def generation_defaults(self, generation: SourceConfig) -> dict[str, Any]:
        """Return the decoding options that the checkpoint's `generation_config.json` sets."""
        values = {name: generation.get(name) for name in PENALTY_OPTIONS}
        values["min_tokens"] = generation.get("min_new_tokens")
        if generation.get("do_sample"):
            values |= {name: generation.get(name) for name in _SAMPLING_OPTIONS}
        return without_none(values)

    def default_tokenizer(self, model: ModelConfig) -> str | None:
        """Return the hub id of a tokenizer that the family's checkpoints use but do not include."""
        return None

    def views(self, model: ModelConfig, ours: Tensors) -> Views:
        """Return `map_tensors`, with a list of views for every stored tensor."""
        return {
            name: [target] if isinstance(target, Tensor) else target
            for name, target in self.map_tensors(model, ours).items()
        }

    @classmethod
    def add_to_registry(cls) -> None:
        if cls.name.lower() == MODEL_TYPE:
            raise MercuryError(f"a family cannot be named '{cls.name}', as Mercury's exports are")
        if cls.attention not in _ATTENTION_PATTERNS:
            raise unknown(f"{cls.__name__}.attention", cls.attention, _ATTENTION_PATTERNS)
        if cls.logit_shift and cls.attention not in ("full", "block"):
            raise MercuryError(f"{cls.__name__}.logit_shift needs attention = 'full' or 'block'")
        if isinstance(cls.architectures, str):
            raise MercuryError(f"{cls.__name__}.architectures must be a tuple of names")
        super().add_to_registry()


def masked_diffusion(mask_token_id: int | None, block_size: int | None = None) -> DiffusionConfig:
    """Return masked diffusion with full attention, or block-causal if there is a `block_size`."""
    if mask_token_id is None:
        raise MercuryError("neither config nor tokenizer names the mask token; give mask_token_id")
    objective = ObjectiveConfig(next_token_weight=0, whole_sequence=block_size is None)
    if block_size is None:
        return DiffusionConfig(mask_token_id=mask_token_id, objective=objective)
    return DiffusionConfig(
        mask_token_id=mask_token_id, objective=objective, block_size=block_size, block_causal=True
    )


def map_module(
    ours: Tensors, our_name: str, *their_names: str, rows: list[int] | None = None
) -> TensorMap:
    """Map the weight and any bias of a stored module to ours. If we lack the module, map nothing.

    Several stored modules are fused into ours in the order given. Each fills its number of `rows`,
    or an equal part.
    """
    mapping: TensorMap = {}
    for parameter in ("weight", "bias"):
        tensor = ours.get(f"{our_name}.{parameter}")
        if tensor is not None:
            parts = tensor.split(rows) if rows else tensor.chunk(len(their_names))
            for their_name, part in zip(their_names, parts, strict=True):
                mapping[f"{their_name}.{parameter}"] = part
    return mapping


def qkv_rows(spec: LayerSpec) -> list[int]:
    """Return the rows of a layer's fused projection that hold queries, keys and values."""
    return [heads * spec.head_width for heads in spec.projected_heads]
