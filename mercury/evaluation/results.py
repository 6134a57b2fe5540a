"""An evaluation's folder, with `results.json` and `samples.jsonl`. `docs/api.md` has the format.

Rows are appended to `samples.jsonl` as they finish, so a run that is killed can resume. Until the
last row is written, `unfinished.json` holds the settings under which the rows were made.
"""

import functools
import hashlib
import json
import math
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import mercury
from mercury.atomic import replacing
from mercury.data.files import same_file
from mercury.data.rows import Fields, json_line
from mercury.errors import MercuryError, first_line
from mercury.registry import plugin_folders

FORMAT_VERSION = 1
RESULTS = "results.json"
SAMPLES = "samples.jsonl"
UNFINISHED = "unfinished.json"

# A run may resume on another machine or with other code. That entry then becomes `SEVERAL`.
_MAY_CHANGE_ON_RESUME = ("machine", "code")
SEVERAL = "several"
_LATER_SETTINGS = "attention", "mask_token_id"  # The first release used them without a record.
_PATH_SETTINGS = (
    "checkpoint",
    "draft_model",
    "tokenizer",
    "predictions",
    "task.path",
    "task.shots_path",
)

Results = dict[str, Any]  # The content of a `results.json`.


class ResultsWriter:
    """Writes one evaluation's folder, and resumes from the rows that are already there.

    `metadata` is all of `results.json` except the metrics: the settings, and the hashes of the data
    and the weights. A folder that holds an evaluation with other metadata is refused, so nothing
    is ever overwritten by different results. Given `predictions` to grade, the saved rows are made
    again, and must therefore be among them.
    """

    def __init__(
        self, folder: Path, metadata: Mapping[str, Any], predictions: Sequence[Fields] | None = None
    ) -> None:
        self._folder = folder
        # The round trip turns tuples into lists, so that the values compare equal to saved ones.
        self._metadata = json.loads(json.dumps(metadata))
        self._metadata |= {"mercury_version": mercury.__version__, "code": _code_version()}
        self._previous = _read_previous_metadata(folder)
        self.rows: list[Fields] = []

        saved_rows = read_samples(folder) if (folder / SAMPLES).exists() else []
        if self._previous is not None and (saved_rows or (folder / RESULTS).exists()):
            self._refuse_other_evaluation(self._previous)
            if predictions is None:
                self.rows = saved_rows
            elif not set(map(_reply_of, saved_rows)) <= set(map(_reply_of, predictions)):
                raise MercuryError(
                    f"{folder} holds results for other predictions; give another run_dir"
                )

    def append(self, rows: Iterable[Fields]) -> Iterator[Fields]:
        """Add `rows` to `samples.jsonl`, and yield each one once it has been written."""
        if self.rows and self._previous:
            for name in _MAY_CHANGE_ON_RESUME:
                if _identity(self._previous, name) != _identity(self._metadata, name):
                    self._metadata[name] = SEVERAL
        self._previous = None
        self._write_json(UNFINISHED, {"format_version": FORMAT_VERSION, **self._metadata})
        self._rewrite_samples()  # This drops a last line that a kill left incomplete.
        with (self._folder / SAMPLES).open("ab") as file:
            for row in rows:
                file.write(json_line(row))
                file.flush()
                self.rows.append(row)
                yield row

    def finish(self, metrics: Mapping[str, Any]) -> Results:
        """Write `results.json` with these `metrics`, and return its content."""
        metadata = dict(self._metadata)
        if self._previous is not None:
            # Nothing was appended, so every row is from the earlier run's machine and code.
            for name in _MAY_CHANGE_ON_RESUME:
                if name in self._previous:
                    metadata[name] = self._previous[name]
        results = {
            "format_version": FORMAT_VERSION,
            "task": metadata["settings"]["task"],
            **_null_for_non_finite(metrics),
            **metadata,
        }
        self._rewrite_samples()
        self._write_json(RESULTS, results)
        (self._folder / UNFINISHED).unlink(missing_ok=True)
        return results

    def _refuse_other_evaluation(self, previous: Results) -> None:
        settings = self._metadata["settings"]
        for name in dict.fromkeys([*previous["settings"], *settings]):
            old_value, new_value = previous["settings"].get(name), settings.get(name)
            if name in _LATER_SETTINGS and name not in previous["settings"]:
                continue
            if name in _PATH_SETTINGS and same_file(old_value, new_value):
                continue
            extends_the_run = name == "limit" and old_value and (new_value or math.inf) > old_value
            if new_value != old_value and not extends_the_run:
                raise MercuryError(
                    f"{self._folder} holds results for {name}={old_value}, not {new_value};"
                    " give another run_dir"
                )
        for name in ("data", "weights"):
            if previous.get(name) != self._metadata.get(name):
                raise MercuryError(
                    f"{self._folder} holds results for other {name}; give another run_dir"
                )

    def _rewrite_samples(self) -> None:
        with replacing(self._folder / SAMPLES) as scratch, scratch.open("wb") as file:
            file.writelines(map(json_line, self.rows))

    def _write_json(self, name: str, values: Mapping[str, Any]) -> None:
        with replacing(self._folder / name) as scratch:
            scratch.write_bytes(json_line(values, indent=2))


def read_results(path: Path) -> Results:
    """Return the content of a `results.json` or an `unfinished.json`."""
    try:
        results = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MercuryError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(results, dict) or not isinstance(results.get("settings"), dict):
        raise MercuryError(f"{path} is not the result of a Mercury evaluation")
    version = results.get("format_version")
    if version != FORMAT_VERSION:
        raise MercuryError(f"{path} has format version {version}; upgrade Mercury")
    return results


def read_samples(folder: Path) -> list[Fields]:
    """Return the rows of a folder's `samples.jsonl`, less a last line that a kill cut short."""
    rows = []
    with (folder / SAMPLES).open("rb") as file:
        for line_number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict) and isinstance(row.get("id"), int):
                rows.append(row)
            elif line.strip() and line.endswith(b"\n"):
                raise MercuryError(f"{folder / SAMPLES}:{line_number}: not a row of results")
    return rows


def _read_previous_metadata(folder: Path) -> Results | None:
    """Return what the last evaluation in `folder` recorded, or None if there was none."""
    for name in (UNFINISHED, RESULTS):
        if (folder / name).exists():
            return read_results(folder / name)
    if (folder / SAMPLES).exists():
        raise MercuryError(f"{folder} holds a {SAMPLES} of its own; give another run_dir")
    return None


def _reply_of(row: Fields) -> tuple[Any, ...]:
    return row["id"], row.get("sample", 0), row.get("text")


def _identity(metadata: Results, name: str) -> Any:
    """Return what identifies the machine or the code: the name of one, the hash of the other."""
    value = metadata.get(name)
    return value["sha256"] if isinstance(value, dict) else value


def _null_for_non_finite(value: Any) -> Any:
    """Replace NaN and infinity with None at any depth, since JSON has neither."""
    if isinstance(value, Mapping):
        return {name: _null_for_non_finite(inner) for name, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


@functools.cache
def _code_version() -> dict[str, str | None]:
    """Return the commit, if there is one, and a hash of the package's source and the plugins'.

    The hash tells edited code apart, which neither a version nor a commit does.
    """
    package = Path(mercury.__file__).parent
    plugins = sorted(path for folder in plugin_folders() for path in folder.glob("*.py"))
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")) + plugins:
        digest.update(path.read_bytes())
    commit = None
    if (package.parent / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(package), "rev-parse", "HEAD"]
        commit = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return {"commit": commit or None, "sha256": digest.hexdigest()}
