"""Rollouts: groups of the policy's replies to a question, each with its reward and advantage."""

import dataclasses
import math
import numbers
from collections import abc
from typing import Any, NamedTuple

import numpy as np

from mercury.api import LanguageModel
from mercury.data.rows import Fields
from mercury.diffusion.layout import Document
from mercury.engine.decoding import SAMPLERS
from mercury.engine.options import PLAIN_SAMPLING, Options
from mercury.engine.request import Request
from mercury.errors import MercuryError
from mercury.evaluation import questions
from mercury.model.flops import flop_costs
from mercury.schema import given
from mercury.training.config import RLConfig, RunConfig
from mercury.training.rl.questions import Questions
from mercury.training.teacher import document_of

_DRAFT_TOKENS = 8  # A tree whose size followed the load would make the passes depend on timing.
_MIN_SPREAD = 1e-6  # Rewards with a lower standard deviation differ by rounding alone.


class Rollout(NamedTuple):
    """One reply, and what the objective needs to know of it."""

    document: Document
    seed: tuple[int, ...]  # of its masks, which are the same for every model and its whole group
    advantage: float
    # The log-likelihoods of `PolicyObjective.log_likelihoods`, if they are needed: under the policy
    # that wrote the reply, and under `init_from`.
    old: abc.Sequence[float] = ()
    reference: abc.Sequence[float] = ()

    def to_plain(self) -> dict[str, Any]:
        """Return values that a checkpoint can hold."""
        document = {name: np.asarray(x).tolist() for name, x in self.document._asdict().items()}
        return self._asdict() | {"document": document}

    @classmethod
    def from_plain(cls, values: dict[str, Any]) -> "Rollout":
        fields = values["document"].items()
        document: Any = {name: np.array(x) if isinstance(x, list) else x for name, x in fields}
        return cls(**values)._replace(document=Document(**document))


class Group(NamedTuple):
    """The replies that one round draws for one question, whose rewards are compared."""

    number: int  # within its round
    rollouts: list[Rollout]
    rows: list[Fields]  # as an evaluation would store them, with a `reward` and their `flops`


class RolloutMaker:
    """Has a model answer questions several times each, and compares the replies to each."""

    def __init__(self, config: RunConfig, data: Questions, lm: LanguageModel) -> None:
        """Only the config and the tokenizer of `lm` are read. `groups` is given the weights."""
        self._config = config
        self._data = data
        self._reward = config.build_reward()
        self._costs = flop_costs(lm.config.model)
        self.options = _rollout_options(lm, config.rl, data)
        self._prompt_of = data.task.prompter(data.items, questions.model_info(lm))
        self._max_length = min(config.data.max_length, lm.config.model.context_length)

    def groups(self, lm: LanguageModel, round_number: int, asked: dict[int, int]) -> list[Group]:
        """Return a group for each question, whose id `asked` gives by the number of its group.

        The replies to one prompt are decoded together, so the engine computes its full pages once.
        A prompt that leaves no room for a reply gets no group.
        """
        engine = lm.engine(max(len(asked) * self._config.rl.group_size, 1))
        sequences = {}
        for number, item_id in asked.items():
            seed = self._config.seed, round_number, number
            for sample, request in enumerate(self._requests(lm, item_id, seed)):
                sequences[number, sample] = engine.submit(request)
        for _ in engine.drain():
            pass

        ungraded = [
            {"id": asked[number], "sample": 0, **questions.reply_columns(sequence)}
            for (number, _), sequence in sequences.items()
        ]
        graded = questions.grade_rows(self._data.task, self._data.items, [ungraded])
        rows: dict[int, list[Fields]] = {}
        for ((number, sample), sequence), row in zip(sequences.items(), graded, strict=True):
            flops = self._costs.total(*sequence.work)
            scored = {**row, "sample": sample, "flops": flops}
            rows.setdefault(number, []).append(scored | {"reward": self._score(scored)})

        groups = []
        for number, of_group in rows.items():
            seed = self._config.seed, round_number, number
            rollouts = [
                Rollout(document_of(sequences[number, sample], lm.tokenizer), seed, advantage)
                for sample, advantage in enumerate(advantages(of_group, self._config.rl))
            ]
            groups.append(Group(number, rollouts, of_group))
        return groups

    def _requests(self, lm: LanguageModel, item_id: int, seed: tuple[int, ...]) -> list[Request]:
        prompt = self._prompt_of(self._data.items[item_id])
        room = self._max_length - len(lm.encode(prompt))
        if room < 1:
            return []
        options = dataclasses.replace(self.options, max_tokens=min(self.options.max_tokens, room))
        request = lm.request(prompt, options)
        seeds = np.random.default_rng(seed).integers(2**63, size=self._config.rl.group_size)
        return [
            dataclasses.replace(request, options=dataclasses.replace(options, seed=seed))
            for seed in seeds.tolist()
        ]

    def _score(self, row: Fields) -> float:
        reward = self._reward.score(self._data.items[row["id"]], row)
        if not isinstance(reward, numbers.Real | np.bool_) or not math.isfinite(reward):
            raise MercuryError(
                f"reward={self._reward.name} must return a finite number, got {reward!r:.40}"
            )
        return float(reward)


