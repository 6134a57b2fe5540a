"""`mercury info`."""

from pathlib import Path

from mercury.cli.configs import CONF
from mercury.cli.launch import Job, launch
from mercury.cli.options import with_family_options
from mercury.errors import MercuryError


def main(arguments: list[str]) -> None:
    launch("info", with_subject(arguments), _info)


def with_subject(arguments: list[str]) -> list[str]:
    """A first bare word is a preset or a checkpoint."""
    if arguments and "=" not in arguments[0] and not arguments[0].startswith("-"):
        subject = arguments[0]
        is_folder = Path(subject).exists() or "/" in subject
        arguments = [f"{'checkpoint' if is_folder else 'model'}={subject}", *arguments[1:]]
    return arguments


def require_subject(checkpoint: str | None, model: object) -> None:
    if checkpoint is None and not model:
        presets = sorted(path.stem for path in (CONF / "model").glob("*.yaml"))
        presets.remove("inherit")
        raise MercuryError(f"give checkpoint=FOLDER, or model= one of {', '.join(presets)}")


def _info(job: Job) -> None:
    from mercury.cli.costs import InfoConfig, describe
    from mercury.schema import build, given

    config = build(InfoConfig, given(with_family_options(job.values)))
    require_subject(config.checkpoint, config.model)
    print(f"{job.swept}\n{describe(config)}\n" if job.swept else describe(config))
