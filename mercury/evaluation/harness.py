"""A model for EleutherAI's lm-evaluation-harness: generation, and likelihoods."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from mercury.api import load
from mercury.diffusion.config import ObjectiveConfig
from mercury.diffusion.layout import NO_TARGET, Document, Row, make_batch
from mercury.engine.options import decoding_options
from mercury.engine.request import Request
from mercury.errors import MercuryError
from mercury.evaluation.likelihood import row_losses
from mercury.schema import Count, check, given

_LOGITS = 2**26  # at a time


@register_model("mercury")
class HarnessModel(LM):
    """Takes the options of `load` and of decoding.

    Likelihoods are exact if the model has a causal stream. Else, or with `bound=True`, they are the
    diffusion bound over `noise_samples` draws, and no continuation is reported as the greedy one.
    """

    def __init__(
        self,
        checkpoint: str,
        batch_size: int | str = 32,
        bound: bool = False,
        noise_samples: int = 128,
        device: str = "auto",
        **options: Any,
    ) -> None:
        super().__init__()
        options.pop("max_batch_size", None)
        self._decoding = {name: options.pop(name) for name in decoding_options() if name in options}
        self._lm = lm = load(checkpoint, device, **options)
        if lm.tokenizer is None:
            raise MercuryError(f"{checkpoint} has no tokenizer; name one as tokenizer=")
        if bound and not lm.config.diffusion.denoises:
            raise MercuryError("bound=True needs a model trained with score entropy")
        self._tokenizer, self._name, self._templated = lm.tokenizer, checkpoint, False
        size = int(batch_size) if str(batch_size).isdecimal() else batch_size
        self._batch_size = check("batch_size", size, Count)
        self._exact = lm.config.diffusion.predicts_next_token and not bound
        self._draws = check("noise_samples", noise_samples, Count)

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        self._templated = True
        return self._tokenizer.render_chat(chat_history, add_generation_prompt)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        prepared = [self._request(n, *request.args) for n, request in enumerate(requests)]
        return [reply.text for reply in self._lm.run(prepared, self._batch_size)]

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return self._likelihoods([self._pair(*request.args) for request in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """In windows that predict disjoint tokens, each with all the context that fits."""
        size, sums = self._lm.config.model.context_length - 1, []
        for request in requests:
            ids = [self._tokenizer.start_id, *self._tokenizer.encode(request.args[0])]
            starts = range(1, len(ids), size)
            windows = [self._document(ids[:start], ids[start : start + size]) for start in starts]
            sums.append(sum(nats for nats, _ in self._likelihoods(windows)))
        return sums

    def _encode(self, text: str) -> list[int]:
        if self._templated:
            return self._tokenizer.encode_rendered(text)
        return self._lm.encode(text, plain=True)

    def _request(self, number: int, context: str, asked: dict[str, Any]) -> Request:
        asked = {"until": (), "max_gen_toks": None, **asked}
        sampled = asked.pop("do_sample", bool(asked.get("temperature")))
        temperature = asked.pop("temperature", 1.0)
        protocol = {
            "stop": tuple(filter(None, np.atleast_1d(asked.pop("until")).tolist())),
            "max_tokens": asked.pop("max_new_tokens", asked.pop("max_gen_toks")) or 256,
            "temperature": temperature if sampled else 0.0,
            "top_p": 1.0,
        }
        options = self._lm.options(**{**protocol, **given(asked), **self._decoding})
        # The repeats of a prompt must differ. A long one loses its start, as in lm-eval's models.
        options = dataclasses.replace(options, seed=(options.seed or 0) + number)
        room = max(self._lm.config.model.context_length - options.max_tokens, 1)
        return self._lm.request(self._encode(context)[-room:], options)

    def _pair(self, context: str, continuation: str) -> Document:
        """Tokenised together, as lm-eval does, so that a space goes with the word after it."""
        known = self._encode(context.rstrip())
        whole = self._encode(context + continuation) if context.strip() else None
        rest = (
            self._tokenizer.encode(context + continuation) if whole is None else whole[len(known) :]
        )
        return self._document(known, rest)

    def _document(self, known: list[int], rest: list[int]) -> Document:
        if len(rest) >= (context := self._lm.config.model.context_length):
            raise MercuryError(
                f"a continuation of {len(rest)} tokens exceeds the context of {context}"
            )
        tokens = np.array([*known, *rest][-context:])
        return Document(tokens, np.arange(len(tokens)) >= len(tokens) - len(rest), ends=False)

    @torch.no_grad()
    def _likelihoods(self, documents: Sequence[Document]) -> list[tuple[float, bool]]:
        if not self._exact:
            return [(self._bound(document), False) for document in documents]
        order = sorted(range(len(documents)), key=lambda n: len(documents[n].tokens))
        found: dict[int, tuple[float, bool]] = {}
        for start in range(0, len(order), self._batch_size):
            some = order[start : start + self._batch_size]
            found.update(zip(some, self._causal([documents[n] for n in some]), strict=True))
        return [found[n] for n in range(len(documents))]

    def _causal(self, documents: Sequence[Document]) -> list[tuple[float, bool]]:
        model, diffusion = self._lm.model, self._lm.config.diffusion
        causal = dataclasses.replace(diffusion, objective=ObjectiveConfig(0, 1))
        batch = make_batch([Row([one], [0]) for one in documents], causal).to(model.device)
        slots = (batch.next_token != NO_TARGET).flatten().nonzero()[:, 0]
        hidden, size = (
            model(batch.tokens, batch.layout, select=slots),
            _LOGITS // model.head.vocab_size,
        )
        chances, misses = [], []
        for rows, wanted in zip(
            hidden.split(size), batch.next_token.take(slots).split(size), strict=True
        ):
            logits = model.head.logits(rows).float()
            if diffusion.mask_token_id is not None:
                logits[:, diffusion.mask_token_id] = -torch.inf
            chances.append(logits.log_softmax(1).gather(1, wanted[:, None])[:, 0].double())
            misses.append((logits.argmax(1) != wanted).long())
        sums, wrong = (batch.row_sums(slots, torch.cat(x)).tolist() for x in (chances, misses))
        return [(total, not count) for total, count in zip(sums, wrong, strict=True)]

    def _bound(self, document: Document) -> float:
        """Every continuation gets the same draws, so their differences vary less."""
        diffusion = self._lm.config.diffusion
        batches = (
            make_batch([Row([document], [n]) for n in draws.tolist()], diffusion)
            for draws in torch.arange(self._draws).split(self._batch_size)
        )
        return -row_losses(self._lm.model, diffusion, batches).score_entropy.mean().item()
