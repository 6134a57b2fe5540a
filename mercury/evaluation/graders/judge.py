"""The judge: a causal model from `transformers` that scores how likely a text is."""

import functools
import threading
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from mercury.errors import MercuryError, first_line
from mercury.model.devices import choose_device

# No judge reads more than this at once, so that judges with longer contexts score alike.
_MAX_CONTEXT = 1024


class Judge:
    """The model and tokenizer that `name`, a folder or a hub id, refers to, in float32."""

    def __init__(self, name: str, device_name: str) -> None:
        import transformers

        device = choose_device(device_name)
        if name.startswith((".", "/")) and not Path(name).is_dir():
            raise MercuryError(f"cannot load task.judge={name}: no such folder")
        try:
            options: dict[str, Any] = {"trust_remote_code": False}
            self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **options)
        except Exception as error:  # The hub client has no common base class for its errors.
            raise MercuryError(
                f"cannot load task.judge={name}: {first_line(error):.160}"
            ) from error
        # For a folder without a tokenizer, `transformers` makes one that encodes nothing.
        if not self._encode("a"):
            raise MercuryError(f"task.judge={name} has no tokenizer")
        self._model.to(device, torch.float32).eval()
        context = getattr(self._model.config, "max_position_embeddings", _MAX_CONTEXT)
        self._context = min(context, _MAX_CONTEXT)
        # Rows are graded on several threads, but one forward pass already uses every core.
        self._lock = threading.Lock()

    @torch.inference_mode()
    def score(self, prompt: str, text: str) -> tuple[list[int], list[float]]:
        """Return the judge's tokens of `text`, and the negative log-probability of each in nats.

        The text follows `prompt`. If the two exceed the context, they are read in overlapping
        windows, so that each token is predicted from at least half a context, or from all there is.
        """
        with self._lock:
            prompt_ids = self._encode(prompt)
            text_ids = self._encode(text)
            start_id = self._tokenizer.bos_token_id
            if start_id is None:
                start_id = self._tokenizer.eos_token_id
            tokens = [start_id, *prompt_ids, *text_ids]

            nats: list[float] = []
            next_to_score = 1 + len(prompt_ids)
            while next_to_score < len(tokens):
                start = max(next_to_score - self._context // 2, 0)
                window = torch.tensor(
                    tokens[start : start + self._context], device=self._model.device
                )
                logits = self._model(window[None]).logits[0]  # [window, vocab_size]
                offset = next_to_score - start
                targets = window[offset:]
                # Row t of the logits predicts token t + 1.
                nats += F.cross_entropy(logits[offset - 1 : -1], targets, reduction="none").tolist()
                next_to_score += len(targets)
        return text_ids, nats

    def _encode(self, text: str) -> list[int]:
        """Return the ids of plain text, in which the name of a special token is only text."""
        return self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )


@functools.lru_cache(maxsize=1)
def load_judge(name: str, device_name: str) -> Judge:
    """Return the judge. The last one is kept, so that every row and job uses the same copy."""
    return Judge(name, device_name)
