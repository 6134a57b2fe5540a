"""A given reply's log-probability: exact from the clean stream, or bounded by the noisy one."""

from collections.abc import Sequence

import numpy as np

from mercury.checkpoint.config import CheckpointConfig
from mercury.diffusion.layout import Document, Row
from mercury.diffusion.likelihood import Draws, likelihoods
from mercury.engine.options import Options
from mercury.engine.request import PromptTooLongError, Request
from mercury.errors import MercuryError
from mercury.model.transformer import Transformer
from mercury.text.tokenizer import Tokenizer

_DRAWS_PER_PASS = 32


def require_bound(config: CheckpointConfig) -> None:
    """Refuse `bound=True` for a model that has no noisy stream."""
    if not config.diffusion.denoises:
        raise MercuryError("bound=True needs a model trained with score entropy")


def require_room(config: CheckpointConfig, prompt: Sequence[int], reply: Sequence[int]) -> None:
    """Refuse a prompt and a reply that do not fit in the model's context together."""
    length, context_length = len(prompt) + len(reply), config.model.context_length
    if length > context_length:
        raise PromptTooLongError(
            f"the prompt and the reply have {length} tokens, and the context is {context_length}"
        )


def scoring_request(
    prompt: Sequence[int], reply: Sequence[int], tokenizer: Tokenizer | None, top_logprobs: int = 0
) -> Request:
    """Return the request whose `Generation` is `reply`, with its exact log-probabilities."""
    options = Options(
        "autoregressive", temperature=0, max_tokens=len(reply), block_size=1, logprobs=top_logprobs
    )
    token_text = None if tokenizer is None else tokenizer.token_text
    return Request(prompt, options, token_text=token_text, scored=reply)


def bound_of(
    model: Transformer,
    config: CheckpointConfig,
    document: Document,
    noise_samples: int,
    seed: int = 0,
    batch_size: int = _DRAWS_PER_PASS,
) -> float:
    """Estimate the lower bound on the log-probability of the document's targets.

    With one `seed`, every document gets the same draws of noise, so their differences vary less.
    """
    # `Draws.of` makes several independent sets of draws. One set shares some random numbers, so a
    # larger set alone would not bring the error to zero.
    rows, draws = [Row([document], seed=[seed])], Draws.of(noise_samples, num_rows=1)
    return -likelihoods(model, config.diffusion, rows, draws, batch_size).bound.item()


def document_of(prompt: Sequence[int], reply: Sequence[int]) -> Document:
    """Return the document whose targets are `reply`, with no end token after it."""
    tokens = np.array([*prompt, *reply])
    return Document(tokens, np.arange(len(tokens)) >= len(prompt), ends=False)
