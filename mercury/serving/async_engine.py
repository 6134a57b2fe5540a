"""Run the engine on a thread of its own, for callers on other threads.

Requests join and leave the batch between passes, which is continuous batching. When a pass fails,
nothing says which request caused it. All of its requests are then run again, each alone and with
the seed that it had, so that only the one that is to blame fails.
"""

import contextlib
import dataclasses
import logging
import secrets
import threading
import time
from collections import abc, deque
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from mercury.api import LanguageModel, Update
from mercury.api.outputs import update_of
from mercury.api.prompts import Prompt
from mercury.engine.request import Request
from mercury.engine.sequence import Sequence
from mercury.errors import MercuryError
from mercury.serving.limits import Limits, QueueFullError, ShuttingDownError
from mercury.serving.metrics import Metrics
from mercury.text.grammar import FormatError

logger = logging.getLogger(__name__)

# The default chunks of a prompt. Smaller ones would leave the device waiting for its memory.
_PREFILL_TOKENS_ON_CPU = 128
_PREFILL_TOKENS_ON_GPU = 2048
# In a batch, streams get their new text together at this interval. Each sending wakes the event
# loop, which takes a core or the interpreter from the next pass.
_STREAM_INTERVAL_SECONDS = 0.1

# What the engine reports about a request: its progress, or the error that ended it.
Output = Update | Exception
# "final" reports only the end of a request. "text" also reports the committed text as it grows,
# and "draft" reports after each pass, with the block that is being refined.
OutputKind = Literal["final", "text", "draft"]


@dataclasses.dataclass(eq=False)
class RequestGroup:
    """The requests of one call, which are submitted and cancelled together."""

    # This is called on the engine's thread, with a request's index in the group and its output.
    on_output: Callable[[int, Output], None]
    output_kind: OutputKind
    arrival_time: float = dataclasses.field(default_factory=time.perf_counter)
    cancelled: bool = False


@dataclasses.dataclass(eq=False)
class _RequestState:
    """What is kept about a request while it waits or runs. It survives a retry."""

    group: RequestGroup
    index: int
    request: Request
    sent_text: str = ""  # The committed text that the caller already has.
    has_first_token: bool = False
    runs_alone: bool = False  # It was in a pass that failed.


