"""Text to ids and back, on any Hugging Face tokenizer.

A special token's spelling in a user's text stays text: only a chat template or the framework puts
special ids into a sequence.
"""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from mercury.errors import MercuryError, first_line

Message = Mapping[str, str]

# For tokenizers that bring no template. It needs no token that they might lack.
_PLAIN_TEMPLATE = (
    "{{ bos_token or eos_token }}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
_GUARD = "\ufdd0\ufdd1\ufdd0"  # Unicode non-characters, which no text is meant to hold


class Tokenizer:
    def __init__(self, backend: Any) -> None:
        if backend.eos_token_id is None:
            raise MercuryError(f"tokenizer '{backend.name_or_path}' has no end token (eos_token)")
        self.has_template = bool(backend.chat_template)  # as it came
        backend.chat_template = backend.chat_template or _PLAIN_TEMPLATE
        self._backend = backend
        self.end_id: int = backend.eos_token_id
        self.start_id: int = self.end_id if backend.bos_token_id is None else backend.bos_token_id
        self.mask_id: int | None = backend.mask_token_id
        specials = [str(token) for token in backend.added_tokens_decoder.values() if token.special]
        longest_first = sorted({*specials, backend.eos_token}, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @classmethod
    def load(cls, folder_or_hub_id: str | Path, fetch: bool = True) -> "Tokenizer":
        name = str(folder_or_hub_id)
        try:
            backend = _from_pretrained(name, trust_remote_code=False, local_files_only=not fetch)
        except Exception as error:  # the Rust parser raises plain Exception
            raise MercuryError(f"cannot load tokenizer '{name}': {first_line(error)}") from error
        return cls(backend)

    @property
    def adds_start(self) -> bool:
        """Whether transformers would put the start token before a text."""
        return self._backend.encode("a")[0] == self.start_id

    @property
    def end_ids(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys((self.end_id, self.turn_end_id)))

    def special_id(self, spelling: str) -> int | None:
        special = self._special.fullmatch(spelling)
        return self._backend.convert_tokens_to_ids(spelling) if special else None

    @functools.cached_property
    def turn_end_id(self) -> int:
        """The special token with which the chat template ends an answer, or else `end_id`."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _GUARD}]
        try:
            text = self._backend.apply_chat_template(chat, tokenize=False)
        except TemplateError:
            return self.end_id
        match = self._special.match(text.rpartition(_GUARD)[2].lstrip())
        return self._backend.convert_tokens_to_ids(match[0]) if match else self.end_id

    def save(self, folder: Path) -> None:
        self._backend.save_pretrained(folder)

    def __len__(self) -> int:
        return max(self._backend.get_vocab().values()) + 1

    def rules(self) -> str | None:
        """What `tokenizer.json` would hold. A tokenizer that is written in Python has none."""
        rules = getattr(self._backend, "backend_tokenizer", None)
        return rules.to_str() if rules else None

    def fingerprint(self) -> str:
        """Changes whenever the ids of some text or chat would."""
        state = self.rules() or sorted(self._backend.get_vocab().items())
        identity = state, self._backend.chat_template, self.start_id, self.end_id
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        return self._encode(text, specials_are_text=True)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The prompt after which the assistant answers `messages`."""
        return self.encode_rendered(self.render_chat(messages))

    def render_chat(self, messages: Sequence[Message], answered: bool = True) -> str:
        """For `encode_rendered`. Unless it is to be `answered`, its last turn is left open."""
        guarded = [{**m, "content": self._special.sub(_guard, m["content"])} for m in messages]
        try:
            return self._backend.apply_chat_template(
                guarded,
                tokenize=False,
                add_generation_prompt=answered,
                continue_final_message=not answered,
            )
        except TemplateError as error:
            raise MercuryError(f"the chat template refused: {first_line(error)}") from error

    def encode_rendered(self, text: str) -> list[int]:
        if _GUARD not in text:
            return self._encode(text, specials_are_text=False)
        ids = []
        for index, piece in enumerate(self._special.split(text)):  # odd pieces are the template's
            ids += self._encode(piece.replace(_GUARD, ""), specials_are_text=index % 2 == 0)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Further ids change nothing of the text but a U+FFFD at its end."""
        text = self._decode(ids)
        return self._decode(self._mended(ids)) if "\ufffd" in text and self._bytes else text

    def _decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    @functools.cached_property
    def _bytes(self) -> dict[int, int]:
        """The byte of each id, in order, if it has SentencePiece's tokens for bytes."""
        ids = self._backend.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(256)])
        return dict(zip(ids, range(256), strict=True)) if len(set(ids)) == 256 else {}

    def _mended(self, ids: Sequence[int]) -> list[int]:
        """For one bad byte, such a decoder gives up every character in its run of bytes."""
        mended, by_byte = list[int](), list(self._bytes)
        for of_bytes, run in itertools.groupby(ids, self._bytes.__contains__):
            if of_bytes:
                text = bytes(self._bytes[token] for token in run).decode(errors="replace")
                mended += [by_byte[byte] for byte in text.encode()]
            else:
                mended += run
        return mended

    def spelling(self, token: int) -> str:
        return self._backend.decode([token], clean_up_tokenization_spaces=False)

    def _encode(self, text: str, specials_are_text: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise MercuryError(f"the text is not valid Unicode: {error.reason}") from error
        return self._backend.encode(
            text, add_special_tokens=False, split_special_tokens=specials_are_text, verbose=False
        )


def _from_pretrained(name: str, **options: Any) -> Any:
    import transformers

    settings = Path(name, "tokenizer_config.json")
    if not settings.exists():
        return transformers.AutoTokenizer.from_pretrained(name, **options)
    if "auto_map" not in json.loads(settings.read_bytes()):
        # The folder's config.json may be one that transformers has no reason to understand.
        config = transformers.PreTrainedConfig()
        return transformers.AutoTokenizer.from_pretrained(name, config=config, **options)
    # Its own class is remote code. Dream and SDAR, which descend from Qwen2, ship no rules either.
    has_rules = Path(name, "tokenizer.json").exists()
    if not (has_rules or Path(name, "merges.txt").exists()):
        raise MercuryError("it needs remote code, and has no tokenizer.json")
    plain = transformers.PreTrainedTokenizerFast if has_rules else transformers.Qwen2Tokenizer
    backend = plain.from_pretrained(name, **options)
    backend.init_kwargs.pop("auto_map", None)
    return backend


def _guard(spelling: re.Match[str]) -> str:
    return spelling[0][0] + _GUARD + spelling[0][1:]


def check_messages(messages: Any) -> list[Message]:
    """`messages` as a chat, or an error that says what is wrong with it."""
    if not isinstance(messages, list | tuple) or not messages:
        raise MercuryError("messages must be a list with at least one message")
    for message in messages:
        fields = message if isinstance(message, Mapping) else {}
        if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
            raise MercuryError(f"a message needs text in 'role' and 'content', got {message!r:.80}")
    return [{"role": message["role"], "content": message["content"]} for message in messages]
