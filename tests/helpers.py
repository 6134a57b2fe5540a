"""Small models and shortcuts that several test files use."""

import csv
import functools
import json
import subprocess
import sys
from pathlib import Path

import forked
import lightning
import numpy as np
import pytest
import torch

from mercury.api import LanguageModel
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import Export
from mercury.checkpoint.training_checkpoint import TrainingCheckpoint
from mercury.cli.main import run
from mercury.diffusion.config import DiffusionConfig, ObjectiveConfig
from mercury.diffusion.layout import Document
from mercury.diffusion.schedules import LogLinear
from mercury.kernels import dispatch
from mercury.model.config import ModelConfig
from mercury.model.head import Head
from mercury.model.transformer import Transformer, meta_model
from mercury.model.weights import ALL_ROWS, with_lora_merged
from mercury.text.bpe import train_bpe

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests/cases"
OPENING_LINE = "device: cpu, float32\n"
SMALL = [
    *["model.layers=1", "model.width=32", "model.head_width=8", "model.mlp_width=32"],
    *["data.batch_size=4", "trainer.val_rows=4", "max_tokens=16", "device=cpu"],
    "trainer.val_monte_carlo_error=0.2",
]
QUICK = ["experiment=quickstart", "data.word_problems.count=200", *SMALL]
EXPERTS = ["model.moe.router=sigmoid", "model.moe.expert_width=8", "balance.loss_weight=1"]


def diffusion_config(
    vocab=24, noise="absorbing", block_size=4, schedule=None, logit_shift=False, **objective
):
    mask = vocab - 1 if noise == "absorbing" else None
    schedule = schedule or LogLinear()
    return DiffusionConfig(
        noise, mask, schedule, ObjectiveConfig(**objective), block_size, logit_shift=logit_shift
    )


def random_model(vocab=24, seed=0, context_length=96, **shape):
    """Weights large enough that every part of the model shows in its output."""
    torch.manual_seed(seed)
    shape = {"layers": 2, "width": 32, "kv_heads": 2, "head_width": 8, "mlp_width": 48, **shape}
    model = Transformer(ModelConfig(vocab, context_length, **{"tie_embeddings": False, **shape}))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.25 * torch.randn_like(parameter))
    return model


def language_model(model, diffusion, end_ids=(), tokenizer=None, cache=None, **card):
    export = Export(CheckpointConfig(model.config, diffusion, end_ids, **card), model, tokenizer)
    return LanguageModel(export, cache)


class Scripted:
    """Stands in for the backbone: `logits(tokens, layout, sigma)` gives [T, vocab] for a pass."""

    def __init__(self, vocab, logits, time_conditioning=False):
        self.config = ModelConfig(
            vocab, 512, layers=1, head_width=2, time_conditioning=time_conditioning
        )
        self.head, self.logits, self.selected = Head(torch.eye(vocab)), logits, []
        self.device, self.dtype = torch.device("cpu"), torch.float32

    def __call__(self, tokens, layout, sigma, select, attend=None, report=None, estimate=None):
        layout = type(layout)(*(field.flatten() for field in layout))
        self.selected.append(layout.position[select].tolist())
        sigma = None if sigma is None else sigma.flatten()
        return self.logits(tokens.flatten(), layout, sigma)[select].float()


def reciting(ids, vocab, first=1):
    """A model that is sure of the reply `ids`, which starts at position `first`."""

    def logits(tokens, layout, sigma):
        index = (layout.position + layout.is_clean - first).clamp(0, len(ids) - 1)
        return 50 * torch.eye(vocab)[torch.tensor(ids)[index]]

    return Scripted(vocab, logits)


def c_kernels():
    """They are skipped on a platform that has none. A build that fails is a failure."""
    if sys.platform not in ("linux", "darwin"):
        pytest.skip("the C kernels need Linux or macOS")
    kernels = dispatch.c_kernels()
    assert kernels is not None, "the C kernels found no compiler, did not build, or were wrong"
    return kernels


def document(prompt, answer, **fields):
    target = np.arange(len(prompt) + len(answer)) >= len(prompt)
    return Document(np.array([*prompt, *answer]), target, **fields)


@functools.cache
def byte_tokenizer():
    return train_bpe(["hello world, hello there\n\nuser: hello"] * 3, 300)


def encode_chat(tokenizer, messages):
    return tokenizer.encode_rendered(tokenizer.render_chat(messages))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def load_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def mercury_cli(command, *arguments):
    run(command, list(map(str, arguments)))


def refusal(command, *arguments):
    """The one line with which a command turns its input down."""
    with pytest.raises(SystemExit) as exit_:
        mercury_cli(command, *arguments)
    message = exit_.value.code
    assert message.startswith("error: ") and "\n" not in message
    return message


def interpreter(fresh):
    """The command for a new Python process: a fresh one, or one with its libraries imported."""
    return [sys.executable] if fresh else forked.interpreter()


def python(*arguments, timeout=300, fresh=True, **options):
    """Run Python in a process of its own. `forked.py` says when it need not be a fresh one."""
    command = [*interpreter(fresh), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def logged(run_dir, name):
    files = sorted(run_dir.glob("logs/*/metrics.csv"))
    rows = [row for path in files for row in csv.DictReader(path.read_text().splitlines())]
    return {int(row["step"]): float(row[name]) for row in rows if row.get(name)}


def state_of(run_dir):
    tensors = TrainingCheckpoint(run_dir / "checkpoints/last.ckpt").tensors
    return {name: tensors.read(name) for name in tensors.shapes if "optimizer." not in name}


def merged(model, lora):
    """The plain model that a model with LoRA adapters exports."""
    weights = model.state_dict()
    read = with_lora_merged(lambda name, rows: weights[name][rows], weights, lora.scale)
    plain = {name: read(name, ALL_ROWS) for name in weights if ".lora." not in name}
    result = meta_model(model.config, torch.float32)
    result.load_state_dict(plain, assign=True)
    return result.eval()


class AfterStep(lightning.Callback):
    def __init__(self, action):
        self.action = action

    def on_train_batch_end(self, trainer, module, *_):
        self.action(trainer, module)


class CutOff(BaseException):
    pass


def cut_off_after(step):
    def action(trainer, module):
        if trainer.global_step == step:
            raise CutOff

    return AfterStep(action)


def evaluate(run_dir, *arguments):
    mercury_cli("evaluate", *arguments, f"run_dir={run_dir}")
    return json.loads((run_dir / "results.json").read_text()), load_rows(run_dir / "samples.jsonl")


def regrade(folder, texts, *task):
    """Grade one text for each row from the first on, or pairs of an id and a text."""
    pairs = [one if isinstance(one, tuple) else (n, one) for n, one in enumerate(texts)]
    folder.mkdir(exist_ok=True)
    saved = write_rows(folder / "saved.jsonl", [{"id": n, "text": text} for n, text in pairs])
    return evaluate(folder / "graded", *task, f"predictions={saved}")
