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
from mercury.model.devices import dtype_name
from mercury.schema import Count, without_none
from mercury.serving.protocol import refuse_conflicting_options

FORMAT_VERSION = 1

_MODEL_PY = '''"""The engine comes from the mercury-dlm package, which Triton's Python must have."""

from mercury.serving.triton_backend import TritonPythonModel  # noqa: F401
'''
_CONFIG_PBTXT = """name: "{name}"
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
    """The model repository that `mercury export-triton` writes."""

    checkpoint: str
    output: str
    decoding: dict[str, Any]  # The default decoding options of every request.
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
    """Write the repository to `config.output`, with a copy of the model in it.

    `config.device` is where the model will be served, and this machine need not have it.
    """
    folder = new_folder(config.output)
    lm = load(config.checkpoint, **{**config.load_options(), "device": "cpu"})
    if lm.tokenizer is None:
        raise MercuryError("Triton's input is text, and this model has no tokenizer; name one")
    refuse_conflicting_options()
    lm.prefer(config.decoding)
    # The other options of `load` have had their effect on the copy that is saved.
    values = {
        "device": config.device,
        "kv_cache": config.kv_cache,
        "kv_budget": config.kv_budget,
        "dtype": dtype_name(config.dtype),  # "auto" is decided where the model is served.
        "format_version": FORMAT_VERSION,
    }
    parameters = "\n".join(
        f'parameters {{ key: "{name}" value: {{ string_value: {json.dumps(str(value))} }} }}'
        for name, value in without_none(values).items()
    )
    with replacing(folder) as temporary:
        model = temporary / config.name
        (model / "1").mkdir(parents=True)
        lm.save(model / "1/export")
        (model / "1/model.py").write_text(_MODEL_PY)
        (model / "config.pbtxt").write_text(
            _CONFIG_PBTXT.format(
                name=config.name,
                batch_size=config.batch_size,
                streaming=json.dumps(config.streaming),
                parameters=parameters,
            )
        )
