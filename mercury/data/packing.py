"""Turn examples into rows of token documents, none longer than `max_length`."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mercury.data.examples import Example, Ids
from mercury.diffusion.layout import Document
from mercury.errors import MercuryError
from mercury.text.fill_in import FillIn
from mercury.text.tokenizer import Message, Tokenizer


@dataclasses.dataclass(frozen=True)
class Packer:
    tokenizer: Tokenizer | None
    max_length: int
    separate_turns: bool  # for objectives under which an answer would see what follows it
    vocab_size: int | None = None
    end_ids: tuple[int, ...] = ()
    start_token: bool = True
    fill_in: FillIn | None = None
    fim_share: float = 0.0

    def fingerprint(self) -> str:
        """Changes whenever the rows of some data would."""
        rules = None if self.tokenizer is None else self.tokenizer.fingerprint()
        return repr((rules, dataclasses.replace(self, tokenizer=None)))

    def rows(self, examples: Iterable[Example]) -> Iterator[list[Document]]:
        return self.pack(map(self.documents, examples))

    def pack(self, tokenised: Iterable[list[Document]]) -> Iterator[list[Document]]:
        """Texts are packed end to end, and each document of a chat has its own row.

        A chat that is too long gives an empty row: cutting it would lose the answer's end.
        """
        row: list[Document] = []
        room = self.max_length
        for documents in tokenised:
            if documents[0].canvas:
                fits = all(len(document.tokens) <= self.max_length for document in documents)
                yield from ([document] for document in documents) if fits else [[]]
                continue
            tokens, ends = documents[0].tokens, documents[0].ends
            while len(tokens) > 1:
                piece = tokens[:room]
                last = ends and len(piece) == len(tokens)
                row.append(Document(piece, np.arange(len(piece)) > 0, last))
                # The next piece opens with this one's last token, so every token is a target once.
                tokens, room = tokens[len(piece) - 1 :], room - len(piece)
                if room < 2:
                    yield row
                    row, room = [], self.max_length
        if row:
            yield row

    def documents(self, example: Example) -> list[Document]:
        """Those with a `canvas` are answers, which must stay whole."""
        if isinstance(example, Ids):
            return [self._ids(example)]
        if self.tokenizer is None:
            raise MercuryError("the model has no tokenizer: name one, or give rows of input_ids")
        if not isinstance(example, str):
            answers = [turn["content"] for turn in example if turn["role"] == "assistant"]
            return self._chat(self.tokenizer, example) + self._gapped(answers[-1])
        if gapped := self._gapped(example):
            return gapped
        start = [self.tokenizer.start_id] * self.start_token
        tokens = [*start, *self.tokenizer.encode(example), self.tokenizer.end_id]
        return [Document(np.array(tokens, np.int32), np.arange(len(tokens)) > 0)]

    def _gapped(self, text: str) -> list[Document]:
        """For `fim_share` of all texts, chosen by their content: the text with a gap to fill."""
        if not self.fim_share:
            return []
        rng = np.random.default_rng(zlib.crc32(text.encode(errors="replace")))
        return list(self._fill_in(text, rng)) if text and rng.random() < self.fim_share else []

    def _fill_in(self, text: str, rng: np.random.Generator) -> Iterator[Document]:
        """Cut between characters, since a user's gap may begin inside a token."""
        assert self.tokenizer is not None and self.fill_in is not None
        left, right = np.sort(rng.integers(len(text) + 1, size=2))
        parts = text[:left], text[left:right], text[right:]
        prefix, middle, suffix = map(self.tokenizer.encode, parts)
        prompt = [self.tokenizer.start_id] * self.start_token + self.fill_in.prompt(prefix, suffix)
        tokens = np.array([*prompt, *middle, self.tokenizer.end_id], np.int32)
        if len(tokens) <= self.max_length:
            yield Document(tokens, np.arange(len(tokens)) >= len(prompt), canvas=self.max_length)
            return
        if len(text) < 2:
            raise MercuryError(f"data.max_length={self.max_length} is too short for data.fim_share")
        edges = np.linspace(0, len(text), min(len(tokens) // self.max_length + 1, len(text)) + 1)
        for start, end in itertools.pairwise(edges.round().astype(int)):
            yield from self._fill_in(text[start:end], rng)

    def _ids(self, example: Ids) -> Document:
        if self.vocab_size and (greatest := max(example.tokens)) >= self.vocab_size:
            raise MercuryError(
                f"input_ids holds {greatest}, and the model has {self.vocab_size} ids"
            )
        tokens = np.array(example.tokens, np.int32)
        if example.target is None:
            return Document(tokens, np.arange(len(tokens)) > 0, example.tokens[-1] in self.end_ids)
        target = np.array(example.target)
        ends = np.isin(tokens[target & ~np.append(target[1:], False)], self.end_ids).all()
        return Document(tokens, target, bool(ends), self.max_length if ends else len(tokens))

    def _chat(self, tokenizer: Tokenizer, messages: Sequence[Message]) -> list[Document]:
        """Each answer follows exactly the ids that it would follow at inference.

        Turns share a document while those ids extend the ones so far.
        """
        chats: list[tuple[list[int], list[bool]]] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt = tokenizer.encode_chat(messages[:index])
            answer = [*tokenizer.encode(message["content"]), tokenizer.turn_end_id]
            target: list[bool] = []
            if chats and not self.separate_turns and prompt[: len(chats[-1][0])] == chats[-1][0]:
                _, target = chats.pop()
            target = target + [False] * (len(prompt) - len(target)) + [True] * len(answer)
            chats.append((prompt + answer, target))
        return [
            Document(np.array(tokens, np.int32), np.array(target), canvas=self.max_length)
            for tokens, target in chats
        ]
