"""The settings of an evaluation. `conf/evaluate.yaml` holds their defaults."""

import dataclasses
from typing import Annotated, Any

from mercury.api.loading import LoadOptions
from mercury.errors import MercuryError
from mercury.schema import Checked, Count, Positive, Range, given

# The options of loading and decoding that also affect a likelihood.
_LIKELIHOOD_OPTIONS = {
    *("seed", "block_size", "quantize", "tokenizer"),
    *("chat", "mask_token_id", "attention"),
}


@dataclasses.dataclass(frozen=True)
class Published(Checked):
    """Results that someone else has published, which a table prints beside the measured ones."""

    source: str
    accuracy: Annotated[float, Range(0, 1)] | None = None
    tokens_per_second: Positive | None = None
    perplexity: Positive | None = None


@dataclasses.dataclass(frozen=True)
class EvaluationConfig(LoadOptions):
    """One evaluation: a task, and one of a `checkpoint`, an `endpoint` or saved `predictions`."""

    run_dir: str
    task: dict[str, Any]
    checkpoint: str | None = None
    predictions: str | None = None
    endpoint: str | None = None
    endpoint_model: str | None = None
    reasoning_effort: str | None = None
    encoding: str | None = None
    limit: Count | None = None
    batch_size: Count = 32
    workers: Count = 1
    label: str | None = None
    published: Published | None = None
    # Only the decoding options that the user set.
    decoding: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        sources = [self.checkpoint, self.predictions, self.endpoint]
        if sum(source is not None for source in sources) != 1:
            raise MercuryError("give either checkpoint=FOLDER or predictions=FILE or endpoint=URL")
        for name in ("endpoint_model", "reasoning_effort"):
            if getattr(self, name) and not self.endpoint:
                raise MercuryError(f"{name} has no effect without endpoint")

    def refuse_unused_options(self, measures_likelihood: bool) -> None:
        """Raise an error if the user set an option that this kind of evaluation would ignore."""
        if measures_likelihood and self.checkpoint is None:
            raise MercuryError("task=perplexity needs a checkpoint; it has no text to grade")
        if self.endpoint is not None:
            self._refuse_load_options()

        # `device` and `dtype` always have a value, so they do not show what the user set.
        chosen = {*self.decoding, *given(self.load_options())} - {"device", "dtype"}
        if self.predictions:
            if self.workers > 1:
                chosen.add("workers")
            _refuse_without_generation(chosen, "predictions")
        elif measures_likelihood:
            _refuse_without_generation(chosen - _LIKELIHOOD_OPTIONS, "task=perplexity")

    def _refuse_load_options(self) -> None:
        defaults = LoadOptions().load_options()
        options = self.load_options()
        changed = [name for name in options if options[name] != defaults.get(name)]
        if self.dtype == "float32":  # The first release had this default, and so accepted it.
            changed.remove("dtype")
        if self.workers > 1:
            changed.append("workers")
        if changed:
            raise MercuryError(
                f"{changed[0]} has no effect with endpoint; the server loads the model"
            )


def _refuse_without_generation(unused: set[str], mode: str) -> None:
    if unused:
        raise MercuryError(f"{min(unused)} has no effect with {mode}, which generates nothing")
