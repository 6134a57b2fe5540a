"""One small masked diffusion model captions, draws and inpaints handwritten digits.

    python examples/digits/digits.py runs/digits

A row is a caption of one token and then 64 pixel tokens. The model learns to fill in any masked
part of a row, so the three uses differ only in their template. This demonstrates joint masked
diffusion on Mercury's public API. It is no vision-language model.

The pictures are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin
and C. Kaynak (UCI Machine Learning Repository, 1998; CC BY 4.0). This needs scikit-learn.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import mercury

CAPTIONS = "zero one two three four five six seven eight nine".split()
NUM_PIXELS = 8 * 8
NUM_SHADES = 17
# A pixel's shade is its token's id. The captions follow, and then the token that starts a row.
TOKENS = [*(f"<{shade}>" for shade in range(NUM_SHADES)), *CAPTIONS, "<start>"]
START = len(TOKENS) - 1
UNKNOWN = -1  # This marks a pixel that is to be inpainted.

# These biases keep each gap to its own kind of token.
_ONLY_CAPTIONS = dict.fromkeys(range(NUM_SHADES), -100)
_ONLY_PIXELS = dict.fromkeys(range(NUM_SHADES, START), -100)
_DRAWING: dict[str, Any] = {
    "sampler": "first_hitting",
    "refinement_steps": 32,
    "temperature": 1.0,
    "logit_bias": _ONLY_PIXELS,
}


class Digits(NamedTuple):
    """N pictures, [N, 64] in shades from 0 to 16, and the digit that each shows, [N]."""

    pictures: np.ndarray
    labels: np.ndarray


def load_splits() -> tuple[Digits, Digits]:
    """Return the pictures to train on, and the fifth of them that is held out."""
    pictures, labels = load_digits(return_X_y=True)
    indices = np.arange(len(labels))
    train, held_out = (
        Digits(pictures[part].astype(int), labels[part])
        for part in train_test_split(indices, test_size=0.2, random_state=0, stratify=labels)
    )
    return train, held_out


def train(digits: Digits, folder: Path, options: Sequence[str] = ()) -> Any:
    """Write the tokenizer and the rows, train with `mercury train`, and return the model."""
    words = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=TOKENS[START])
    tokenizer.save_pretrained(folder / "words")
    with (folder / "rows.jsonl").open("w") as file:
        for picture, label in zip(*digits, strict=True):
            row = [START, NUM_SHADES + int(label), *picture.tolist()]
            print(json.dumps({"input_ids": row}), file=file)

    command = [sys.executable, "-m", "mercury", "train", "experiment=digits", *options]
    command += [f"data.path={folder}/rows.jsonl", f"data.tokenizer={folder}/words"]
    plugin = {"MERCURY_PLUGINS": str(Path(__file__).with_name("plugin"))}
    subprocess.run([*command, f"run_dir={folder}/run"], env=os.environ | plugin, check=True)
    return mercury.load(folder / "run/export")


def caption(lm: Any, picture: np.ndarray) -> str:
    reply = lm.generate([START], template=[1, picture], temperature=0, logit_bias=_ONLY_CAPTIONS)
    return TOKENS[reply.token_ids[0]]


def draw(lm: Any, word: str, count: int) -> np.ndarray:
    """Return `count` pictures of the caption `word`, as [count, 64]."""
    replies = lm.generate(
        [[START]] * count, template=[word, NUM_PIXELS], seed=list(range(count)), **_DRAWING
    )
    return np.array([reply.token_ids[1:] for reply in replies])


def inpaint(lm: Any, word: str, picture: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return `picture` with its `UNKNOWN` pixels filled in, to suit the caption `word`."""
    pixels = [1 if shade == UNKNOWN else [shade] for shade in picture.tolist()]
    return np.array(
        lm.generate([START], template=[word, *pixels], seed=seed, **_DRAWING).token_ids[1:]
    )


def measure(lm: Any, train: Digits, held_out: Digits, drawings: int = 50) -> dict[str, float]:
    """Score the captions, and `drawings` pictures of each digit by a classifier of another kind.

    A model that only recalled its data would draw pictures at a distance of zero from it.
    """
    captions = [CAPTIONS.index(caption(lm, picture)) for picture in held_out.pictures]
    drawn = np.concatenate([draw(lm, word, drawings) for word in CAPTIONS])
    asked = np.repeat(range(len(CAPTIONS)), drawings)
    judge = SVC().fit(*train)

    def distances(pictures: np.ndarray) -> np.ndarray:
        return pairwise_distances_argmin_min(pictures, train.pictures)[1]

    return {
        "held-out pictures that are captioned rightly": np.mean(captions == held_out.labels),
        "held-out pictures that the classifier gets right": judge.score(*held_out),
        "drawings that the classifier agrees with": judge.score(drawn, asked),
        "drawings that copy a training picture": np.mean(distances(drawn) == 0),
        "median distance to the nearest training picture: drawings": np.median(distances(drawn)),
        "the same for held-out pictures": np.median(distances(held_out.pictures)),
    }


def main(folder: str = "runs/digits", *options: str) -> None:
    training, held_out = load_splits()
    lm = train(training, Path(folder), options)
    for name, value in measure(lm, training, held_out).items():
        print(f"{value:7.3f}  {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
