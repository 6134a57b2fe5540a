"""Which requests take part in the next pass. They join and leave between any two passes."""

from collections import deque

from mercury.sampling.reply import Reply

# New prompts join a pass until it holds this many of their tokens, which bounds its memory.
_PREFILL_TOKENS = 4096


class Scheduler:
    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self._waiting: deque[Reply] = deque()
        self._running: list[Reply] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, reply: Reply) -> None:
        self._waiting.append(reply)

    def remove(self, reply: Reply) -> None:
        (self._running if reply in self._running else self._waiting).remove(reply)

    def next_batch(self) -> list[Reply]:
        admitted = 0
        while self._waiting and len(self._running) < self.batch_size and admitted < _PREFILL_TOKENS:
            self._running.append(self._waiting.popleft())
            admitted += self._running[-1].first
        return list(self._running)
