"""The option `template`: a reply in which some tokens are given, and the model fills the gaps."""

import numbers
from typing import Any

import numpy as np

from mercury.diffusion.config import DiffusionConfig
from mercury.engine.request import GAP, Request
from mercury.errors import MercuryError

Part = str | list[int] | int  # given text, given token ids, or the length of a gap

_SHAPE = "template is a list of texts, lists of token ids, and numbers of tokens to fill"


def check_template(template: Any) -> list[Part]:
    """Return the parts of a user's template as plain values, without the empty ones."""
    if not isinstance(template, list | tuple):
        raise MercuryError(f"{_SHAPE}; got {template!r:.40}")
    parts = [part for part in map(_plain_part, template) if part]
    if not any(isinstance(part, int) for part in parts):
        raise MercuryError(
            "template has no gap; a number in it stands for that many tokens to fill"
        )
    return parts


def has_text_after_a_gap(parts: list[Part]) -> bool:
    first_gap = next(index for index, part in enumerate(parts) if isinstance(part, int))
    return not all(isinstance(part, int) for part in parts[first_gap:])


def blind_gap_warning(request: Request, diffusion: DiffusionConfig) -> str | None:
    """Return a warning if a gap is filled before the model can see all that is given after it."""
    block_size = request.options.block_size
    if diffusion.objective.whole_sequence or block_size is None:
        return None
    start = len(request.prompt)
    offset = start - diffusion.first_block_start(start, block_size)
    is_gap = np.array(request.template) == GAP
    block = (offset + np.arange(len(is_gap))) // block_size
    if is_gap.all() or block[is_gap].min() >= block[~is_gap].max():
        return None
    return (
        f"this model fills a gap without seeing the template beyond that gap's block of"
        f" {block_size} tokens; a larger block_size shows it more, and a whole-sequence model"
        " sees all"
    )


def _plain_part(part: Any) -> Part:
    part = part.tolist() if hasattr(part, "tolist") else part
    if isinstance(part, str):
        return part
    if _is_count(part):
        return int(part)
    if isinstance(part, list | tuple) and all(map(_is_count, part)):
        return [int(token) for token in part]
    raise MercuryError(f"{_SHAPE}; one part is {part!r:.40}")


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0
