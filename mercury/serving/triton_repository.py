"""Write a model repository for NVIDIA's Triton Inference Server, for `triton_backend` to serve."""

import dataclasses
import json
import re
from typing import Any

from mercury.api import load
from mercury.api.loading import LoadOptions
from mercury.atomic import replacing
from mercury.checkpoint.export import new_folder
from mercury.errors import MercuryError
from mercury.model.devices import choose_dtype
from mercury.schema import Count, given

FORMAT_VERSION = 1

_MODEL = '''"""The engine comes from the mercury-dlm package, which Triton's Python must have."""

from mercury.serving.triton_backend import TritonPythonModel  # noqa: F401
'''
_CONFIG = """name: "{name}"
backend: "python"
max_batch_size: {batch_size}
model_transaction_policy {{ decoupled: {streaming} }}
dynamic_batching {{}}

input [
  {{ name: "text_input", data_type: TYPE_STRING, dims: [1] }},
  {{ name: "sampling_parameters", data_type: TYPE_STRING, dims: [1], optional: true }},
  {{ name: "stream", data_type: TYPE_BOOL, dims: [1], optional: true }}
]
output [
  {{ name: "text_output", data_type: TYPE_STRING, dims: [1] }},
  {{ name: "finish_reason", data_type: TYPE_STRING, dims: [1] }}
]

# One engine batches every request, and places itself on `device`.
instance_group [{{ count: 1, kind: KIND_MODEL }}]

# Options of mercury.load, and the format of this repository.
{parameters}
"""


@dataclasses.dataclass(frozen=True)
class RepositoryConfig(LoadOptions):
    checkpoint: str
    output: str
    decoding: dict[str, Any]  # the defaults of every request
    name: str = "mercury"
    batch_size: Count = 32
    streaming: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"\w[\w.-]*", self.name, re.ASCII):
            raise MercuryError(f"name may hold letters, digits, _, . and -, got '{self.name}'")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise MercuryError(f"device must be auto, cpu, cuda or cuda:N, got '{self.device}'")


def write_repository(config: RepositoryConfig) -> None:
    """`device` is where it will be served, which need not exist here."""
    folder = new_folder(config.output)
    lm = load(config.checkpoint, **{**config.load_options(), "device": "cpu"})
    if lm.tokenizer is None:
        raise MercuryError("Triton's input is text, and this model has no tokenizer; name one")
    lm.prefer(config.decoding)
    own = {name: getattr(config, name) for name in ("device", "kv_cache", "kv_budget")}
    own["dtype"] = str(choose_dtype(config.dtype)).removeprefix("torch.")
    parameters = "\n".join(
        f'parameters {{ key: "{name}" value: {{ string_value: {json.dumps(str(value))} }} }}'
        for name, value in given(own | {"format_version": FORMAT_VERSION}).items()
    )
    with replacing(folder) as scratch:
        model = scratch / config.name
        (model / "1").mkdir(parents=True)
        lm.save(model / "1/export")
        (model / "1/model.py").write_text(_MODEL)
        (model / "config.pbtxt").write_text(
            _CONFIG.format(
                name=config.name,
                batch_size=config.batch_size,
                streaming=json.dumps(config.streaming),
                parameters=parameters,
            )
        )
