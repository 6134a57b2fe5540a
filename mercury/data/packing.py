"""Tokenise examples into documents, and pack those into rows of at most `max_length` tokens.

A document is a run of tokens that attend only to one another. There are two kinds:

- A text has `canvas == 0`. Texts are packed end to end, and one may run on into the next row.
- A prompt with its reply (a chat, labelled ids, or a text with a gap to fill) has `canvas > 0`. It
  is never cut, and it has a row to itself.
"""

import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mercury.data.examples import Example, Ids
from mercury.diffusion.layout import Document
from mercury.errors import MercuryError
from mercury.text.chat import Message
from mercury.text.fill_in import FillIn
from mercury.text.tokenizer import Tokenizer

_MIN_DOCUMENT_LENGTH = 2  # The first token is never a target, so one token alone teaches nothing.


@dataclasses.dataclass(frozen=True)
class Packer:
    """Turns examples into the rows that a model trains on.

    Its repr is part of `fingerprint`, so the names of the class and its fields must stay.

    Attributes:
        tokenizer: It may be None if every example is token ids.
        separate_turns: Whether each reply of a chat needs a document of its own, because the
            model's attention would let a reply see the turns after it.
        vocab_size: If it is given, an example of token ids is checked against it.
        end_ids: The tokens that end a reply, to tell whether an example of token ids is complete.
        start_token: Whether a text begins with the start token.
        fill_in: The markers for filling in the middle.
        fim_share: The fraction of texts, and of chats' last replies, that get a gap to fill.
    """

    tokenizer: Tokenizer | None
    max_length: int
    separate_turns: bool
    vocab_size: int | None = None
    end_ids: tuple[int, ...] = ()
    start_token: bool = True
    fill_in: FillIn | None = None
    fim_share: float = 0.0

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
        for documents in tokenised:
            is_text = documents[0].canvas == 0
            if not is_text:
                if all(len(document.tokens) <= self.max_length for document in documents):
                    yield from ([document] for document in documents)
                else:
                    yield []
                continue

            text = documents[0]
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

    def documents(self, example: Example) -> list[Document]:
        """Tokenise one example into either one text, or one or more prompts with their replies."""
        if isinstance(example, Ids):
            return [self._ids_document(example)]
        if self.tokenizer is None:
            raise MercuryError("the model has no tokenizer: name one, or give rows of input_ids")
        if isinstance(example, list):
            # A chat's gap is an extra document, while a text's replaces the text.
            replies = [message["content"] for message in example if message["role"] == "assistant"]
            return self._chat_documents(example) + self._maybe_fill_in(replies[-1])
        if with_gap := self._maybe_fill_in(example):
            return with_gap
        tokens = [*self._start_ids(), *self.tokenizer.encode(example), self.tokenizer.end_id]
        return [_text_document(np.array(tokens, np.int32), ends=True)]

    def _start_ids(self) -> list[int]:
        assert self.tokenizer is not None
        return [self.tokenizer.start_id] if self.start_token else []

    def _ids_document(self, example: Ids) -> Document:
        if self.vocab_size and max(example.tokens) >= self.vocab_size:
            raise MercuryError(
                f"input_ids holds {max(example.tokens)}, and the model has {self.vocab_size} ids"
            )
        tokens = np.array(example.tokens, np.int32)
        if example.target is None:
            return _text_document(tokens, ends=example.tokens[-1] in self.end_ids)
        target = np.array(example.target)
        next_is_target = np.append(target[1:], False)
        last_token_of_each_reply = tokens[target & ~next_is_target]
        ends = bool(np.isin(last_token_of_each_reply, self.end_ids).all())
        # Only a reply that is complete may be padded with end tokens.
        canvas = self.max_length if ends else len(tokens)
        return Document(tokens=tokens, target=target, ends=ends, canvas=canvas)

    def _chat_documents(self, messages: Sequence[Message]) -> list[Document]:
        """Return documents in which each reply follows exactly its prompt's ids at inference.

        A reply joins the previous document if its prompt starts with that document's ids. It may
        not, since a template can render a past turn differently from the turn being written.
        """
        assert self.tokenizer is not None
        documents: list[Document] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt = self.tokenizer.encode_chat(messages[:index])
            reply = [*self.tokenizer.encode(message["content"]), self.tokenizer.turn_end_id]
            document = self._reply_document(prompt, reply)
            if documents and not self.separate_turns:
                previous = documents[-1]
                length = len(previous.tokens)
                if prompt[:length] == previous.tokens.tolist():
                    document.target[:length] = previous.target
                    documents.pop()
            documents.append(document)
        return documents

    def _reply_document(self, prompt: list[int], reply: list[int]) -> Document:
        tokens = np.array(prompt + reply, np.int32)
        target = np.arange(len(tokens)) >= len(prompt)
        return Document(tokens=tokens, target=target, canvas=self.max_length)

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
        middle = self.tokenizer.encode(text[gap_start:gap_end])
        suffix = self.tokenizer.encode(text[gap_end:])
        prompt = self._start_ids() + self.fill_in.prompt(prefix, suffix)
        document = self._reply_document(prompt, [*middle, self.tokenizer.end_id])
        if len(document.tokens) <= self.max_length:
            yield document
            return
        if len(text) < 2:
            raise MercuryError(f"data.max_length={self.max_length} is too short for data.fim_share")
        num_parts = min(len(document.tokens) // self.max_length + 1, len(text))
        boundaries = np.linspace(0, len(text), num_parts + 1).round().astype(int)
        for start, end in itertools.pairwise(boundaries):
            yield from self._fill_in_documents(text[start:end], rng)


def _text_document(tokens: np.ndarray, ends: bool) -> Document:
    """Return a document in which every token but the first is a target."""
    return Document(tokens=tokens, target=np.arange(len(tokens)) > 0, ends=ends)
