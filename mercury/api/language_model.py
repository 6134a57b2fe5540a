"""A loaded model."""

import dataclasses
import functools
import hashlib
import os
from collections import abc
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from mercury.api.logits import logits_of
from mercury.api.outputs import Generation, Update, generation_of, update_of
from mercury.api.prompts import Encoder, Prompt, is_many
from mercury.checkpoint.export import Export, new_folder, save_export
from mercury.engine.engine import Engine
from mercury.engine.kv_cache.block_manager import CacheConfig
from mercury.engine.options import Options
from mercury.engine.request import Request
from mercury.engine.resolve import resolve_options
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.kernels.native import unpacked
from mercury.schema import Count, check
from mercury.text.grammar import Grammars


class LanguageModel:
    """`generate`, `stream`, `logits` and `save` are public; the rest serves the framework."""

    def __init__(self, export: Export, cache: CacheConfig | None = None) -> None:
        self.config, self.model, self.tokenizer = export.config, export.model, export.tokenizer
        self.cache = cache or CacheConfig()

    def generate(
        self, prompt: Prompt | abc.Sequence[Prompt], *, batch_size: int = 32, **options: Any
    ) -> Any:
        """A `Generation` for one prompt, or a list for a list. `seed` may be a list to match."""
        many = is_many(prompt)
        prompts: Any = prompt if many else [prompt]
        seeds = options.pop("seed", None)
        if not isinstance(seeds, list | tuple):
            seeds = [seeds] * len(prompts)
        if len(seeds) != len(prompts):
            raise MercuryError(f"seed has {len(seeds)} entries for {len(prompts)} prompts")
        chosen = self.options(**options)
        requests = [
            self.request(one, dataclasses.replace(chosen, seed=seed))
            for one, seed in zip(prompts, seeds, strict=True)
        ]
        results = list(self.run(requests, batch_size))
        return results if many else results[0]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Update]:
        """One `Update` per forward pass. Bad input raises here, not at the first update."""
        return self.follow(prompt, options)[1]

    def follow(
        self, prompt: Prompt, options: Mapping[str, Any]
    ) -> tuple[Sequence, Iterator[Update]]:
        if is_many(prompt):
            raise MercuryError("stream takes one prompt, not a list of prompts")
        engine = self.engine(1)
        reply = engine.submit(self.request(prompt, self.options(**options)))

        def updates() -> Iterator[Update]:
            shown = ""
            while engine.step():
                update = update_of(reply, shown)
                shown = update.text
                yield update

        return reply, updates()

    def logits(self, token_ids: Any, sigma: float | Tensor | None = None) -> Tensor:
        """[B, T, V] for `token_ids` [B, T] or [T].

        A model with a clean stream is read causally, or block-causally if it was trained so, and
        through the compressed cache if there is one. A whole-sequence model is read at noise level
        `sigma` (one, or one per row), and gives log-scores if it learnt free ones.
        """
        tokens = torch.atleast_2d(self._encoder.ids(token_ids)).to(self.model.device)
        return logits_of(self.model, self.config.diffusion, self.cache.kv_cache, tokens, sigma)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Export the model as it was loaded, in its `dtype` and `quantize`, to a new folder."""
        save_export(Export(self.config, self.model, self.tokenizer), new_folder(folder))

    def options(self, **chosen: Any) -> Options:
        card, kv_cache = self.config, self.cache.kv_cache
        return resolve_options(card.diffusion, card.defaults, chosen, kv_cache, bool(card.fill_in))

    def prefer(self, chosen: Mapping[str, Any]) -> None:
        """Make these options the defaults, if they take effect."""
        self.options(**chosen)
        self.config = dataclasses.replace(self.config, tuned={**self.config.tuned, **chosen})

    def engine(self, batch_size: int) -> Engine:
        size = check("batch_size", batch_size, Count)
        return Engine(self.model, self.config.diffusion, self.cache, size)

    def fingerprint(self) -> str:
        """Of the tensors as they were loaded."""
        digest = hashlib.sha256()
        for tensor in self.model.state_dict().values():
            digest.update(unpacked(tensor).cpu().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def encode(self, prompt: Prompt, plain: bool = False) -> list[int]:
        return self._encoder.prompt(prompt, plain)

    def request(self, prompt: Prompt, options: Options, plain: bool = False) -> Request:
        encoder = self._encoder
        # Decoded text has no special tokens, so those are looked for by id.
        specials = (encoder.text().special_id(stop) for stop in options.stop)
        ids, suffix = encoder.around(prompt, options.suffix, plain)
        request = Request(
            ids,
            options,
            suffix,
            (*self.config.end_token_ids, *(token for token in specials if token is not None)),
            None if self.tokenizer is None else self.tokenizer.decode,
            self._grammars.start(options.response_format) if options.response_format else None,
        )
        request.room(self.model.config.context_length)  # refused now, before any work is done
        return request

    def run(self, requests: abc.Sequence[Request], batch_size: int) -> Iterator[Generation]:
        """The generations in order, each as soon as it and those before it are finished."""
        engine = self.engine(batch_size)
        for reply in [engine.submit(request) for request in requests]:
            while reply.finish_reason is None:
                engine.step()
            yield generation_of(reply)

    def warm_up(self, options: Options) -> None:
        """Build and check the kernels, and compile any schema."""
        list(
            self.run(
                [self.request([0], dataclasses.replace(options, max_tokens=2, suffix=None))], 1
            )
        )

    @functools.cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._encoder.text(), self.model.config.vocab_size)

    @property
    def _encoder(self) -> Encoder:
        return Encoder(self.config, self.tokenizer)
