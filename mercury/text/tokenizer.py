"""Text to token ids and back, with any Hugging Face tokenizer.

If a user's text spells out a special token, that spelling is encoded as ordinary text. Only a chat
template or Mercury itself puts the id of a special token into a sequence.
"""

import copy
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mercury.errors import MercuryError, first_line
from mercury.text import reasoning
from mercury.text.chat import DEFAULT_TEMPLATE, ESCAPE, ChatTemplate, Message

_REPLACEMENT_CHARACTER = "\ufffd"
_CONTEXT_TOKENS = 16  # A reply is decoded after this many of its prompt's tokens.
_TOKENIZER_FILES = ["*token*", "vocab.*", "merges.txt", "*.model", "*.jinja", "config.json"]


class Tokenizer:
    """A tokenizer of the transformers library (the `backend`), with its chat template.

    Attributes:
        end_id: The id of the end token (`eos_token`).
        start_id: The id of the start token (`bos_token`), or `end_id` if there is none.
        mask_id: The id of the mask token, or None.
        template: The chat template.
        has_template: Whether the backend came with a chat template. If not, it gets a default one.
    """

    def __init__(self, backend: Any) -> None:
        if backend.eos_token_id is None:
            raise MercuryError(f"tokenizer '{backend.name_or_path}' has no end token (eos_token)")
        self.has_template = bool(backend.chat_template)
        if not self.has_template:
            backend.chat_template = DEFAULT_TEMPLATE
        self.end_id: int = backend.eos_token_id
        self.start_id: int = self.end_id if backend.bos_token_id is None else backend.bos_token_id
        self.mask_id: int | None = backend.mask_token_id
        self._backend = backend
        self._token_texts: dict[int, str] = {}
        self._hidden_ids: dict[frozenset[str], set[int] | None] = {}
        self._special_tokens = _special_token_pattern(backend)
        self.template = ChatTemplate(backend, self._special_tokens)
        # The backend stores the options of its last call in itself. This call sets them for good,
        # so that threads can share it.
        self._encode("", specials_are_text=False)

    @classmethod
    def load(cls, folder_or_hub_id: str | Path, fetch: bool = True) -> "Tokenizer":
        """Load a tokenizer, and run no remote code. Without `fetch`, nothing is downloaded."""
        name = str(folder_or_hub_id)
        try:
            backend = _load_backend(name if Path(name).exists() else _download(name, fetch))
        except Exception as error:  # The Rust parser raises a plain Exception.
            raise MercuryError(f"cannot load tokenizer '{name}': {first_line(error)}") from error
        return cls(backend)

    def save(self, folder: Path) -> None:
        """Write `tokenizer.json` and its companion files into `folder`."""
        self._backend.save_pretrained(folder)

    def save_for_transformers(self, folder: Path, adds_start: bool, is_chat: bool) -> None:
        """Save it with what an export's config says, which other programs ask of the tokenizer."""
        backend = copy.deepcopy(self._backend)
        if adds_start and backend.bos_token and backend.encode("")[:1] != [self.start_id]:
            backend.add_bos_token = True
        if not is_chat:
            backend.chat_template = None
        backend.save_pretrained(folder)

    def __len__(self) -> int:
        """Return one more than the greatest id, since a vocabulary may have gaps."""
        return max(self._backend.get_vocab().values()) + 1

    def to_json(self) -> str | None:
        """Return the content of `tokenizer.json`, or None for a tokenizer written in Python."""
        rust_tokenizer = getattr(self._backend, "backend_tokenizer", None)
        return rust_tokenizer.to_str() if rust_tokenizer else None

    def fingerprint(self) -> str:
        """Return a hash that changes whenever the ids of some text or chat would."""
        definition = self.to_json() or sorted(self._backend.get_vocab().items())
        identity = (definition, self._backend.chat_template, self.start_id, self.end_id)
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    def has_same_tokens(self, other: "Tokenizer") -> bool:
        """Return whether every id that both tokenizers have stands for the same token in both."""
        ours, theirs = ({i: x for x, i in y._backend.get_vocab().items()} for y in (self, other))
        return all(theirs.get(index, token) == token for index, token in ours.items())

    @property
    def adds_start(self) -> bool:
        """Whether transformers would put the start token before a text."""
        return self._backend.encode("a")[0] == self.start_id

    @functools.cached_property
    def turn_end_id(self) -> int:
        """The special token with which the chat template ends a reply, or else `end_id`."""
        token = self.template.turn_end_token()
        return self.end_id if token is None else self._backend.convert_tokens_to_ids(token)

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The distinct ids that end a reply."""
        if self.turn_end_id == self.end_id:
            return (self.end_id,)
        return (self.end_id, self.turn_end_id)

    def special_id(self, spelling: str) -> int | None:
        """Return the id of the special token with this spelling, or None if there is none."""
        if not self._special_tokens.fullmatch(spelling):
            return None
        return self._backend.convert_tokens_to_ids(spelling)

    def added_tokens(self) -> dict[str, int]:
        """Return the id of each token that is never merged or split, special or not."""
        return {str(token): index for index, token in self._backend.added_tokens_decoder.items()}

    @functools.cached_property
    def reasoning_tags(self) -> tuple[str, str] | None:
        """The tags around reasoning, if the vocabulary or the chat template has any."""
        added = self.added_tokens()
        pairs = reasoning.TAG_PAIRS
        return next((x for x in pairs if x[1] in added or self.template.has_text(x[1])), None)

    def token_text(self, token: int) -> str:
        """Return the text that one token adds after others, with a special token spelt out."""
        if token not in self._token_texts:
            before = self._probe("a")
            both = self._backend.decode([*before, token], clean_up_tokenization_spaces=False)
            self._token_texts[token] = both[len(self.decode(before)) :]
        return self._token_texts[token]

    def token_bytes(self, token: int) -> bytes:
        """Return the UTF-8 of `token_text`, which is exact even for a part of a character."""
        text = self.token_text(token)
        if _REPLACEMENT_CHARACTER not in text:
            return text.encode()
        if token in self._byte_of_token:
            return bytes([self._byte_of_token[token]])
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
        symbols = self._backend.convert_ids_to_tokens(token)
        return b"".join(bytes([byte_of[x]]) if x in byte_of else x.encode() for x in symbols)

    def spelling(self, token: int) -> str:
        """Return the text of one token. Unlike `decode`, this spells out a special token."""
        return self._backend.decode([token], clean_up_tokenization_spaces=False)

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`. None is a special token, and no start token is added."""
        return self._encode(text, specials_are_text=True)

    def encode_continuation(self, text: str, is_rendered: bool = False) -> list[int]:
        """Return the ids of `text` where it follows other tokens.

        SentencePiece puts a space before a text that it encodes, which would then be decoded.
        """
        encode = self.encode_rendered if is_rendered else self.encode
        if not self._adds_space:
            return encode(text)
        line_break, ids = self.encode("\n"), encode(f"\n{text}")
        return ids[len(line_break) :] if ids[: len(line_break)] == line_break else encode(text)

    @functools.cached_property
    def _adds_space(self) -> bool:
        return self.decode(self._probe("a") + self._probe("b")) == "a b"

    def render_chat(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """Return a chat as the text that `encode_rendered` takes. See `ChatTemplate.render`."""
        return self.template.render(messages, add_generation_prompt)

    def encode_rendered(self, text: str) -> list[int]:
        """Return the ids of a rendered chat, in which the template's special tokens are special."""
        if ESCAPE not in text:
            return self._encode(text, specials_are_text=False)
        ids = []
        # The split alternates between ordinary text and one of the template's special tokens.
        for index, piece in enumerate(self._special_tokens.split(text)):
            is_text = index % 2 == 0
            ids += self._encode(piece.replace(ESCAPE, ""), specials_are_text=is_text)
        return ids

    def _encode(self, text: str, specials_are_text: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise MercuryError(f"the text is not valid Unicode: {error.reason}") from error
        splits = specials_are_text and self._special_tokens.search(text) is not None
        backend = self._splitting_backend if splits else self._backend
        try:
            return backend.encode(
                text, add_special_tokens=False, split_special_tokens=splits, verbose=False
            )
        except Exception as error:  # `tokenizers` raises this for a word that it has no token for.
            raise MercuryError(
                f"the tokenizer cannot encode {text!r:.40}: {first_line(error)}"
            ) from error

    def _probe(self, text: str) -> list[int]:
        """Return the ids of a text of our own, or none if a closed vocabulary lacks it."""
        try:
            return self.encode(text)
        except MercuryError:
            return []

    @functools.cached_property
    def _splitting_backend(self) -> Any:
        """A copy of the backend that reads special tokens as text. Few texts need it."""
        backend = copy.deepcopy(self._backend)
        backend.encode("", split_special_tokens=True)
        return backend

    def decoder_after(
        self, prompt: Sequence[int], showing: str = ""
    ) -> Callable[[Sequence[int]], str]:
        """Return a function like `decode` for the ids that follow `prompt`.

        The prompt's text and then that function's is what both decode to together. Decoded alone, a
        reply would lose its first space under SentencePiece. The special tokens that the text
        `showing` holds are spelt out.
        """
        shown = frozenset(self._special_tokens.findall(showing))
        decode = functools.partial(self.decode, shown=shown) if shown else self.decode
        context = list(prompt[-_CONTEXT_TOKENS:])
        before = decode(context)
        if not before or before.endswith(_REPLACEMENT_CHARACTER):
            return decode
        return functools.partial(_decode_after, decode, context, len(before))

    def decode(self, ids: Sequence[int], shown: frozenset[str] = frozenset()) -> str:
        """Return the text of `ids`, with no special tokens but `shown` and the tags of reasoning.

        More ids only extend the text, which streaming relies on. The one exception is a U+FFFD at
        the end, which stands for a character whose last bytes have not come yet.
        """
        text = self._decode(ids, shown)
        if _REPLACEMENT_CHARACTER in text and self._byte_of_token:
            return self._decode(self._replace_invalid_bytes(ids), shown)
        return text

    def _decode(self, ids: Sequence[int], shown: frozenset[str]) -> str:
        if shown not in self._hidden_ids:
            self._hidden_ids[shown] = self._special_ids_but({*shown, *reasoning.TAGS})
        hidden = self._hidden_ids[shown]
        kept = ids if hidden is None else [token for token in ids if token not in hidden]
        return self._backend.decode(
            kept, skip_special_tokens=hidden is None, clean_up_tokenization_spaces=False
        )

    def _special_ids_but(self, spellings: set[str]) -> set[int] | None:
        """Return the other special tokens, or None if none of `spellings` is special."""
        excepted = {self.special_id(spelling) for spelling in spellings} - {None}
        added = self._backend.added_tokens_decoder
        return {index for index in added if added[index].special} - excepted if excepted else None

    @functools.cached_property
    def _byte_of_token(self) -> dict[int, int]:
        """The byte of each of SentencePiece's byte-fallback tokens. It is empty without those."""
        ids = self._backend.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(256)])
        if len(set(ids)) != 256:
            return {}
        return {token: byte for byte, token in enumerate(ids)}

    def _replace_invalid_bytes(self, ids: Sequence[int]) -> list[int]:
        """Return `ids` with the byte tokens of U+FFFD in place of any that are not valid UTF-8.

        Given one invalid byte, the backend would lose every character in that run of byte tokens.
        """
        byte_of_token = self._byte_of_token
        token_of_byte = {byte: token for token, byte in byte_of_token.items()}
        repaired: list[int] = []
        for are_bytes, run in itertools.groupby(ids, lambda token: token in byte_of_token):
            if are_bytes:
                text = bytes(byte_of_token[token] for token in run).decode(errors="replace")
                repaired += [token_of_byte[byte] for byte in text.encode()]
            else:
                repaired += run
        return repaired


