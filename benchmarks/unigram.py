"""What a model that ignores context scores on a run's held-out text: the bar for its bound.

    python benchmarks/unigram.py runs/pretrain_tiny/export text.txt

It assumes that the run had the default `data.validation_share` and `data.separator`.
"""

import argparse

import numpy as np

from mercury.data.examples import texts_of
from mercury.data.source import DataConfig, Source, Split
from mercury.text.tokenizer import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("text")
    arguments = parser.parse_args()
    tokenizer, source = Tokenizer.load(arguments.export), Source(DataConfig(arguments.text))

    def tokens(split: Split) -> list[int]:
        texts = (text for example in source.examples(split) for text in texts_of(example))
        return [token for text in texts for token in (*tokenizer.encode(text), tokenizer.end_id)]

    counts = np.bincount(tokens("train"), minlength=len(tokenizer)) + 1
    nats = -np.log(counts / counts.sum())[tokens("validation")]
    print(f"unigram model: {nats.mean():.3f} nats per token on {len(nats)} held-out tokens")


if __name__ == "__main__":
    main()
