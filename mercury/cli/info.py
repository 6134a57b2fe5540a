"""`mercury info`."""

from pathlib import Path

from mercury.cli.launch import CONF, Job, launch
from mercury.errors import MercuryError


def main(arguments: list[str]) -> None:
    if arguments and "=" not in arguments[0] and not arguments[0].startswith("-"):
        subject = arguments[0]
        is_folder = Path(subject).exists() or "/" in subject
        arguments = [f"{'checkpoint' if is_folder else 'model'}={subject}", *arguments[1:]]
    launch("info", arguments, _info)


def _info(job: Job) -> None:
    from mercury.cli.costs import InfoConfig, describe
    from mercury.schema import build, given

    config = build(InfoConfig, given(job.values))
    if config.checkpoint is None and not config.model:
        presets = sorted(path.stem for path in (CONF / "model").glob("*.yaml"))
        presets.remove("inherit")
        raise MercuryError(f"give checkpoint=FOLDER, or model= one of {', '.join(presets)}")
    print(f"{job.swept}\n{describe(config)}\n" if job.swept else describe(config))