def _decode_after(
    decode: Callable[[Sequence[int]], str], context: list[int], skipped: int, ids: Sequence[int]
) -> str:
    return decode([*context, *ids])[skipped:]


def _special_token_pattern(backend: Any) -> re.Pattern[str]:
    """Return a pattern that matches any special token, as a group so that `split` keeps it."""
    spellings = {str(token) for token in backend.added_tokens_decoder.values() if token.special}
    spellings.add(backend.eos_token)
    longest_first = sorted(spellings, key=len, reverse=True)
    alternatives = "|".join(re.escape(spelling) for spelling in longest_first)
    return re.compile(f"({alternatives})")


def _download(hub_id: str, fetch: bool) -> str:
    """Return a folder with the tokenizer's files, so that a hub id loads as a folder does."""
    from huggingface_hub import snapshot_download

    repository, _, revision = hub_id.partition("@")
    return snapshot_download(
        repository,
        revision=revision or None,
        allow_patterns=_TOKENIZER_FILES,
        ignore_patterns=["*/*"],
        local_files_only=not fetch,
    )


def _load_backend(name: str) -> Any:
    import transformers

    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    config_path = Path(name, "tokenizer_config.json")
    settings = json.loads(config_path.read_bytes()) if config_path.exists() else {}
    if "auto_map" not in settings:
        # GPT-2's class is known only from config.json. Otherwise an empty config keeps transformers
        # from reading that file, which it may not understand.
        if {"tokenizer_class", "eos_token"} & settings.keys():
            options["config"] = transformers.PreTrainedConfig()
        return transformers.AutoTokenizer.from_pretrained(name, **options)

    # The folder names a tokenizer class that is remote code, so a built-in class stands in for it.
    if Path(name, "tokenizer.json").exists():
        backend = transformers.PreTrainedTokenizerFast.from_pretrained(name, **options)
    elif Path(name, "merges.txt").exists():
        # Dream and SDAR descend from Qwen2, and ship only its vocabulary and its merges.
        backend = transformers.Qwen2Tokenizer.from_pretrained(name, **options)
    else:
        raise MercuryError("it needs remote code, and has no tokenizer.json")
    backend.init_kwargs.pop("auto_map", None)
    return backend
