"""Record the log-probability of each token, under the prediction of the pass that wrote it.

It is the model's own, before any bias, penalty, temperature, filter or grammar. The clean stream
conditions it on the tokens to the left. The noisy stream conditions it on whatever was visible in
that pass, so a diffusion reply's values do not add up to its likelihood.
"""

import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.engine.decoding import SAMPLERS
from mercury.engine.decoding.base import NonFiniteLogitsError, Query, Result
from mercury.engine.sequence import TokenLogprob
from mercury.model.devices import on_device


def log_probabilities(result: Result, diffusion: DiffusionConfig) -> Tensor:
    """Return [N, vocabulary]. Call this before the result's tokens are written to the sequence."""
    query = result.query
    if diffusion.noise == "uniform" and SAMPLERS[query.sequence.options.sampler].uses_noisy_stream:
        process = diffusion.process(result.batch_prediction.head.vocab_size)
        return (result.posterior(process) * query.posterior_temperature).log_softmax(1)
    return result.logits().log_softmax(1)


def record_logprobs(query: Query, log_probs: Tensor) -> None:
    """Keep the entries of the positions that the decoder has just written."""
    sequence = query.sequence
    request = sequence.request
    rows = [row for row in range(len(query.positions)) if _is_written_from(query, row)]
    if not rows:
        return
    positions = query.positions[rows]
    log_probs = log_probs[rows]
    tokens = sequence.tokens[positions]
    values = log_probs.gather(1, on_device(tokens[:, None], log_probs.device))[:, 0]
    if torch.isnan(values).any():
        raise NonFiniteLogitsError
    top = log_probs.topk(min(sequence.options.logprobs or 0, log_probs.shape[1]))
    top_tokens, top_values = top.indices.tolist(), top.values.tolist()

    def entry(token: int, value: float, others: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
        text = request.token_text(token) if request.token_text else ""
        return TokenLogprob(text, token, value, others)

    written = zip(positions.tolist(), tokens.tolist(), values.tolist(), strict=True)
    for row, (position, token, value) in enumerate(written):
        if choices := list(request.choices.get(position - sequence.num_prompt_tokens, ())):
            top_tokens[row], top_values[row] = choices, log_probs[row, choices].tolist()
        others = tuple(map(entry, top_tokens[row], top_values[row]))
        sequence.logprobs[position] = entry(token, value, others)


def _is_written_from(query: Query, row: int) -> bool:
    """Several rows of a tree may have one position, and only that of the accepted path counts."""
    sequence, position = query.sequence, query.positions[row]
    is_new = sequence.unmasked_in_pass[position] == sequence.forward_passes
    if sequence.is_masked[position] or not is_new:
        return False
    before = sequence.tokens[query.positions[0] : position]
    return query.paths is None or query.paths[row] == tuple(before.tolist())
