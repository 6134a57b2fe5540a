"""`POST /v1/decisions` of Inception's API: typed questions about a state, and their answers."""

import json
import math
from typing import Any, Literal

import pydantic

from mercury.api.decisions import Question, decision_request, probabilities_of
from mercury.errors import MercuryError
from mercury.serving.async_engine import AsyncEngine
from mercury.serving.calls import Call, Json
from mercury.serving.protocol import Body
from mercury.validation import STRICT

_MAX_QUESTIONS = 128
_MAX_OPTIONS = 255


class TypedQuestion(pydantic.BaseModel):
    """A `noul` asks yes or no, a `choice` for a label, and a `score` for a level from 0 up."""

    model_config = STRICT
    type: Literal["noul", "choice", "score"]
    instructions: Any = None
    criteria: Any = None  # Its shape depends on the type, and `options` checks it.

    def options(self, where: str) -> dict[str, Any]:
        """Return the description of each option, by the name that it has in the answer."""
        criteria = self.criteria
        if self.type == "noul":
            criteria = criteria or {}
            if not isinstance(criteria, dict) or criteria.keys() - {"true", "false"}:
                raise MercuryError(f"{where}.criteria may describe only 'true' and 'false'")
            return {name: criteria.get(name) for name in ("true", "false")}
        shape, words = (
            (dict, "labels to descriptions") if self.type == "choice" else (list, "levels")
        )
        if not isinstance(criteria, shape) or not 1 <= len(criteria) <= _MAX_OPTIONS:
            kind = "a mapping of" if shape is dict else "a list of"
            raise MercuryError(f"{where}.criteria must be {kind} 1 to {_MAX_OPTIONS} {words}")
        if isinstance(criteria, dict):
            return criteria
        return {str(level): description for level, description in enumerate(criteria)}


class DecisionsBody(Body):
    """The body of `POST /v1/decisions`: a `state`, as text or JSON, and questions about it."""

    state: Any
    questions: dict[str, TypedQuestion]
    model: str | None = None


class DecisionsCall(Call):
    """All the questions of a call are one request."""

    def __init__(self, engine: AsyncEngine, model: Json, body: DecisionsBody) -> None:
        if not 1 <= len(body.questions) <= _MAX_QUESTIONS:
            raise MercuryError(f"questions must have 1 to {_MAX_QUESTIONS} entries")
        self._body, self._model_name = body, model["id"]
        self._options = {
            name: typed.options(f"questions.{name:.40}") for name, typed in body.questions.items()
        }
        state = _as_text(body.state)
        questions = [_question(x, body.questions[x], self._options[x]) for x in body.questions]
        super().__init__([engine.prepare_one(lambda lm: decision_request(lm, state, questions))])

    def response(self) -> Json:
        result, questions = self._results[0], self._body.questions
        answers = {
            name: _answer(typed.type, self._options[name], values)
            for (name, typed), values in zip(
                questions.items(), probabilities_of(result), strict=True
            )
        }
        prompt_tokens = self.requests[0].num_input_tokens
        usage = {
            "input_tokens": prompt_tokens + len(result.token_ids) - len(answers),
            "output_tokens": len(answers),
            "forward_passes": result.forward_passes,
        }
        return {"model": self._model_name, "answers": answers, "usage": usage}


def _question(name: str, typed: TypedQuestion, options: dict[str, Any]) -> Question:
    texts = [
        label if description is None else f"{label}: {_as_text(description)}"
        for label, description in options.items()
    ]
    text = name if typed.instructions is None else _as_text(typed.instructions)
    return Question(text, texts, is_yes_or_no=typed.type == "noul")


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    text = json.dumps(value, ensure_ascii=False)
    if '"type": "image_url"' in text:
        raise MercuryError("images are not supported")
    return text


def _answer(kind: str, options: dict[str, Any], values: list[float]) -> Json:
    if kind == "noul":
        return {"type": kind, "noul": values[0]}
    probabilities = dict(zip(options, values, strict=True))
    # It is 1 if one option has all the probability, and 0 if all are equally likely.
    entropy = -sum(value * math.log(value) for value in values if value)
    confidence = max(1 - entropy / math.log(len(values)), 0.0) if len(values) > 1 else 1.0
    answer = {"type": kind, "probabilities": probabilities, "confidence": confidence}
    if kind == "choice":
        return answer | {"choice": max(probabilities, key=probabilities.__getitem__)}
    expected_level = sum(level * value for level, value in enumerate(values))
    return answer | {"score": expected_level, "legend": options}