class AsyncEngine:
    """A queue in front of an `Engine`, and the thread that steps it.

    The public methods may be called from any thread. Only the engine's thread runs the model.
    """

    def __init__(self, lm: LanguageModel, limits: Limits) -> None:
        self.lm = lm
        self.limits = limits
        is_on_cpu = lm.model.device.type == "cpu"
        chunk = _PREFILL_TOKENS_ON_CPU if is_on_cpu else _PREFILL_TOKENS_ON_GPU
        self._engine = lm.engine(limits.batch_size, prefill_tokens=limits.prefill_tokens or chunk)
        # Callers take turns to make requests, so that many long prompts cannot fill the memory.
        self._tokenizer_lock = threading.Lock()
        self._waiting: deque[_RequestState] = deque()
        self._running: dict[Sequence, _RequestState] = {}
        self._closed = False
        self._streamed_at = 0.0
        self._queue_changed = threading.Condition()
        self.metrics = Metrics(
            num_running=lambda: self.num_running,
            num_waiting=lambda: self.num_waiting,
            cache_bytes=lambda: self.cache_bytes,
        )
        lm.warm_up(lm.options())
        self._thread = threading.Thread(target=self._run_loop, name="engine", daemon=True)
        self._thread.start()

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def cache_bytes(self) -> int:
        return self._engine.cache.bytes_in_use

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def prepare(
        self,
        prompts: abc.Sequence[Prompt],
        chosen: Mapping[str, Any],
        num_samples: int = 1,
        plain: bool = False,
        is_chat: bool = False,
    ) -> list[Request]:
        """Return `num_samples` requests for each prompt, with the `chosen` decoding options.

        All bad input is refused here, before anything is queued. Tokenising and compiling a schema
        may take long, so do not call this on an event loop. With `plain`, a text prompt is
        continued as it is, with no chat template. With `is_chat`, a reply for which nobody has set
        `max_tokens` may run to the end of the context.
        """
        num_requests = len(prompts) * num_samples
        if num_requests > self.limits.capacity:
            raise MercuryError(
                f"one call can ask for {self.limits.capacity} replies,"
                f" and this asks for {num_requests}"
            )
        options = self.lm.options(**chosen)
        if "max_tokens" not in chosen:  # A default above the limit is no fault of the caller's.
            max_tokens = min(options.max_tokens, self.limits.max_reply_tokens)
            options = dataclasses.replace(options, max_tokens=max_tokens)
        self.limits.check_options(options)

        requests = []
        for prompt in prompts:
            # The seed is fixed now, so that a retry gives the same reply.
            is_random = options.seed is None and options.temperature > 0
            seed = secrets.randbits(64) if is_random else options.seed or 0
            with self._tokenizer_lock:
                request = self.lm.request(prompt, dataclasses.replace(options, seed=seed), plain)
            self.limits.check_prompt(request)
            if is_chat and not self.lm.limits_replies(chosen):
                request = self._engine.longest_possible(request, self.limits.max_reply_tokens)
            self._engine.check(request)  # This refuses a request that the cache cannot hold.
            for index in range(num_samples):
                sample_options = request.options.for_sample(index)
                requests.append(dataclasses.replace(request, options=sample_options))
        return requests

    def prepare_one(self, make: Callable[[LanguageModel], Request]) -> Request:
        """Return the request that `make` makes, after the checks that `prepare` does."""
        with self._tokenizer_lock:
            request = make(self.lm)
        self.limits.check_prompt(request)
        self._engine.check(request)
        return request

    def check_capacity(self, num_requests: int) -> None:
        """Raise if `num_requests` more requests could not be queued now."""
        if self._closed:
            raise ShuttingDownError
        if self.num_running + self.num_waiting + num_requests > self.limits.capacity:
            raise QueueFullError(
                f"the queue is full: {self.num_running} requests are running"
                f" and {self.num_waiting} waiting"
            )

    def submit(self, group: RequestGroup, requests: abc.Sequence[Request]) -> None:
        """Queue all of `requests`, or none if they do not fit. Their outputs go to `group`."""
        with self._queue_changed:
            self.check_capacity(len(requests))
            for index, request in enumerate(requests):
                self._waiting.append(_RequestState(group, index, request))
            self._queue_changed.notify_all()

    def cancel(self, group: RequestGroup) -> None:
        """Drop the group's waiting requests now. Its running ones leave before the next pass."""
        with self._queue_changed:
            group.cancelled = True
            for state in [state for state in self._waiting if state.group is group]:
                self._waiting.remove(state)
                self.metrics.replies.labels("cancelled").inc()

    def close(self, drain_seconds: float = 0) -> None:
        """Give the requests `drain_seconds` to finish, fail the rest, and stop the thread."""
        with self._queue_changed:
            self._queue_changed.wait_for(self._is_idle, drain_seconds)
            self._closed = True
            self._queue_changed.notify_all()
        self._thread.join()

    def _is_idle(self) -> bool:
        return not self._running and not self._waiting

    def _run_loop(self) -> None:
        device = self.lm.model.device
        try:
            # The current CUDA device is a setting of each thread.
            with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
                while self._schedule():
                    self._step()
        finally:  # This also runs if the engine cannot recover, so that no caller waits for ever.
            with self._queue_changed:
                self._closed = True
                unfinished = [*self._running.values(), *self._waiting]
                self._running.clear()
                self._waiting.clear()
                self._queue_changed.notify_all()
            for state in unfinished:
                self._send(state, ShuttingDownError())

    def _schedule(self) -> bool:
        """Remove cancelled requests, wait for work, and fill the batch. Return False if closed."""
        with self._queue_changed:
            for sequence, state in list(self._running.items()):
                if state.group.cancelled:
                    self._engine.cancel(sequence)
                    self._finish(sequence)
            while self._is_idle() and not self._closed:
                self._queue_changed.notify_all()  # `close` may be waiting for the queue to empty.
                self._queue_changed.wait()
            while self._waiting and self._can_join_batch(self._waiting[0]):
                state = self._waiting.popleft()
                try:
                    self._running[self._engine.submit(state.request)] = state
                except MercuryError as error:
                    self.metrics.replies.labels("failed").inc()
                    self._send(state, error)
            return not self._closed

    def _can_join_batch(self, state: _RequestState) -> bool:
        if not self._running:
            return True
        first_running = next(iter(self._running.values()))
        if state.runs_alone or first_running.runs_alone:
            return False
        return self.num_running < self.limits.batch_size

    def _step(self) -> None:
        """Run one pass and send its outputs. If it fails, queue its requests again."""
        try:
            sequences = self._engine.step(strict=False)
            if sequences:
                self.metrics.forward_passes.inc()
            # Values that are not finite spread to other sequences, through padding and through
            # cache pages that are reused. So a sequence is blamed for them only if it ran alone.
            corrupted = [sequence for sequence in sequences if _is_corrupted(sequence)]
            now = time.perf_counter()
            is_due = len(sequences) == 1 or now - self._streamed_at >= _STREAM_INTERVAL_SECONDS
            if is_due:
                self._streamed_at = now
            for sequence in sequences:
                if len(sequences) == 1 or sequence not in corrupted:
                    self._process_output(sequence, is_due)
            if not corrupted:
                return
        except Exception:
            logger.exception("a pass over %d requests failed", self.num_running)
            if self.num_running == 1:
                state = self._finish(next(iter(self._running)))
                self._send(state, RuntimeError("the engine failed; see the server's log"))
        self._retry_each_alone()

    def _process_output(self, sequence: Sequence, is_due: bool) -> None:
        state = self._running[sequence]
        group = state.group
        if not (sequence.forward_passes or sequence.error):  # Its prompt is still being read.
            return
        if not state.has_first_token and sequence.num_output_tokens and not state.request.scored:
            state.has_first_token = True
            self.metrics.first_token_seconds.observe(time.perf_counter() - group.arrival_time)
        if sequence.error:
            self._finish(sequence)
            self._send(state, sequence.error)
            return
        # A stream's first text does not wait, and neither does any draft.
        can_wait = group.output_kind == "text" and state.sent_text and not is_due
        if (group.output_kind == "final" or can_wait) and not sequence.finish_reason:
            return
        update = update_of(sequence, state.sent_text, group.output_kind == "draft")
        if sequence.finish_reason:
            self._finish(sequence)
        # After a retry, nothing is sent until the text has caught up with what the caller has.
        if update.text.startswith(state.sent_text):
            state.sent_text = update.text
            self._send(state, update)
        elif sequence.finish_reason:  # In another batch, rounding decided a near tie differently.
            self._send(state, RuntimeError("the reply was interrupted, and came out otherwise"))

    def _finish(self, sequence: Sequence) -> _RequestState:
        """Take `sequence` out of the batch, count it in the metrics, and return its state."""
        state = self._running.pop(sequence)
        if state.request.scored:  # It has read a prompt for `echo`, and is no reply.
            return state
        self.metrics.replies.labels(sequence.finish_reason or "failed").inc()
        self.metrics.prompt_tokens.inc(sequence.request.num_input_tokens)
        self.metrics.completion_tokens.inc(sequence.num_committed - sequence.num_prompt_tokens)
        if sequence.finish_reason in ("stop", "length"):
            self.metrics.latency_seconds.observe(time.perf_counter() - state.group.arrival_time)
        return state

    def _retry_each_alone(self) -> None:
        """Put the running requests back at the head of the queue, and empty the cache."""
        with self._queue_changed:
            for state in reversed(self._running.values()):
                state.runs_alone = True
                self._waiting.appendleft(state)
            self._running.clear()
            self._engine.reset()

    def _send(self, state: _RequestState, output: Output) -> None:
        try:
            state.group.on_output(state.index, output)
        except Exception:  # The caller is gone, and that must not stop the other requests.
            state.group.cancelled = True


def _is_corrupted(sequence: Sequence) -> bool:
    """An error about `response_format` concerns one request. Any other may have spread."""
    return sequence.error is not None and not isinstance(sequence.error, FormatError)