def advantages(rows: abc.Sequence[Fields], config: RLConfig) -> list[float]:
    """Return how much better than the rest of its group each reply is. All are 0 if none is."""
    rewards = np.array([row["reward"] for row in rows])
    is_right = np.array([row["correct"] for row in rows])
    if config.speed_weight and is_right.any():
        # A wrong reply gains nothing by being quick, or the model would learn to give up.
        passes = np.array([row["forward_passes"] for row in rows])
        rewards = rewards + config.speed_weight * is_right * passes[is_right].min() / passes
    if rewards.std() < _MIN_SPREAD:
        return [0.0] * len(rows)
    centred = rewards - rewards.mean()
    # The second factor turns the group's mean into that of the other replies.
    scale = 1 / rewards.std() if config.advantage == "standardised" else len(rows) / (len(rows) - 1)
    return (scale * np.where(centred < 0, config.weight_of_negatives * centred, centred)).tolist()


def rollout_sampler(lm: LanguageModel, config: RLConfig) -> str:
    """Return the sampler of the rollouts, which must draw from the stream that is the policy."""
    diffusion = lm.config.diffusion
    is_exact = config.likelihood == "grpo"
    if is_exact and not diffusion.predicts_next_token:
        raise MercuryError("this model has no exact likelihood; give rl.likelihood=espo")
    if not is_exact and not diffusion.denoises:
        raise MercuryError("this model has no noisy stream; give rl.likelihood=grpo")
    sampler = config.sampler or ("autoregressive" if is_exact else lm.options().sampler)
    if sampler in SAMPLERS and SAMPLERS[sampler].matches_autoregressive != is_exact:
        wanted = "autoregressive or verified" if is_exact else "a diffusion sampler"
        raise MercuryError(
            f"rl.likelihood={config.likelihood} does not describe replies of {sampler};"
            f" give {wanted} as rl.sampler"
        )
    return sampler


def _rollout_options(lm: LanguageModel, config: RLConfig, data: Questions) -> Options:
    """Return the checkpoint's options, with no filter or penalty between the policy and a draw."""
    sampler, defaults = rollout_sampler(lm, config), lm.config.defaults
    chosen = {
        "sampler": sampler,
        "temperature": config.temperature,
        "top_p": 1.0,
        "max_tokens": defaults.get("max_tokens"),
        "draft_tokens": defaults.get("draft_tokens", _DRAFT_TOKENS)
        if sampler == "verified"
        else None,
    }
    options = questions.with_task_defaults(data.task, lm.config.chat, given(chosen))
    return lm.options(**PLAIN_SAMPLING | options)
