"""Read a LoRA adapter in PEFT's format, and merge it into its base while that is loaded."""

import math
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from mercury.checkpoint.export import is_export
from mercury.checkpoint.families import SourceConfig
from mercury.checkpoint.location import ADAPTER_CONFIG, Location, has_tokenizer
from mercury.checkpoint.tensors import StoredTensors
from mercury.errors import MercuryError, errors_prefixed
from mercury.model.weights import ALL_ROWS
from mercury.schema import Positive, check

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# An adapter's tensor is named PREFIX, the adapted module, and one of the two suffixes.
PREFIX = "base_model.model."
A_SUFFIX, B_SUFFIX = ".lora_A.weight", ".lora_B.weight"
_BASE_KEY = "base_model_name_or_path"


class Adapter:
    """A folder with an `adapter_config.json`, and the `base` that this names."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._config = config = SourceConfig(location.read_json(ADAPTER_CONFIG))
        config.file_name = ADAPTER_CONFIG
        with errors_prefixed(f"the adapter {location.name}"):
            config.require(
                peft_type="LORA",
                use_dora=False,
                fan_in_fan_out=False,
                alpha_pattern={},
                layer_replication=None,
                alora_invocation_tokens=None,
                # The other ways to start an adapter also change its base.
                init_lora_weights=(True, False, "gaussian", "eva", "orthogonal"),
            )
            self.alpha = check("lora_alpha", config["lora_alpha"], Positive)
            base = check(_BASE_KEY, config[_BASE_KEY], str)
            self.base = Location(f"{base}@{config['revision']}" if config.get("revision") else base)
            if self.base.is_adapter or is_export(self.base.read_json("config.json")):
                raise MercuryError(f"its base must be another project's model, and {base} is not")

    def tokenizer_folder(self) -> Path:
        """Return the adapter's folder if it brings a tokenizer, and else its base's."""
        self._location.fetch_small_files()
        return (self._location if has_tokenizer(self._location.folder) else self.base).folder

    def merged_into(self, base_files: Sequence[Path]) -> StoredTensors:
        file = self._location.file(ADAPTER_WEIGHTS)
        if not file.exists():
            raise MercuryError(f"{self._location.name} has no {ADAPTER_WEIGHTS}")
        return _Merged(base_files, StoredTensors([file]), self)

    def scale(self, rank: int) -> float:
        return self.alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)


class _Merged(StoredTensors):
    """The base's tensors, each with its low-rank change or replaced by the adapter's own copy."""

    def __init__(self, files: Sequence[Path], changes: StoredTensors, adapter: Adapter) -> None:
        super().__init__(files)
        self._changes, self._adapter = changes, adapter
        # PEFT stores the whole of its `modules_to_save`, and of a head that has an adapter.
        self._replacements: dict[str, str] = {}
        for name, shape in changes.shapes.items():
            module = name.removesuffix(A_SUFFIX).removesuffix(B_SUFFIX)
            if module == name:
                replaced = name.removeprefix(PREFIX).replace(".base_layer.", ".")
                self._replacements[replaced] = name
                fits = self.shapes.get(replaced) == shape
            else:
                a, b = (changes.shapes.get(module + x, [0, 0]) for x in (A_SUFFIX, B_SUFFIX))
                weight = self.shapes.get(f"{module.removeprefix(PREFIX)}.weight")
                fits = [b[0], *a[1:]] == weight and a[:1] == b[1:]
            if not (fits and name.startswith(PREFIX)):
                raise MercuryError(f"the adapter's {name} fits no tensor of {adapter.base.name}")
        is_tied = adapter.base.read_json("config.json").get("tie_word_embeddings")
        if is_tied and any(name.endswith("embed_tokens.weight") for name in self._replacements):
            # PEFT would keep the old matrix as the head, and here the two are one tensor.
            raise MercuryError("the adapter replaces an embedding that its base ties to the head")

    def read(self, name: str, rows: slice) -> Tensor:
        changes, module = self._changes, PREFIX + name.removesuffix(".weight")
        if name in self._replacements:
            weight = changes.read(self._replacements[name], rows)
        else:
            weight = super().read(name, rows)
        if module + A_SUFFIX not in changes.shapes:
            return weight
        a, b = changes.read(module + A_SUFFIX, ALL_ROWS), changes.read(module + B_SUFFIX, rows)
        return weight.float().addmm(b.float(), a.float(), alpha=self._adapter.scale(len(a)))
