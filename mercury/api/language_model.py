"""A loaded model, as `mercury.load` returns it."""

import collections
import dataclasses
import hashlib
import logging
import os
from collections import abc
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from mercury.api.logits import logits_of
from mercury.api.loss import loss_of
from mercury.api.outputs import Generation, Update, generation_of, updates_of
from mercury.api.prompts import Encoder, Prompt, is_many
from mercury.api.requests import RequestMaker
from mercury.api.scoring import bound_of, document_of, require_bound, require_room, scoring_request
from mercury.checkpoint.export import Export, new_folder, save_export
from mercury.diffusion.losses import DefaultLoss, Loss
from mercury.engine.drafting.state import DraftingState
from mercury.engine.engine import Engine, Observer
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.engine.options import Options
from mercury.engine.request import Request
from mercury.engine.resolve import resolve_options
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.kernels.native import unpacked
from mercury.schema import Count, Seed, check

logger = logging.getLogger(__name__)


class LanguageModel:
    """A backbone with its tokenizer and its decoding defaults.

    `generate`, `stream`, `score`, `logits`, `loss`, `save` and `model` are public. The rest serves
    the framework.
    """

    def __init__(self, export: Export, cache: CacheConfig | None = None) -> None:
        self.config = export.config
        self.model = export.model
        self.tokenizer = export.tokenizer
        self.cache = cache or CacheConfig()
        self.drafting = DraftingState(export.draft_model)
        self._requests = RequestMaker(self.tokenizer, self.config.model.vocab_size)
        self._last_warning: str | None = None  # A file of prompts would repeat it for each.

    def generate(
        self, prompt: Prompt | abc.Sequence[Prompt], *, batch_size: int = 32, **options: Any
    ) -> Any:
        """Return a `Generation`, or a list for a list of prompts. `seed` may then be a list.

        `options` are the fields of `mercury.engine.options.Options`, and `batch_size` is the most
        prompts that are decoded at once.
        """
        many = is_many(prompt)
        prompts: Any = prompt if many else [prompt]
        seeds = options.pop("seed", None)
        if not isinstance(seeds, list | tuple):
            seeds = [seeds] * len(prompts)
        if len(seeds) != len(prompts):
            raise MercuryError(f"seed has {len(seeds)} entries for {len(prompts)} prompts")
        chosen = self.options(**options)
        self.warn_of_unread_variables(chosen)
        requests = [
            self.request(one, chosen if seed is None else dataclasses.replace(chosen, seed=seed))
            for one, seed in zip(prompts, seeds, strict=True)
        ]
        results = list(self.run(requests, batch_size))
        return results if many else results[0]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Update]:
        """Yield an `Update` after each pass. Bad input raises here, not at the first update."""
        self.warn_of_unread_variables(self.options(**options))
        return self.follow(prompt, options)[1]

    def follow(
        self, prompt: Prompt, options: Mapping[str, Any]
    ) -> tuple[Sequence, Iterator[Update]]:
        """Return a prompt's sequence, and the updates that fill it as they are read."""
        if is_many(prompt):
            raise MercuryError("stream takes one prompt, not a list of prompts")
        engine = self.engine(1)
        sequence = engine.submit(self.request(prompt, self.options(**options)))
        return sequence, updates_of(sequence, engine)

    def score(
        self,
        prompt: Prompt,
        reply: str | abc.Sequence[int],
        *,
        bound: bool = False,
        noise_samples: int = 128,
        seed: int = 0,
    ) -> float:
        """Return the log-probability in nats that a reply to `prompt` begins with `reply`.

        It is exact if the model predicts the next token. Otherwise, or with `bound`, it is an
        estimate of the diffusion bound, from `noise_samples` draws of noise that `seed` fixes.
        """
        if check("bound", bound, bool):
            require_bound(self.config)
        samples, seed = check("noise_samples", noise_samples, Count), check("seed", seed, Seed)
        if is_many(prompt):
            raise MercuryError("score takes one prompt, not a list of prompts")
        prompt_ids, reply_ids = self.encode(prompt), self._encoder.reply(reply)
        require_room(self.config, prompt_ids, reply_ids)
        if not reply_ids:
            return 0.0
        if bound or not self.config.diffusion.predicts_next_token:
            document = document_of(prompt_ids, reply_ids)
            return bound_of(self.model, self.config, document, samples, seed)
        (scored,) = self.run([scoring_request(prompt_ids, reply_ids, None)], 1)
        return sum(entry.logprob for entry in scored.logprobs or ())

    def logits(self, token_ids: Any, sigma: float | Tensor | None = None) -> Tensor:
        """Return [B, T, vocabulary] for `token_ids` [B, T] or [T].

        A model with a clean stream is read causally, or block-causally if it was trained so, and
        through the quantised cache if there is one. A whole-sequence model is read at noise level
        `sigma` (one, or one per row), and gives log-scores if it learnt free ones.
        """
        tokens = torch.atleast_2d(self._encoder.ids(token_ids)).to(self.model.device)
        return logits_of(self.model, self.config.diffusion, self.cache.kv_cache, tokens, sigma)

    def loss(
        self,
        rows: abc.Iterable[Any],
        *,
        seed: int | None = None,
        loss: str | Loss = DefaultLoss.name,
        max_length: int | None = None,
        **loss_options: Any,
    ) -> Tensor:
        """Return the training loss per target token on `rows`, as a scalar with a gradient.

        A row is a text, a list of messages, a list of token ids, or a dict in any shape that a data
        file may have. Texts are packed to `max_length`. `seed` fixes the noise. `loss` is an
        instance of `Loss`, or a registered name whose options are the remaining keywords.
        """
        return loss_of(
            self.model,
            self.config,
            self.tokenizer,
            rows,
            seed=seed,
            loss=loss,
            max_length=max_length,
            **loss_options,
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Export the present weights, in their `dtype` and `quantize`, to a new folder."""
        save_export(self.export(), new_folder(folder))

    def export(self, **changes: Any) -> Export:
        """Return the parts of this model, with `changes` to its config."""
        config = dataclasses.replace(self.config, **changes)
        return Export(config, self.model, self.tokenizer, self.drafting.draft_model)

    def options(self, **chosen: Any) -> Options:
        """Return the decoding options that are `chosen`, over this checkpoint's defaults."""
        config, fills_in = self.config, self.config.fill_in is not None
        kv_cache = self.cache.kv_cache
        return resolve_options(config.diffusion, config.defaults, chosen, kv_cache, fills_in)

    def warn_of_unread_variables(self, options: Options) -> None:
        """Name each of `chat_template_kwargs` that the template lacks, since it may be misspelt.

        A server does not call this. Its clients send the same variables to every model.
        """
        for name in options.chat_template_kwargs or ():
            if self.tokenizer is not None and not self.tokenizer.template.mentions(name):
                logger.warning("warning: the chat template does not read %r", name)

    def prefer(self, chosen: Mapping[str, Any]) -> None:
        """Make these options the defaults. They are refused as `generate` would refuse them."""
        self.options(**chosen)
        self.config = dataclasses.replace(self.config, tuned={**self.config.tuned, **chosen})

    def limits_replies(self, chosen: Mapping[str, Any]) -> bool:
        """Return whether a chat's reply ends at `max_tokens`, and not only with the context.

        It does if anyone has set that option. A whole-sequence model always needs a limit, since
        each of its passes reads all the positions that the reply may fill.
        """
        is_set = any(x.get("max_tokens") is not None for x in (chosen, self.config.defaults))
        is_set |= chosen.get("template") is not None
        return is_set or self.config.diffusion.objective.whole_sequence

    def engine(
        self, batch_size: int, observer: Observer | None = None, prefill_tokens: int | None = None
    ) -> Engine:
        """Return a new engine, with an empty KV cache of its own."""
        size, diffusion = check("batch_size", batch_size, Count), self.config.diffusion
        return Engine(
            self.model, diffusion, self.cache, size, observer, self.drafting, prefill_tokens
        )

    def fingerprint(self) -> str:
        """Return a SHA-256 of the model's tensors."""
        digest = hashlib.sha256()
        for tensor in self.model.state_dict().values():
            digest.update(unpacked(tensor).cpu().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def encode(self, prompt: Prompt, plain: bool = False) -> list[int]:
        """Return a prompt's token ids. With `plain`, text is not wrapped in a chat."""
        return self._encoder.prompt(prompt, plain)

    def request(self, prompt: Prompt, options: Options, plain: bool = False) -> Request:
        """Tokenise a prompt, and return what the engine needs to answer it."""
        request = self._requests.make(self.config, prompt, options, plain)
        if request.warning and request.warning != self._last_warning:
            self._last_warning = request.warning
            logger.warning("warning: %s", request.warning)
        return request

    def run(self, requests: abc.Sequence[Request], batch_size: int) -> Iterator[Generation]:
        """Yield the generations in order, each as soon as it and those before it are finished."""
        engine = self.engine(batch_size)
        # All are submitted first, so that one that cannot fit is refused before any work is done.
        unread = collections.deque(engine.submit(request) for request in requests)
        for _ in engine.drain():
            while unread and unread[0].finish_reason:
                yield generation_of(unread.popleft())

    def warm_up(self, options: Options) -> None:
        """Build and check the kernels, compile any schema, and measure what drafting costs."""
        if options.offers_tools:
            self.request([{"role": "user", "content": "?"}], options)
        short = dataclasses.replace(options, max_tokens=2, suffix=None, template=None)
        short = dataclasses.replace(short, tools=None, tool_choice="auto")
        list(self.run([self.request([0], short)], 1))

    @property
    def _encoder(self) -> Encoder:
        variables = self.config.defaults.get("chat_template_kwargs")
        return Encoder(self.config, self.tokenizer, variables)
