"""The training loss of a loaded model on rows that are given in Python."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from mercury.api.packing import packer_for
from mercury.checkpoint.config import CheckpointConfig
from mercury.data.columns import Columns
from mercury.data.examples import Example
from mercury.data.records import example_of
from mercury.diffusion.layout import Row, make_batches, noise_seed
from mercury.diffusion.loss_output import LossOutput
from mercury.diffusion.losses import DefaultLoss, Loss, loss_from_dict
from mercury.diffusion.objective import Objective
from mercury.errors import MercuryError, errors_prefixed
from mercury.model.prepacking import unpack_weights
from mercury.model.transformer import Transformer
from mercury.schema import Count, Seed, check
from mercury.text.tokenizer import Tokenizer

_DEFAULT_MAX_LENGTH = 1024  # This is the default of `data.max_length` too.


def loss_of(
    model: Transformer,
    config: CheckpointConfig,
    tokenizer: Tokenizer | None,
    rows: Iterable[Any],
    *,
    seed: int | None = None,
    loss: str | Loss = DefaultLoss.name,
    max_length: int | None = None,
    **loss_options: Any,
) -> Tensor:
    """Return the loss per target token on `rows`, as a scalar with a gradient.

    It is what the trainer computes in its first step if `rows` are all its data and fill one batch,
    apart from the routers' auxiliary losses. The noise comes from `seed`, or without one from
    PyTorch's global generator.
    """
    if model.config.quantize or model.config.quantize_head:
        raise MercuryError("quantised weights have no gradient; load with quantize='none'")
    objective = Objective(config.diffusion, model.config.vocab_size, _loss(loss, loss_options))
    seed = int(torch.randint(2**32, ())) if seed is None else check("seed", seed, Seed)
    max_length = _max_length(max_length, config.model.context_length)
    packer = packer_for(config, tokenizer, max_length)
    packed = list(packer.rows(_examples(rows)))
    if not packed:
        raise MercuryError("the rows hold no token to learn")
    if not all(packed):  # The packer gives an empty row for a chat that does not fit.
        raise MercuryError(f"a chat is longer than max_length={max_length}, and cannot be cut")
    seeded = [Row(documents, noise_seed(seed, 0, index)) for index, documents in enumerate(packed)]
    batches = make_batches(seeded, config.diffusion)
    if torch.is_grad_enabled():
        unpack_weights(model)
    output = LossOutput.join(objective.loss(model, batch.to(model.device)) for batch in batches)
    return (output.total.sum() / output.num_targets.sum()).float()


def _loss(loss: str | Loss, options: Mapping[str, Any]) -> Loss:
    if isinstance(loss, str):
        return loss_from_dict({**options, "name": loss})
    if not isinstance(loss, Loss):
        raise MercuryError(f"loss must be a name or an instance of Loss, got {loss!r:.80}")
    if options:
        raise MercuryError(f"{min(options)} goes with a loss's name; an instance has its options")
    return loss


def _max_length(chosen: int | None, context_length: int) -> int:
    if chosen is None:
        return min(_DEFAULT_MAX_LENGTH, context_length)
    max_length = check("max_length", chosen, Count)
    if not 2 <= max_length <= context_length:
        raise MercuryError(
            f"max_length must be from 2 to the model's context of {context_length}, got {chosen}"
        )
    return max_length


def _examples(rows: Any) -> list[Example]:
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
        raise MercuryError("rows must be a list of rows; put a single row into a list")
    examples = []
    for index, row in enumerate(rows):
        with errors_prefixed(f"rows[{index}]"):
            examples.append(example_of(_fields(row), Columns()))
    return [example for example in examples if example]  # As in a file, an empty text is skipped.


def _fields(row: Any) -> dict[str, Any]:
    """Return `row` as a line of a data file would hold it."""
    if isinstance(row, Mapping):
        return {str(name): _plain(value) for name, value in row.items()}
    row = _plain(row)
    if isinstance(row, str):
        return {"text": row}
    if not isinstance(row, list | tuple):
        raise MercuryError(f"expected text, a dict, messages or token ids, got {row!r:.40}")
    is_chat = any(isinstance(item, Mapping) for item in row)
    return {"messages" if is_chat else "input_ids": list(row)}


def _plain(value: Any) -> Any:
    """Return a tensor or a NumPy array as a list."""
    return value.tolist() if hasattr(value, "tolist") else value
