"""An evaluation's folder: `results.json` and `samples.jsonl`. `docs/api.md` has the format."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import mercury
from mercury.atomic import replacing
from mercury.errors import MercuryError, first_line

FORMAT_VERSION = 1
RESULTS, SAMPLES = "results.json", "samples.jsonl"


class Outcome(NamedTuple):
    figures: dict[str, Any]
    samples: list[dict[str, Any]]


def claim_folder(folder: Path, settings: Mapping[str, Any], context: Mapping[str, Any]) -> None:
    """A repeat may replace its own results, and nothing may replace another evaluation's."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / RESULTS).exists():
        return
    settings = json.loads(json.dumps(settings))
    old = read_results(folder / RESULTS)
    for name, value in old["settings"].items():
        if settings.get(name) != value:
            raise MercuryError(
                f"{folder} holds results for {name}={value}, not {settings.get(name)};"
                " give another run_dir"
            )
    for name in ("data", "weights"):
        if old.get(name) != context.get(name):
            raise MercuryError(f"{folder} holds results for other {name}; give another run_dir")


def write_results(
    folder: Path, outcome: Outcome, settings: Mapping[str, Any], context: Mapping[str, Any]
) -> dict[str, Any]:
    figures = {  # JSON has no NaN
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in outcome.figures.items()
    }
    results = {"format_version": FORMAT_VERSION, "task": settings["task"], **figures}
    results |= {"settings": settings, **context, "mercury_version": mercury.__version__}
    with replacing(folder / SAMPLES) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(sample) + "\n" for sample in outcome.samples)
    with replacing(folder / RESULTS) as scratch:
        scratch.write_text(json.dumps(results, indent=2) + "\n")
    return results


def read_results(path: Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MercuryError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(results, dict) or not isinstance(results.get("settings"), dict):
        raise MercuryError(f"{path} is not the result of a Mercury evaluation")
    if (version := results.get("format_version")) != FORMAT_VERSION:
        raise MercuryError(f"{path} has format version {version}; upgrade Mercury")
    return results
