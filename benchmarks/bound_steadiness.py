"""How far the default likelihood bound moves between seeds, and whether its error says so.

    python benchmarks/bound_steadiness.py runs/a/export runs/a/logs/held_out.jsonl --seeds 100

Each seed measures the bound as `task=perplexity` does. The converged value is the mean of them all.
"""

import argparse

import numpy as np

import mercury
from mercury.evaluation import perplexity
from mercury.evaluation.scores import Z_95
from mercury.evaluation.tasks.perplexity import Perplexity

BATCH_SIZE = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("texts")
    parser.add_argument("--seeds", type=int, default=100)
    arguments = parser.parse_args()
    lm, task = mercury.load(arguments.export), Perplexity(path=arguments.texts)
    diffusion, items = lm.config.diffusion, task.items()

    results = []
    for seed in range(arguments.seeds):
        texts = perplexity.windowed_texts(lm, task, items, seed, None)
        draws = perplexity.choose_draws(lm, diffusion, task, texts, BATCH_SIZE)
        groups = perplexity.likelihood_rows(diffusion, draws, BATCH_SIZE, lm, texts)
        results.append(perplexity.perplexity_metrics([row for rows in groups for row in rows]))

    bounds, errors, counts = (
        np.array([result[name] for result in results])
        for name in ("bound", "bound_monte_carlo_stderr", "draws")
    )
    covered = (abs(bounds - bounds.mean()) <= Z_95 * errors).sum()
    print(f"{len(items)} texts, {results[0]['tokens']} tokens, {np.median(counts):g} draws")
    print(f"bound {bounds.mean():.4f}, from {bounds.min():.4f} to {bounds.max():.4f}")
    print(f"standard deviation {bounds.std(ddof=1):.4f}, reported as {errors.mean():.4f}")
    print(f"the 95% Monte Carlo interval covers the mean in {covered} of {len(bounds)} seeds")


if __name__ == "__main__":
    main()
