"""The estimate of `mercury info` against the peak resident memory of `mercury train`, on a CPU.

    python benchmarks/memory_estimate.py text.txt
    python benchmarks/memory_estimate.py --table       # the recipes on GPUs, estimated alone

Each run takes two steps, validates, saves and exports. The text must fill at least 16 rows.
"""

import argparse
import os
import subprocess
import sys
import tempfile

from workload import SMOL

from mercury.cli.launch import Job, launch
from mercury.cli.train import run_config
from mercury.schema import ByteSize
from mercury.training.sizing import describe

RUNS = [
    "model=tiny data.batch_size=2 data.max_length=256",
    "model=small data.batch_size=8 data.max_length=512",
    "model=base data.batch_size=2 data.max_length=512 objective=mdlm optimizer=adamw",
    "model=base data.batch_size=4 data.max_length=512 trainer.gradient_checkpointing=true",
    "model=base model.layers=4 model.moe.experts=16 data.batch_size=2 data.max_length=256",
]
# LLaDA-8B's shape, given in full so that nothing is downloaded.
EIGHT_B = "model=large model.layers=32 model.width=4096 model.heads=32 model.kv_heads=32"
EIGHT_B += " model.mlp_width=12288 model.tie_embeddings=false data.vocab_size=126463"
EIGHT_B += (
    " data.path=unread.txt objective=mdlm data.batch_size=64 trainer.gradient_checkpointing=true"
)
GPT2 = "data.tokenizer=null data.vocab_size=50257"
RECIPES = {
    "`owt_mdlm`, `trainer=ddp`": f"experiment=owt_mdlm {GPT2} trainer=ddp",
    "`owt_block`, `trainer=ddp`": f"experiment=owt_block {GPT2} trainer=ddp",
    "an 8B model, `trainer=ddp`": f"{EIGHT_B} trainer=ddp",
    "an 8B model, `trainer=deepspeed`": f"{EIGHT_B} trainer=deepspeed",
    "an 8B model, `trainer=fsdp`": f"{EIGHT_B} trainer=fsdp",
    "`mercury`": f"experiment=mercury {GPT2} trainer.expert_parallel=GPUS",
}
GPUS = 1, 4, 8, 32, 64


def estimated_bytes(options: list[str]) -> int:
    rows: dict[str, str] = {}

    def note(job: Job) -> None:
        rows.update(describe(run_config(job)))

    launch("train", options, note)
    return ByteSize.parse("peak", rows["estimated peak"].partition(",")[0])


def measured_bytes(options: list[str]) -> int:
    """Return the peak of the command's largest process."""
    process = subprocess.Popen(
        [sys.executable, "-m", "mercury", "train", *options], stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, options
    return 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?")
    parser.add_argument("--table", action="store_true")
    arguments = parser.parse_args()
    if arguments.table:
        for name, recipe in RECIPES.items():
            sizes = []
            for count in GPUS:
                options = recipe.replace("GPUS", str(count)).split()
                options += [f"trainer.devices={count}", "trainer.num_nodes=1"]
                sizes.append(f"{estimated_bytes(options) / 1e9:.0f}")
            print("|", " | ".join([name, *sizes]), "|")
        return
    common = [f"data.path={arguments.text}", f"data.tokenizer={SMOL}", "data.limit=400"]
    common += ["device=cpu", "trainer.max_steps=2", "trainer.val_rows=1", "trainer.val_samples=0"]
    common += ["trainer.val_monte_carlo_error=9"]
    for run in RUNS:
        with tempfile.TemporaryDirectory() as run_dir:
            options = [*run.split(), *common, f"run_dir={run_dir}"]
            measured, estimated = measured_bytes(options), estimated_bytes(options)
        ratio = estimated / measured
        print(
            f"{estimated / 1e9:5.2f} against {measured / 1e9:5.2f} GB ({ratio:.2f}x)  {run}",
            flush=True,
        )


if __name__ == "__main__":
    main()
