"""Drain the engine on a thread of its own, for callers on other threads.

A pass that fails cannot say whose fault it was. Its requests are then run again, each alone and
with the seed that it had, so only the one that is to blame fails.
"""

import contextlib
import copy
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
from mercury.serving.limits import BusyError, ClosedError, Limits
from mercury.serving.metrics import Metrics
from mercury.text.grammar import FormatError

# Told a request's index in its job, and its news. It is called on the engine's thread.
Listener = Callable[[int, Update | Exception], None]
Detail = Literal["end", "text", "draft"]  # how much a listener wants to hear

_log = logging.getLogger("mercury.serving")


@dataclasses.dataclass(eq=False)
class Job:
    listener: Listener
    detail: Detail
    began: float = dataclasses.field(default_factory=time.perf_counter)
    cancelled: bool = False


@dataclasses.dataclass(eq=False)
class _Seat:
    job: Job
    index: int
    request: Request
    told: str = ""  # the final text that the listener has
    started: bool = False
    alone: bool = False


class Runner:
    def __init__(self, lm: LanguageModel, limits: Limits) -> None:
        self.lm, self.limits = lm, limits
        self._engine = lm.engine(limits.batch_size)
        # A tokenizer changes its settings as it encodes, so no two threads use one at a time.
        self._decode = copy.deepcopy(lm.tokenizer).decode if lm.tokenizer else None
        self._encoding = threading.Lock()
        self._waiting: deque[_Seat] = deque()
        self._running: dict[Sequence, _Seat] = {}
        self._changed, self._closed = threading.Condition(), False
        self.metrics = Metrics(self)
        lm.warm_up(lm.options())
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def cache_bytes(self) -> int:
        return self._engine.cache.bytes_in_use

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def requests(
        self, prompts: abc.Sequence[Prompt], chosen: Mapping[str, Any], samples: int, plain: bool
    ) -> list[Request]:
        """Whatever can be refused is refused here. It may take long, on any thread."""
        if (count := len(prompts) * samples) > self.limits.capacity:
            raise MercuryError(
                f"one call can ask for {self.limits.capacity} replies, and this asks for {count}"
            )
        options = self.lm.options(**chosen)
        if "max_tokens" not in chosen:
            most = min(options.max_tokens, self.limits.max_reply_tokens)
            options = dataclasses.replace(options, max_tokens=most)
        self.limits.check_options(options)
        if options.seed is None and options.temperature:
            seeds = [secrets.randbits(64) for _ in prompts]
        else:
            seeds = [options.seed or 0] * len(prompts)
        requests = []
        for prompt, seed in zip(prompts, seeds, strict=True):
            with self._encoding:
                request = self.lm.request(prompt, dataclasses.replace(options, seed=seed), plain)
            self.limits.check_prompt(request)
            self._engine.reply_to(request)
            requests += [
                dataclasses.replace(
                    request, options=request.options.for_sample(index), decode=self._decode
                )
                for index in range(samples)
            ]
        return requests

    def check_room(self, count: int) -> None:
        if self._closed:
            raise ClosedError
        if self.running + self.waiting + count > self.limits.capacity:
            raise BusyError(
                f"the queue is full: {self.running} requests are running and {self.waiting} waiting"
            )

    def start(self, job: Job, requests: abc.Sequence[Request]) -> None:
        with self._changed:
            self.check_room(len(requests))
            self._waiting.extend(_Seat(job, *pair) for pair in enumerate(requests))
            self._changed.notify_all()

    def cancel(self, job: Job) -> None:
        """Its running requests leave before the next pass."""
        with self._changed:
            job.cancelled = True
            for seat in [seat for seat in self._waiting if seat.job is job]:
                self._waiting.remove(seat)
                self.metrics.ended("cancelled")

    def close(self, seconds: float = 0) -> None:
        """Stop, after what is under way has had `seconds` to finish. The rest fails."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._running or self._waiting), seconds)
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def _work(self) -> None:
        device = self.lm.model.device
        try:
            with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
                while self._seat():
                    self._step()
        finally:  # also if it cannot recover, so that no caller waits for ever
            with self._changed:
                self._closed, left = True, [*self._running.values(), *self._waiting]
                self._running.clear()
                self._waiting.clear()
                self._changed.notify_all()
            for seat in left:
                self._tell(seat, ClosedError())

    def _step(self) -> None:
        try:
            active = self._engine.step(strict=False)
            self.metrics.passes.inc(bool(active))
            # Keys that are not finite reach others, through padding and pages that are reused.
            spoilt = [x for x in active if x.error and not isinstance(x.error, FormatError)]
            for reply in (reply for reply in active if len(active) == 1 or reply not in spoilt):
                self._report(reply)
            if not spoilt:
                return
        except Exception:
            _log.exception("a pass over %d requests failed", self.running)
            if self.running == 1:
                ((reply, seat),) = self._running.items()
                self._leave(reply)
                self._tell(seat, RuntimeError("the engine failed; see the server's log"))
        self._start_again()

    def _seat(self) -> bool:
        """Let requests leave and join. False once it is closed."""
        with self._changed:
            for reply in [one for one, seat in self._running.items() if seat.job.cancelled]:
                self._engine.cancel(reply)
                self._leave(reply)
            while not (self._running or self._waiting or self._closed):
                self._changed.notify_all()
                self._changed.wait()
            while self._waiting and self.running < self.limits.batch_size:
                first = next(iter(self._running.values()), None)
                if first and (first.alone or self._waiting[0].alone):
                    break
                seat = self._waiting.popleft()
                try:
                    self._running[self._engine.submit(seat.request)] = seat
                except MercuryError as error:
                    self.metrics.ended("failed")
                    self._tell(seat, error)
            return not self._closed

    def _report(self, reply: Sequence) -> None:
        seat = self._running[reply]
        if not seat.started and reply.num_committed > reply.num_prompt_tokens:
            seat.started = True
            self.metrics.first_token.observe(time.perf_counter() - seat.job.began)
        if reply.error:
            self._leave(reply)
            self._tell(seat, reply.error)
        elif reply.finish_reason or seat.job.detail != "end":
            update = update_of(reply, seat.told, seat.job.detail == "draft")
            if reply.finish_reason:
                self._leave(reply)
            if update.text.startswith(seat.told):
                seat.told = update.text
                self._tell(seat, update)
            elif reply.finish_reason:  # rounding has moved a near tie
                self._tell(seat, RuntimeError("the reply was interrupted, and came out otherwise"))

    def _leave(self, reply: Sequence) -> None:
        seat = self._running.pop(reply)
        self.metrics.ended(reply.finish_reason or "failed")
        self.metrics.prompt_tokens.inc(reply.request.given)
        self.metrics.reply_tokens.inc(reply.num_committed - reply.num_prompt_tokens)
        if reply.finish_reason in ("stop", "length"):
            self.metrics.latency.observe(time.perf_counter() - seat.job.began)

    def _start_again(self) -> None:
        with self._changed:
            for seat in reversed(self._running.values()):
                seat.alone = True
                self._waiting.appendleft(seat)
            self._running.clear()
            self._engine.reset()

    def _tell(self, seat: _Seat, news: Update | Exception) -> None:
        try:
            seat.job.listener(seat.index, news)
        except Exception:  # its caller is gone
            seat.job.cancelled = True
