"""Tokenise a chat so that each reply follows exactly the ids that its prompt has at inference.

A reply joins the previous document if its prompt starts with that document's ids. It may not, since
a template can render a past turn differently from the turn that is being written.
"""

import dataclasses
import itertools

import numpy as np

from mercury.data.turns import is_learnt
from mercury.diffusion.layout import REPEAT_LAST, Document
from mercury.errors import MercuryError
from mercury.text.chat import Chat
from mercury.text.chat_reply import reply_text
from mercury.text.tokenizer import Tokenizer

_SHORT_CHAT_REPLIES = 8


@dataclasses.dataclass(frozen=True)
class ChatTokeniser:
    """Turns chats into documents. Its fields are those of `Packer`."""

    tokenizer: Tokenizer
    max_length: int
    separate_turns: bool
    first_release: bool

    def documents(self, chat: Chat) -> list[Document]:
        """Return the chat's documents. If one is longer than `max_length`, they end with that."""
        if not self.first_release:
            self._check_results(chat)
        last = max(index for index, message in enumerate(chat) if is_learnt(message))
        chat = chat.before(last + 1)
        ends = [index + 1 for index, message in enumerate(chat) if message["role"] == "assistant"]
        if len(ends) > _SHORT_CHAT_REPLIES and not self.separate_turns:
            joined = self._turn_by_turn(chat, ends)
            if joined is not None:
                return [joined]
        return [document for document in self._prefix_by_prefix(chat) if document.target.any()]

    def reply_document(self, prompt: list[int], reply: list[int]) -> Document:
        """Return the document whose targets are `reply`, which ends with an end token."""
        tokens = np.array(prompt + reply, np.int32)
        return Document(
            tokens=tokens,
            target=np.arange(len(tokens)) >= len(prompt),
            canvas=self.max_length,
            filler=REPEAT_LAST if self.first_release else self.tokenizer.end_id,
        )

    def _prefix_by_prefix(self, chat: Chat) -> list[Document]:
        """Render the whole chat again for each reply, which takes time quadratic in its length."""
        documents: list[Document] = []
        for index, message in enumerate(chat):
            if message["role"] != "assistant":
                continue
            document = self._last_reply(chat.before(index + 1))
            if len(document.tokens) > self.max_length and is_learnt(message):
                return [*documents, document]
            if not is_learnt(message):
                document.target[:] = False
            if documents and not self.separate_turns and _continues(document, documents[-1]):
                previous = documents.pop()
                document.target[: len(previous.tokens)] = previous.target
            documents.append(document)
        return documents

    def _turn_by_turn(self, chat: Chat, ends: list[int]) -> Document | None:
        """Return a long chat as one document in linear time, or None if its template forbids that.

        Each exchange is rendered after the first one alone. The result is kept only if it has the
        ids of the whole chat.
        """
        head = chat.before(ends[0])
        first = self._last_reply(head)
        tokens, target = [first.tokens], [first.target & is_learnt(head[-1])]
        for start, end in itertools.pairwise(ends):
            document = self._last_reply(Chat([*head, *chat[start:end]], chat.variables))
            if not _continues(document, first):
                return None
            tokens.append(document.tokens[len(first.tokens) :])
            target.append(document.target[len(first.tokens) :] & is_learnt(chat[end - 1]))
        whole = self._last_reply(chat)
        if not np.array_equal(whole.tokens, np.concatenate(tokens)):
            return None
        return whole._replace(target=np.concatenate(target))

    def _last_reply(self, chat: Chat) -> Document:
        tokenizer = self.tokenizer
        prompt = tokenizer.render_chat(chat.before(-1))
        if self.first_release and chat[-1].keys() == {"role", "content"}:
            reply = tokenizer.encode(chat[-1]["content"])
        else:
            turn_end = tokenizer.spelling(tokenizer.turn_end_id)
            text = reply_text(tokenizer.template, chat, prompt, turn_end, tokenizer.reasoning_tags)
            reply = tokenizer.encode_continuation(text, is_rendered=True)
        prompt_ids = tokenizer.encode_rendered(prompt)
        return self.reply_document(prompt_ids, [*reply, tokenizer.turn_end_id])

    def _check_results(self, chat: Chat) -> None:
        """Refuse results that the model would never see, as it may not if they follow no call."""
        index = next((n for n, message in enumerate(chat) if message["role"] == "tool"), None)
        if index is None:
            return
        changed = Chat(chat, chat.variables)
        changed[index] = {**chat[index], "content": chat[index]["content"] + "?"}
        render = self.tokenizer.template.render_finished
        if render(chat) == render(changed):
            raise MercuryError(
                "the chat template has no place for turns from 'tool' in a chat that has neither"
                " tools nor tool_calls"
            )


def _continues(document: Document, previous: Document) -> bool:
    length = len(previous.tokens)
    starts_alike = np.array_equal(document.tokens[:length], previous.tokens)
    return starts_alike and not document.target[:length].any()
