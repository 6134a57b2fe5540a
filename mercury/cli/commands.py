"""The table of commands, and how each one's arguments reach its module.

Most modules have a `run_job(job)`. Such a module is imported only once Hydra has accepted the
arguments, so `--cfg job` and a misspelt option are answered without waiting for PyTorch.
"""

import dataclasses
import importlib

from mercury.cli.arguments import flags_as_overrides, name_the_model, take_text_options
from mercury.cli.options import TEXT_OPTIONS


@dataclasses.dataclass(frozen=True)
class Command:
    """One command. Its module in this package and its file in `conf/` have its name."""

    summary: str
    # The module has a `main(arguments)`, which does the parsing itself, in place of `run_job`.
    has_main: bool = False
    # The options whose values are taken exactly as typed.
    text_options: tuple[str, ...] = ()
    # The options that bare words stand for, in order. Such a command also takes `--name value`.
    positional: tuple[str, ...] = ()
    # A first bare word is a preset or a checkpoint.
    takes_model_word: bool = False
    sweeps: bool = False
    # This follows "out of memory" in an error.
    memory_advice: str = (
        "try dtype=bfloat16, quantize=int8, kv_cache=fp8, or a lower batch_size or kv_budget"
    )
    # If an argument starts with one of these, the command's config is `NAME_training.yaml`.
    training_options: tuple[str, ...] = ()

    def run(self, config_name: str, arguments: list[str]) -> None:
        """Run the command whose module and config file are called `config_name`."""
        module_name = f"mercury.cli.{config_name}"
        if self.has_main:
            importlib.import_module(module_name).main(arguments)
            return

        from mercury.cli.launch import Job, launch  # `--help` does not import Hydra.

        texts, arguments = take_text_options(arguments, self.text_options)
        if self.positional:
            arguments = flags_as_overrides(arguments, self.positional)
        if self.takes_model_word:
            arguments = name_the_model(arguments)

        def run_job(job: Job) -> None:
            importlib.import_module(module_name).run_job(job._replace(values=job.values | texts))

        if any(argument.startswith(self.training_options) for argument in arguments):
            config_name += "_training"
        launch(config_name, arguments, run_job, self.sweeps)


COMMANDS = {
    "data": Command("show what a run would train on", sweeps=True),
    "train": Command(
        "train a model and export it",
        has_main=True,
        memory_advice=(
            "lower trainer.micro_batch_tokens or data.max_length, or try"
            " trainer.gradient_checkpointing=true, trainer=fsdp or lora.rank; mercury info with the"
            " same options estimates the need"
        ),
    ),
    "sample": Command("generate text from an export", text_options=("prompt", *TEXT_OPTIONS)),
    "chat": Command(
        "talk with a model in the terminal",
        text_options=("system", *TEXT_OPTIONS),
        positional=("checkpoint",),
    ),
    "evaluate": Command("score an export or saved predictions on a task", has_main=True),
    "serve": Command(
        "answer OpenAI's and Inception's API, with a playground",
        text_options=("api_key", "name", "host", *TEXT_OPTIONS),
        positional=("checkpoint",),
    ),
    "tune": Command(
        "save the fastest decoding that keeps a task's accuracy", text_options=TEXT_OPTIONS
    ),
    "calibrate": Command("fit an export's temperature schedule"),
    "report": Command("merge evaluations into tables and plots", has_main=True),
    "lm-eval": Command("run a task of lm-evaluation-harness", has_main=True),
    "bench": Command("time the engine on a preset or a checkpoint", takes_model_word=True),
    "info": Command(
        "print what a preset, a checkpoint or a training run costs",
        takes_model_word=True,
        sweeps=True,
        training_options=("experiment=", "trainer", "init_from="),
    ),
    "export": Command(
        "write a copy of a model as an export, in any precision",
        positional=("checkpoint", "output"),
        sweeps=True,
    ),
    "export-triton": Command(
        "write a model repository for Triton Inference Server",
        text_options=("name", *TEXT_OPTIONS),
        positional=("checkpoint", "output"),
    ),
}
