"""A loaded model."""

import dataclasses
import functools
import hashlib
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mercury.api.outputs import Generation, Update, generation_of, update_of
from mercury.cache.attention import CachedAttention
from mercury.cache.tables import CacheConfig, Feed, KVCache, Table
from mercury.checkpoint.export import Export, new_folder, save_export
from mercury.errors import MercuryError, first_line
from mercury.model.attention import Layout
from mercury.sampling.engine import Engine
from mercury.sampling.options import Options, resolve_options
from mercury.sampling.reply import Reply, Request
from mercury.schema import ByteSize, Count, NonNegative, check
from mercury.text.json_format import Grammars
from mercury.text.tokenizer import Message, Tokenizer, check_messages

Prompt = str | Sequence[Message] | Sequence[int]


class LanguageModel:
    """`generate`, `stream`, `logits` and `save` are public; the rest serves the framework."""

    def __init__(self, export: Export, cache: CacheConfig | None = None) -> None:
        self.card, self.model, self.tokenizer = export.card, export.model, export.tokenizer
        self.cache = cache or CacheConfig()

    def generate(
        self, prompt: Prompt | Sequence[Prompt], *, batch_size: int = 32, **options: Any
    ) -> Any:
        """A `Generation` for one prompt, or a list for a list. `seed` may be a list to match."""
        many = _is_many(prompt)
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

    def follow(self, prompt: Prompt, options: Mapping[str, Any]) -> tuple[Reply, Iterator[Update]]:
        if _is_many(prompt):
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

    @torch.no_grad()
    def logits(self, token_ids: Any, sigma: float | Tensor | None = None) -> Tensor:
        """[B, T, V] for `token_ids` [B, T] or [T].

        A model with a clean stream is read causally, or block-causally if it was trained so, and
        through the compressed cache if there is one. A whole-sequence model is read at noise level
        `sigma` (one, or one per row), and gives log-scores if it learnt free ones.
        """
        tokens = torch.atleast_2d(self._ids(token_ids)).to(self.model.head.device)
        diffusion, config = self.card.diffusion, self.model.config
        if tokens.ndim != 2 or tokens.shape[1] > config.context_length:
            raise MercuryError(f"token_ids must be [B, T] with T at most {config.context_length}")
        causal = not diffusion.objective.whole_sequence
        timed = config.time_conditioning and not config.time_is_zero
        scores = not causal and diffusion.objective.scores == "free"
        if sigma is None and not causal and (scores or timed):
            raise MercuryError("this model's output depends on the noise level: give sigma")
        levels = torch.as_tensor(0.0 if sigma is None else sigma).reshape(-1, 1).double()
        if len(levels) not in (1, len(tokens)):
            raise MercuryError(f"sigma has {len(levels)} entries for {len(tokens)} rows")
        check("sigma", levels.min().item(), NonNegative)
        levels = levels.to(tokens.device).expand(tokens.shape)
        if causal and self.cache.kv_cache != "full":
            return torch.cat([self._through_cache(row) for row in tokens]) @ self.model.head.T
        position = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape)
        block = position - position % diffusion.clean_block_size
        clean = torch.full_like(tokens, causal, dtype=torch.bool)
        layout = Layout(torch.zeros_like(tokens), position, block * causal, clean)
        logits = self.model(tokens, layout, levels) @ self.model.head.T
        if scores:
            return diffusion.process(config.vocab_size).log_score(logits, tokens, levels)
        return logits

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Export the model as it was loaded, in its `dtype` and `quantize`, to a new folder."""
        save_export(Export(self.card, self.model, self.tokenizer), new_folder(folder))

    def options(self, **chosen: Any) -> Options:
        card, kv_cache = self.card, self.cache.kv_cache
        return resolve_options(card.diffusion, card.defaults, chosen, kv_cache, bool(card.fill_in))

    def prefer(self, chosen: Mapping[str, Any]) -> None:
        """Make these options the defaults, if they take effect."""
        self.options(**chosen)
        self.card = dataclasses.replace(self.card, tuned={**self.card.tuned, **chosen})

    def engine(self, batch_size: int) -> Engine:
        size = check("batch_size", batch_size, Count)
        return Engine(self.model, self.card.diffusion, self.cache, size)

    def fingerprint(self) -> str:
        """Of the tensors as they were loaded."""
        digest = hashlib.sha256()
        for tensor in self.model.state_dict().values():
            digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def request(self, prompt: Prompt, options: Options, plain: bool = False) -> Request:
        """A `plain` text is continued, even by a model that would take it for a user's turn."""
        # Decoded text has no special tokens, so those are looked for by id.
        specials = (self._text_tokenizer().special_id(stop) for stop in options.stop)
        suffix = self._encode_plain(options.suffix)
        if self.card.fill_in and options.suffix is not None:
            ids, suffix = self._encode_gap(prompt, suffix), []
        else:
            ids = self.encode(prompt, plain)
        request = Request(
            ids,
            options,
            suffix,
            (*self.card.end_token_ids, *(token for token in specials if token is not None)),
            None if self.tokenizer is None else self.tokenizer.decode,
            self._grammars.start(options.response_format) if options.response_format else None,
        )
        request.room(self.model.config.context_length)  # refused now, before any work is done
        return request

    def run(self, requests: Sequence[Request], batch_size: int) -> Iterator[Generation]:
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
        return Grammars(self._text_tokenizer(), self.model.config.vocab_size)

    def _through_cache(self, tokens: Tensor) -> Tensor:
        unlimited = CacheConfig(self.cache.kv_cache, ByteSize(2**52))
        cache = KVCache(self.model.config, unlimited, tokens.device, self.model.head.dtype)
        block = self.card.diffusion.clean_block_size
        span = cache.reserve(Table(), Feed(tokens.cpu().numpy(), len(tokens), False, block))
        assert span is not None
        cache.place()
        attend = CachedAttention(cache, [span])
        return self.model(tokens[None], attend.layout, attend=attend)

    def encode(self, prompt: Any, plain: bool = False) -> list[int]:
        if isinstance(prompt, str):
            if self.card.chat and not plain:
                return self._text_tokenizer().encode_chat([{"role": "user", "content": prompt}])
            ids = self._text_tokenizer().encode(prompt)
            return [self._text_tokenizer().start_id] * (self.card.start_token or not ids) + ids
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self._text_tokenizer().encode_chat(check_messages(prompt))
        tensor = self._ids(prompt)
        if tensor.ndim != 1:
            raise MercuryError("a prompt is text, a list of chat messages or a list of token ids")
        return tensor.tolist()

    def _encode_gap(self, prefix: Any, suffix: list[int]) -> list[int]:
        assert self.card.fill_in is not None
        if not isinstance(prefix, str) and len(prefix) and isinstance(prefix[0], Mapping):
            raise MercuryError("suffix goes with the text before a gap, and not with chat messages")
        start = [self._text_tokenizer().start_id] * self.card.start_token
        return start + self.card.fill_in.prompt(self._encode_plain(prefix), suffix)

    def _encode_plain(self, part: object) -> list[int]:
        if isinstance(part, str):
            return self._text_tokenizer().encode(part) if part else []
        return [] if part is None else self._ids(part).flatten().tolist()

    def _ids(self, values: Any) -> Tensor:
        try:
            ids = torch.as_tensor(values)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise MercuryError(f"expected token ids: {first_line(error)}") from error
        size = self.model.config.vocab_size
        if not ids.numel() or ids.is_floating_point() or ids.min() < 0 or ids.max() >= size:
            raise MercuryError(f"token ids must be one or more whole numbers in [0, {size})")
        return ids.long()

    def _text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise MercuryError(
                "text needs a tokenizer, and this model has none; name one as tokenizer="
            )
        return self.tokenizer


def _is_many(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return not prompt or not isinstance(prompt[0], Mapping | numbers.Number)
    return getattr(prompt, "ndim", 1) == 2
