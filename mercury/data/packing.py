"""Tokenise examples into documents, and pack those into rows of at most `max_length` tokens.

A document is a run of tokens that attend only to one another. There are two kinds:

- A text has `canvas == 0`. Texts are packed end to end, and one may run on into the next row.
  For a whole-sequence model, the texts of a row are joined into one document of fixed length, as in
  MDLM and SEDD. That model sees where its document ends, so it would never learn to end a text.
- A prompt with its reply (a chat, labelled ids, or a text with a gap to fill) has `canvas > 0`. It
  is never cut, and it has a row to itself.
"""

import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mercury.data.chat_documents import ChatTokeniser
from mercury.data.examples import Example, Ids
from mercury.data.turns import is_learnt
from mercury.diffusion.layout import REPEAT_LAST, Document
from mercury.errors import MercuryError
from mercury.text.chat import as_chat
from mercury.text.fill_in import FillIn
from mercury.text.tokenizer import Tokenizer

_MIN_DOCUMENT_LENGTH = 2  # The first token is never a target, so one token alone teaches nothing.


@dataclasses.dataclass(frozen=True)
class Packer:
    """Turns examples into the rows that a model trains on.

    Attributes:
        tokenizer: It may be None if every example is token ids.
        separate_turns: Whether each reply of a chat needs a document of its own, because the
            model's attention would let a reply see the turns after it.
        vocab_size: If it is given, an example of token ids is checked against it.
        end_ids: The tokens that end a reply, to tell whether an example of token ids is complete.
        start_token: Whether a text begins with the start token.
        fill_in: The markers for filling in the middle.
        fim_share: The fraction of texts, and of chats' last replies, that get a gap to fill.
        joins_texts: Whether texts are joined into documents of `max_length` tokens.
        template_variables: The defaults of each chat's `chat_template_kwargs`.
        first_release: Whether to tokenise as the first release did, to resume one of its runs. It
            joined no texts, learnt a reply's content without the template, and repeated a reply's
            last token as filler.
    """

    tokenizer: Tokenizer | None
    max_length: int
    separate_turns: bool
    vocab_size: int | None = None
    end_ids: tuple[int, ...] = ()
    start_token: bool = True
    fill_in: FillIn | None = None
    fim_share: float = 0.0
    joins_texts: bool = False
    template_variables: Mapping[str, Any] | None = None
    first_release: bool = False

    def fingerprint(self) -> str:
        """Return a text that changes whenever the rows of some data would."""
        tokenizer_hash = None if self.tokenizer is None else self.tokenizer.fingerprint()
        return repr((tokenizer_hash, dataclasses.replace(self, tokenizer=None)))

    def rows(self, examples: Iterable[Example]) -> Iterator[list[Document]]:
        """Tokenise and pack `examples`. Each row is a list of documents."""
        return self.pack(self.documents(example) for example in examples)

    def pack(self, tokenised: Iterable[list[Document]]) -> Iterator[list[Document]]:
        """Yield rows, given the documents of each example.

        An example whose reply does not fit gives one empty row, so that it can be counted. Cutting
        it would lose the reply's end.
        """
        row: list[Document] = []
        room = self.max_length
        joined = _JoinedTexts(self.max_length, self.start_token)
        for documents in tokenised:
            is_text = documents[0].canvas == 0
            if not is_text:
                if all(len(document.tokens) <= self.max_length for document in documents):
                    yield from ([document] for document in documents)
                else:
                    yield []
                continue

            text = documents[0]
            # Token ids with no end token, and a text that just fills a row, give nothing away.
            shows_its_end = text.ends and len(text.tokens) != self.max_length
            if self.joins_texts and not self.first_release and shows_its_end:
                yield from ([document] for document in joined.add(text.tokens))
                continue
            remaining = text.tokens
            while len(remaining) >= _MIN_DOCUMENT_LENGTH:
                piece = remaining[:room]
                is_last_piece = len(piece) == len(remaining)
                row.append(_text_document(piece, ends=text.ends and is_last_piece))
                # The next piece opens with this one's last token, so every token is a target once.
                remaining = remaining[len(piece) - 1 :]
                room -= len(piece)
                if room < _MIN_DOCUMENT_LENGTH:
                    yield row
                    row = []
                    room = self.max_length
        if row:
            yield row
        yield from ([document] for document in joined.finish())

    def documents(self, example: Example) -> list[Document]:
        """Tokenise one example into either one text, or one or more prompts with their replies."""
        if isinstance(example, Ids):
            return self._ids_documents(example)
        if self.tokenizer is None:
            raise MercuryError("the model has no tokenizer: name one, or give rows of input_ids")
        if isinstance(example, list):
            # A chat's gap is an extra document, while a text's replaces the text.
            replies = [message["content"] for message in example if is_learnt(message)]
            chat = as_chat(example).with_defaults(self.template_variables)
            return self._chats.documents(chat) + self._maybe_fill_in(replies[-1])
        if with_gap := self._maybe_fill_in(example):
            return with_gap
        tokens = [*self._start_ids(), *self.tokenizer.encode(example), self.tokenizer.end_id]
        return [_text_document(np.array(tokens, np.int32), ends=True)]

    def _start_ids(self) -> list[int]:
        assert self.tokenizer is not None
        return [self.tokenizer.start_id] if self.start_token else []

    def _ids_documents(self, example: Ids) -> list[Document]:
        if self.vocab_size and max(example.tokens) >= self.vocab_size:
            raise MercuryError(
                f"input_ids holds {max(example.tokens)}, and the model has {self.vocab_size} ids"
            )
        tokens = np.array(example.tokens, np.int32)
        if example.target is None:
            return [_text_document(tokens, ends=example.tokens[-1] in self.end_ids)]
        target = np.array(example.target)
        next_is_target = np.append(target[1:], False)
        reply_ends = np.flatnonzero(target & ~next_is_target) + 1
        if not np.isin(tokens[reply_ends - 1], self.end_ids).all():
            # Only a reply that is complete may be padded with end tokens.
            return [Document(tokens, target, ends=False, canvas=len(tokens))]
        if self.first_release:
            return [Document(tokens, target, canvas=self.max_length)]
        filler = REPEAT_LAST if self.tokenizer is None else self.tokenizer.end_id
        # Each document ends with a reply, or the tokens after it would show where it ends.
        bounds = [0, *(reply_ends if self.separate_turns else reply_ends[-1:])]
        return [
            Document(
                tokens[:end],
                target[:end] & (np.arange(end) >= start),
                canvas=self.max_length,
                filler=filler,
            )
            for start, end in itertools.pairwise(bounds)
        ]

    @property
    def _chats(self) -> ChatTokeniser:
        assert self.tokenizer is not None
        return ChatTokeniser(
            self.tokenizer, self.max_length, self.separate_turns, self.first_release
        )

    def _maybe_fill_in(self, text: str) -> list[Document]:
        """Return `text` with a gap to fill, with probability `fim_share`, or else no documents.

        The text seeds the random numbers, so it is treated alike in every run and every worker.
        """
        if not self.fim_share or not text:
            return []
        rng = np.random.default_rng(zlib.crc32(text.encode(errors="replace")))
        if rng.random() >= self.fim_share:
            return []
        return list(self._fill_in_documents(text, rng))

    def _fill_in_documents(self, text: str, rng: np.random.Generator) -> Iterator[Document]:
        """Yield `text` with a random gap as the reply. A long text gets a gap in each part."""
        assert self.tokenizer is not None and self.fill_in is not None
        # The cuts fall between characters, since a user's gap may begin inside a token.
        gap_start, gap_end = np.sort(rng.integers(len(text) + 1, size=2))
        prefix = self.tokenizer.encode(text[:gap_start])
        encode = self.tokenizer.encode if self.first_release else self.tokenizer.encode_continuation
        middle = encode(text[gap_start:gap_end])
        suffix = self.tokenizer.encode(text[gap_end:])
        prompt = self._start_ids() + self.fill_in.prompt(prefix, suffix)
        document = self._chats.reply_document(prompt, [*middle, self.tokenizer.end_id])
        if len(document.tokens) <= self.max_length:
            yield document
            return
        if len(text) < 2:
            raise MercuryError(f"data.max_length={self.max_length} is too short for data.fim_share")
        num_parts = min(len(document.tokens) // self.max_length + 1, len(text))
        boundaries = np.linspace(0, len(text), num_parts + 1).round().astype(int)
        for start, end in itertools.pairwise(boundaries):
            yield from self._fill_in_documents(text[start:end], rng)


class _JoinedTexts:
    """Joins texts, each with its end token, and cuts them into documents of one length.

    Each document opens with the last token of the one before, so every token is a target once.
    """

    def __init__(self, length: int, have_start_token: bool) -> None:
        self._length = length
        self._have_start_token = have_start_token
        self._tokens = np.zeros(0, np.int32)
        self._is_start = np.zeros(0, bool)

    def add(self, tokens: np.ndarray) -> Iterator[Document]:
        """Append a text, and yield the documents that it completes."""
        is_start = np.zeros(len(tokens), bool)
        is_start[0] = self._have_start_token
        # Where one token both starts and ends a text, it stands once between two texts.
        skip = int(len(self._tokens) > 0 and self._tokens[-1] == tokens[0])
        self._tokens = np.concatenate([self._tokens, tokens[skip:]])
        self._is_start = np.concatenate([self._is_start, is_start[skip:]])
        while len(self._tokens) >= self._length:
            yield self._cut(self._length)

    def finish(self) -> Iterator[Document]:
        """Yield what is left, as one shorter document."""
        if len(self._tokens) >= _MIN_DOCUMENT_LENGTH:
            yield self._cut(len(self._tokens))

    def _cut(self, length: int) -> Document:
        # A start token must be masked like any other, or it would show where a text ends. Other
        # models are given it, so it is left out of the count of targets.
        num_starts = min(int(self._is_start[1:length].sum()), length - 2)
        document = _text_document(self._tokens[:length], ends=False)
        self._tokens, self._is_start = self._tokens[length - 1 :], self._is_start[length - 1 :]
        return document._replace(uncounted=num_starts, joined=True)


def _text_document(tokens: np.ndarray, ends: bool) -> Document:
    """Return a document in which every token but the first is a target."""
    return Document(tokens=tokens, target=np.arange(len(tokens)) > 0, ends=ends)
