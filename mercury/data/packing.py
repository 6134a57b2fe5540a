"""Turn examples into rows of token documents, none longer than `max_length`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mercury.data.examples import Example
from mercury.diffusion.streams import Document
from mercury.text.tokenizer import Message, Tokenizer


@dataclass(frozen=True)
class Packer:
    tokenizer: Tokenizer
    max_length: int
    whole_sequence: bool

    def rows(self, examples: Iterable[Example]) -> Iterator[list[Document]]:
        """Texts are packed end to end, and each chat has its own row.

        A chat that is too long gives an empty row: cutting it would lose the answer's end.
        """
        row: list[Document] = []
        room = self.max_length
        for example in examples:
            if not isinstance(example, str):
                documents = self._chat(example)
                fits = all(len(document.tokens) <= self.max_length for document in documents)
                yield documents if fits else []
                continue
            ids = self.tokenizer.encode(example)
            tokens = np.array([self.tokenizer.start_id, *ids, self.tokenizer.end_id])
            while len(tokens) > 1:
                piece = tokens[:room]
                row.append(Document(piece, np.arange(len(piece)) > 0, len(piece) == len(tokens)))
                # The next piece opens with this one's last token, so every token is a target once.
                tokens, room = tokens[len(piece) - 1 :], room - len(piece)
                if room < 2:
                    yield row
                    row, room = [], self.max_length
        if row:
            yield row

    def _chat(self, messages: Sequence[Message]) -> list[Document]:
        """Each answer follows exactly the ids that it would follow at inference.

        Turns share a document while those ids extend the ones so far. They cannot share one under
        a whole-sequence objective, where an answer would see the turns after it.
        """
        chats: list[tuple[list[int], list[bool]]] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt = self.tokenizer.encode_chat(messages[:index])
            answer = [*self.tokenizer.encode(message["content"]), self.tokenizer.end_id]
            target: list[bool] = []
            if chats and not self.whole_sequence and prompt[: len(chats[-1][0])] == chats[-1][0]:
                _, target = chats.pop()
            target = target + [False] * (len(prompt) - len(target)) + [True] * len(answer)
            chats.append((prompt + answer, target))
        return [
            Document(np.array(tokens), np.array(target), canvas=self.max_length)
            for tokens, target in chats
        ]
