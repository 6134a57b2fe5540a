"""The settings of an evaluation. `conf/evaluate.yaml` holds their defaults."""

import dataclasses
from typing import Annotated, Any

from mercury.api.loading import LoadOptions
from mercury.errors import MercuryError
from mercury.schema import Checked, Count, Positive, Range, given


@dataclasses.dataclass(frozen=True)
class Published(Checked):
    """Someone else's figures, to print beside the measured ones."""

    source: str
    accuracy: Annotated[float, Range(0, 1)] | None = None
    tokens_per_second: Positive | None = None
    perplexity: Positive | None = None


@dataclasses.dataclass(frozen=True)
class EvaluationConfig(LoadOptions):
    run_dir: str
    task: dict[str, Any]
    checkpoint: str | None = None
    predictions: str | None = None
    endpoint: str | None = None
    endpoint_model: str | None = None
    limit: Count | None = None
    batch_size: Count = 32
    workers: Count = 1
    label: str | None = None
    published: Published | None = None
    decoding: dict[str, Any] = dataclasses.field(default_factory=dict)  # only what was chosen

    def __post_init__(self) -> None:
        super().__post_init__()
        if [self.checkpoint, self.predictions, self.endpoint].count(None) != 2:
            raise MercuryError("give either checkpoint=FOLDER or predictions=FILE or endpoint=URL")
        if self.endpoint_model and not self.endpoint:
            raise MercuryError("endpoint_model has no effect without endpoint")

    def refuse_unused(self, likelihood: bool) -> None:
        chosen = {*self.decoding, *given(self.load_options())} - {"device", "dtype"}
        if likelihood and self.checkpoint is None:
            raise MercuryError("task=perplexity needs a checkpoint; it has no text to grade")
        if self.endpoint is not None:
            changed = (
                x for x, value in self.load_options().items() if value != getattr(LoadOptions, x)
            )
            for name in (*changed, *["workers"] * (self.workers > 1)):
                raise MercuryError(
                    f"{name} has no effect with endpoint; the server loads the model"
                )
        if self.predictions:
            unused, mode = chosen | ({"workers"} if self.workers > 1 else set()), "predictions"
        else:
            used = {"seed", "block_size", "quantize", "tokenizer", "chat", "mask_token_id"}
            unused, mode = (chosen - used if likelihood else set()), "task=perplexity"
        if unused:
            raise MercuryError(f"{min(unused)} has no effect with {mode}, which generates nothing")
