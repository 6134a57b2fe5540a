"""How surprised an autoregressive model of transformers' is by a text."""

import functools
import threading
from pathlib import Path
from typing import Any

import torch

from mercury.errors import MercuryError, first_line
from mercury.model.devices import choose_device

_CONTEXT = 1024  # at most, so that judges read alike


class Judge:
    def __init__(self, name: str, device: str) -> None:
        import transformers

        place = choose_device(device)
        if name.startswith((".", "/")) and not Path(name).is_dir():
            raise MercuryError(f"cannot load task.judge={name}: no such folder")
        try:
            options: dict[str, Any] = {"trust_remote_code": False}
            self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **options)
        except Exception as error:  # the hub client has no common base for its errors
            raise MercuryError(
                f"cannot load task.judge={name}: {first_line(error):.160}"
            ) from error
        if not self._encode("a"):  # what transformers makes of a folder without one
            raise MercuryError(f"task.judge={name} has no tokenizer")
        self._model.to(place, torch.float32).eval()
        self._context = min(getattr(self._model.config, "max_position_embeddings", 1024), _CONTEXT)
        self._turn = threading.Lock()  # one reading uses every core

    @torch.inference_mode()
    def read(self, prompt: str, text: str) -> tuple[list[int], list[float]]:
        """The tokens of `text` and their nats. Each sees at least half a context before it."""
        with self._turn:
            given, ids = self._encode(prompt), self._encode(text)
            start = self._tokenizer.bos_token_id
            tokens = [self._tokenizer.eos_token_id if start is None else start, *given, *ids]
            done, nats = 1 + len(given), list[float]()
            while done < len(tokens):
                first = max(done - self._context // 2, 0)
                seen = torch.tensor(
                    tokens[first : first + self._context], device=self._model.device
                )
                logits, wanted = self._model(seen[None]).logits[0], seen[done - first :]
                losses = torch.nn.functional.cross_entropy(
                    logits[done - first - 1 : -1], wanted, reduction="none"
                )
                done, nats = done + len(wanted), nats + losses.tolist()
        return ids, nats

    def _encode(self, text: str) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self._tokenizer.encode(text, **options)


judge_named = functools.lru_cache(1)(Judge)
