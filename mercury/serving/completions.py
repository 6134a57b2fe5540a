"""The calls that generate text: chats, completions, filling in the middle, and edits."""

import dataclasses
import functools
import secrets
import time
from collections.abc import Iterator

from mercury.api import Generation, LanguageModel, Update
from mercury.api.scoring import scoring_request
from mercury.engine.request import Request
from mercury.engine.sequence import TokenLogprob
from mercury.errors import MercuryError
from mercury.serving.async_engine import AsyncEngine, OutputKind
from mercury.serving.calls import Call, Json
from mercury.serving.choices import ChatChoice, Choice, TextChoice
from mercury.serving.protocol import ChatCompletionBody, CompletionBody, EditBody, GenerationBody


class CompletionCall(Call):
    """Each reply is one choice, with the index of its request. `model` is from `model_entry`.

    With `echo` and `logprobs`, further requests follow those, and score the prompts.
    """

    def __init__(self, engine: AsyncEngine, model: Json, body: GenerationBody) -> None:
        is_chat = isinstance(body, ChatCompletionBody)
        requests = engine.prepare(body.prompts(), body.options(), body.n, True, is_chat)
        self._body, self._tokenizer = body, engine.lm.tokenizer
        self._choices = [self._new_choice(is_chat) for _ in requests]
        self._updates: dict[int, Update] = {}
        self._scoring_index: dict[int, int] = {}  # by the index of a prompt
        if isinstance(body, CompletionBody) and body.echo:
            for index, request in enumerate(requests[:: body.n]):
                if request.options.logprobs is not None and len(request.prompt) > 1:
                    self._scoring_index[index] = len(requests)
                    requests.append(engine.prepare_one(functools.partial(_scoring, request)))
            if len(requests) > engine.limits.capacity:
                raise MercuryError(
                    f"one call can make {engine.limits.capacity} requests, and with echo and"
                    f" logprobs this makes {len(requests)}"
                )
        super().__init__(requests, _output_kind(body))
        self._header = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": _object_name(body),
            "created": int(time.time()),
            "model": model["id"],
            "system_fingerprint": model["weights"][:16],
        }
        if warning := next((request.warning for request in requests if request.warning), None):
            self._header["warning"] = warning  # Inception's API has this field.

    def add(self, index: int, update: Update) -> None:
        body = self._body
        if isinstance(body, CompletionBody) and body.only_echoes and index < len(self._choices):
            update = _without_reply(update)
        super().add(index, update)
        self._updates[index] = update

    def response(self) -> Json:
        choices = [self._whole_choice(index) for index in range(len(self._choices))]
        return {**self._header, "choices": choices, "usage": self._usage()}

    def chunks(self, index: int, update: Update) -> Iterator[Json]:
        """Earlier updates may have been skipped, since each holds all of the reply so far."""
        include_usage = self._body.stream_options.include_usage
        header = {**self._header, "usage": None} if include_usage else self._header
        choice = self._choices[index]
        if news := choice.news(update):
            yield {**header, "choices": [self._common_fields(index, None) | news]}
        if update.result is not None:
            last = self._common_fields(index, update.result) | choice.ending(update)
            yield {**header, "choices": [last]}
        if self.finished and include_usage:
            yield {**header, "choices": [], "usage": self._usage()}

    def _new_choice(self, is_chat: bool) -> Choice:
        if not is_chat:
            return TextChoice(self._body.diffusing)
        assert self._tokenizer is not None  # The messages could not have been read without one.
        return ChatChoice(self._body.diffusing, self._tokenizer.token_bytes)

    def _common_fields(self, index: int, result: Generation | None) -> Json:
        fields: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if result is None:
            return fields
        has_called = result.finish_reason == "stop" and result.tool_calls
        fields["finish_reason"] = "tool_calls" if has_called else result.finish_reason
        if self._tokenizer is None:  # A model with no tokenizer has no text.
            fields["token_ids"] = result.token_ids
        return fields

    def _whole_choice(self, index: int) -> Json:
        update, body = self._updates[index], self._body
        fields = self._common_fields(index, update.result)
        if not (isinstance(body, CompletionBody) and body.echo):
            return fields | self._choices[index].whole(update)
        tokenizer, prompt_index = self._tokenizer, index // body.n
        prompt = body.prompt[prompt_index]
        if not isinstance(prompt, str):
            prompt = tokenizer.decode(prompt) if tokenizer else ""
        fields["text"] = prompt + update.text
        if update.logprobs is not None:
            scored = self._results.get(self._scoring_index.get(prompt_index, -1))
            of_prompt = (scored.logprobs or []) if scored else []
            entries = [*of_prompt, *update.logprobs]
            first = tokenizer.token_text(self.requests[index].prompt[0]) if tokenizer else ""
            fields["logprobs"] = TextChoice(False).logprobs(entries, fields["text"], first)
        return fields

    def _usage(self) -> Json:
        num_choices = len(self._choices)
        results = [self._results[index] for index in range(num_choices)]
        # A prompt is counted once, however many replies it has.
        prompt_tokens = sum(x.num_input_tokens for x in self.requests[: num_choices : self._body.n])
        completion_tokens = sum(len(result.token_ids) for result in results)
        reasoning_tokens = sum(result.reasoning_tokens for result in results)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "forward_passes": sum(result.forward_passes for result in self._results.values()),
        }


def _scoring(request: Request, lm: LanguageModel) -> Request:
    """Return the request for the log-probabilities of the prompt of `request`."""
    if not lm.config.diffusion.predicts_next_token:
        raise MercuryError("echo with logprobs needs a model trained with the next-token loss")
    prompt, top_logprobs = request.prompt, request.options.logprobs or 0
    return scoring_request(prompt[:1], prompt[1:], lm.tokenizer, top_logprobs)


def _without_reply(update: Update) -> Update:
    assert update.result is not None
    logprobs: list[TokenLogprob] | None = None if update.logprobs is None else []
    result = Generation("", [], "length", update.result.forward_passes)
    return dataclasses.replace(update, text="", result=result, logprobs=logprobs)


def _output_kind(body: GenerationBody) -> OutputKind:
    if body.diffusing:
        return "draft"
    return "text" if body.stream else "final"


def _object_name(body: GenerationBody) -> str:
    if isinstance(body, EditBody):
        return "edit.completion"
    if isinstance(body, ChatCompletionBody):
        return "chat.completion.chunk" if body.stream else "chat.completion"
    return "text_completion"
