"""`mercury evaluate` against lm-eval's own GSM8K task on its back end for transformers.

    python benchmarks/lm_eval_agreement.py CHECKPOINT FOLDER [ROWS]

FOLDER holds GSM8K's `train.jsonl` and `test.jsonl`. Both sides are greedy, in float32, with the
first five training rows as worked examples and no chat template.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
import yaml

from mercury.evaluation.executors import ExecutorCache
from mercury.evaluation.results import read_samples
from mercury.evaluation.run import EvaluationConfig, evaluate

SHOTS, MAX_TOKENS = 5, 256


def run_lm_eval(checkpoint: str, files: dict[str, str], rows: int) -> Any:
    task = yaml.safe_load((Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml").read_text())
    task |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
    task |= {"task": "local_gsm8k", "tag": [], "fewshot_config": {"sampler": "first_n"}}
    model = {"pretrained": checkpoint, "dtype": "float32"}
    options = {"limit": rows, "batch_size": 5, "device": "cpu", "num_fewshot": SHOTS}
    return lm_eval.simple_evaluate("hf", model, [task], **options)


def main(checkpoint: str, folder: str, rows: str = "50") -> None:
    files = {split: f"{folder}/{split}.jsonl" for split in ("train", "test")}
    task = {"name": "gsm8k", "path": files["test"], "shots": SHOTS, "shots_path": files["train"]}
    with tempfile.TemporaryDirectory() as run_dir:
        decoding = {"max_tokens": MAX_TOKENS}
        config = EvaluationConfig(
            run_dir, task, checkpoint, limit=int(rows), decoding=decoding, chat=False, device="cpu"
        )
        ours, samples = evaluate(config, ExecutorCache()), read_samples(Path(run_dir))
    other = run_lm_eval(checkpoint, files, int(rows))
    texts = {row["doc_id"]: row["resps"][0][0] for row in other["samples"]["local_gsm8k"]}
    different = [row for row in samples if row["text"] != texts[row["id"]]]
    print(f"{len(samples) - len(different)} of {len(samples)} texts are the same")
    for row in different:
        print(f"  row {row['id']}: {row['text']!r} against {texts[row['id']]!r}")
    scores = other["results"]["local_gsm8k"]
    for name, key in (("strict_accuracy", "strict-match"), ("accuracy", "flexible-extract")):
        print(f"{name} {ours[name]:.1%} against {key} {scores[f'exact_match,{key}']:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
