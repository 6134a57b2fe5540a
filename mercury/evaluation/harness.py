"""A model for EleutherAI's lm-evaluation-harness: generation, and likelihoods."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from mercury.api import load
from mercury.api.scoring import bound_of, document_of, require_bound, scoring_request
from mercury.engine.options import decoding_options
from mercury.engine.request import Request
from mercury.errors import MercuryError
from mercury.schema import Count, check, given
from mercury.text.chat import Chat

logger = logging.getLogger(__name__)

_REQUESTS_AT_ONCE = 1024
_DEFAULT_BATCH_SIZE = 32
_DEFAULT_MAX_TOKENS = 256


class _Pair(NamedTuple):
    """The token ids of a context, and of the continuation that is scored."""

    context: list[int]
    continuation: list[int]


class _Likelihood(NamedTuple):
    """What the harness wants to know of a continuation."""

    log_prob: float
    is_greedy: bool  # whether greedy decoding would have written it


@register_model("mercury")
class HarnessModel(LM):
    """Presents a checkpoint to the harness. It takes the options of `load` and of decoding.

    Likelihoods are exact if the model predicts the next token. Otherwise, or with `bound=True`,
    they are the diffusion bound over `noise_samples` draws of noise, and no continuation is
    reported as the greedy one.
    """

    def __init__(
        self,
        checkpoint: str,
        batch_size: int | str = _DEFAULT_BATCH_SIZE,
        bound: bool = False,
        noise_samples: int = 128,
        device: str = "auto",
        **options: Any,
    ) -> None:
        super().__init__()
        options.pop("trust_remote_code", None)  # The harness adds it, and we run no such code.
        max_batch_size = options.pop("max_batch_size", None)
        if str(batch_size).startswith("auto"):
            batch_size = max_batch_size or _DEFAULT_BATCH_SIZE
        self._decoding = {name: options.pop(name) for name in decoding_options() if name in options}
        self._lm = lm = load(
            checkpoint, device, block_size=self._decoding.get("block_size"), **options
        )
        if lm.tokenizer is None:
            raise MercuryError(f"{checkpoint} has no tokenizer; name one as tokenizer=")
        if bound:
            require_bound(lm.config)
        self._tokenizer = lm.tokenizer
        self._name = checkpoint
        self._uses_chat_template = False
        self._num_cut_prompts = 0
        size = int(batch_size) if str(batch_size).isdecimal() else batch_size
        self._batch_size = check("batch_size", size, Count)
        self._is_exact = lm.config.diffusion.predicts_next_token and not bound
        self._noise_samples = check("noise_samples", noise_samples, Count)

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        self._uses_chat_template = True
        variables = self._lm.options(**self._decoding).chat_template_kwargs
        return self._tokenizer.render_chat(Chat(chat_history, variables), add_generation_prompt)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """Return the reply to each request, whose `args` are a context and generation settings."""
        prepared = [self._request(n, *request.args) for n, request in enumerate(requests)]
        self._warn_of_cut_prompts(len(requests))
        return [generation.text for generation in self._lm.run(prepared, self._batch_size)]

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        """Return log p(continuation | context) for each request, and whether it is greedy."""
        pairs = [self._encode_pair(*request.args) for request in requests]
        self._warn_of_cut_prompts(len(requests))
        return [(found.log_prob, found.is_greedy) for found in self._likelihoods(pairs)]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Return the log-probability of each request's whole text.

        A long text is read in windows that predict disjoint tokens, with all the context that fits.
        """
        size = self._lm.config.model.context_length - 1
        totals = []
        for request in requests:
            ids = [self._tokenizer.start_id, *self._tokenizer.encode(request.args[0])]
            starts = range(1, len(ids), size)
            windows = [self._fitted(ids[:start], ids[start : start + size]) for start in starts]
            totals.append(sum(found.log_prob for found in self._likelihoods(windows)))
        return totals

    def _encode(self, text: str) -> list[int]:
        if self._uses_chat_template:
            return self._tokenizer.encode_rendered(text)
        return self._lm.encode(text, plain=True)

    def _request(self, number: int, context: str, settings: dict[str, Any]) -> Request:
        """Translate the harness's generation settings. This model's options win over them."""
        settings = dict(normalize_gen_kwargs(given(settings), _DEFAULT_MAX_TOKENS))
        temperature = settings.pop("temperature", 1.0)
        translated = {
            "stop": tuple(stop for stop in settings.pop("until") if stop),
            "max_tokens": settings.pop("max_gen_toks"),
            "temperature": temperature if settings.pop("do_sample") else 0.0,
            "top_p": 1.0,
        }
        if settings.get("num_beams") == 1:  # A task may give this setting of transformers.
            del settings["num_beams"]
        options = self._lm.options(**{**translated, **given(settings), **self._decoding})
        # Each request has a different seed, because the repeats of a prompt must differ.
        options = dataclasses.replace(options, seed=(options.seed or 0) + number)
        # The engine shortens a reply to the room that is left. Only a prompt that leaves none loses
        # its start, as it does in the harness's own models.
        ids, context_length = self._encode(context), self._lm.config.model.context_length
        if len(ids) >= context_length:
            self._num_cut_prompts += 1
            ids = ids[-(context_length - min(options.max_tokens, context_length // 2)) :]
        return self._lm.request(ids, options)

    def _encode_pair(self, context: str, continuation: str) -> _Pair:
        """Tokenise both together, as the harness does, so a space goes with the word after it."""
        context_ids = self._encode(context.rstrip())
        if context.strip():
            continuation_ids = self._encode(context + continuation)[len(context_ids) :]
        else:
            continuation_ids = self._tokenizer.encode(context + continuation)
        if len(context_ids) + len(continuation_ids) > self._lm.config.model.context_length:
            self._num_cut_prompts += 1
        return self._fitted(context_ids, continuation_ids)

    def _warn_of_cut_prompts(self, num_requests: int) -> None:
        if self._num_cut_prompts:
            logger.warning(
                f"warning: {self._num_cut_prompts} of {num_requests} prompts exceed the context of"
                f" {self._lm.config.model.context_length}, and were cut at their start"
            )
        self._num_cut_prompts = 0

    def _fitted(self, context: list[int], continuation: list[int]) -> _Pair:
        """Return `continuation` after as much of the context as fits."""
        limit = self._lm.config.model.context_length
        if len(continuation) >= limit:
            raise MercuryError(
                f"a continuation of {len(continuation)} tokens exceeds the context of {limit}"
            )
        return _Pair(context[len(continuation) - limit :], continuation)

    def _likelihoods(self, pairs: Sequence[_Pair]) -> list[_Likelihood]:
        lm, size = self._lm, self._batch_size
        found = dict.fromkeys(range(len(pairs)), _Likelihood(0.0, True))
        numbers = [number for number, pair in enumerate(pairs) if pair.continuation]
        if not self._is_exact:
            seed = self._decoding.get("seed") or 0
            for number in numbers:
                document = document_of(*pairs[number])
                bound = bound_of(lm.model, lm.config, document, self._noise_samples, seed, size)
                found[number] = _Likelihood(bound, False)
            return list(found.values())
        # The choices of a question are neighbours, so they share its keys in the prefix cache.
        for first in range(0, len(numbers), _REQUESTS_AT_ONCE):
            part = numbers[first : first + _REQUESTS_AT_ONCE]
            requests = [scoring_request(*pairs[number], None, top_logprobs=1) for number in part]
            for number, scored in zip(part, lm.run(requests, size), strict=True):
                entries = scored.logprobs or []
                is_greedy = all(x.token_id == x.top_logprobs[0].token_id for x in entries)
                found[number] = _Likelihood(sum(x.logprob for x in entries), is_greedy)
        return list(found.values())
