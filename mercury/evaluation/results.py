"""An evaluation's folder: `results.json` and `samples.jsonl`. `docs/api.md` has the format.

Rows are appended as they finish. Until the last one, `unfinished.json` says what they are rows of.
"""

import functools
import hashlib
import json
import math
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mercury
from mercury.atomic import replacing
from mercury.data.rows import Fields
from mercury.errors import MercuryError, first_line
from mercury.registry import plugin_folders

FORMAT_VERSION = 1
RESULTS, SAMPLES, UNFINISHED = "results.json", "samples.jsonl", "unfinished.json"
SEVERAL = "several"  # for the machine or the code of a run that was resumed on another
_ORIGINS = "machine", "code"

Results = dict[str, Any]


class Journal:
    """A repeat continues its own rows, and nothing replaces another evaluation's."""

    def __init__(self, folder: Path, record: Mapping[str, Any], resume: bool) -> None:
        self._folder, self.record = folder, json.loads(json.dumps(record))
        self.record |= {"mercury_version": mercury.__version__, "code": _code()}
        self.rows: list[Fields] = []
        earlier = next((p for name in (UNFINISHED, RESULTS) if (p := folder / name).exists()), None)
        if earlier is None and (folder / SAMPLES).exists():
            raise MercuryError(f"{folder} holds a {SAMPLES} of its own; give another run_dir")
        self._earlier = None if earlier is None else read_results(earlier)
        rows = read_samples(folder) if (folder / SAMPLES).exists() else []
        if self._earlier is not None and (rows or (folder / RESULTS).exists()):
            self._compare(self._earlier)
            self.rows = rows if resume else []

    def _compare(self, old: Results) -> None:
        new = self.record["settings"]
        for name, value in old["settings"].items():
            longer = name == "limit" and value and (new[name] or math.inf) > value
            if new.get(name) != value and not longer:
                raise MercuryError(
                    f"{self._folder} holds results for {name}={value}, not {new.get(name)};"
                    " give another run_dir"
                )
        for name in ("data", "weights"):
            if old.get(name) != self.record.get(name):
                raise MercuryError(
                    f"{self._folder} holds results for other {name}; give another run_dir"
                )

    def extend(self, rows: Iterable[Fields]) -> Iterator[Fields]:
        """Yields each row once it is written."""
        for name in _ORIGINS:
            if (
                self.rows
                and self._earlier
                and _origin(self._earlier, name) != _origin(self.record, name)
            ):
                self.record[name] = SEVERAL
        self._earlier = None
        self._write(UNFINISHED, {"format_version": FORMAT_VERSION, **self.record})
        self._write_rows()  # without a last line that a kill has torn
        with (self._folder / SAMPLES).open("a", encoding="utf-8") as file:
            for row in rows:
                print(json.dumps(row), file=file, flush=True)
                self.rows.append(row)
                yield row

    def finish(self, figures: Mapping[str, Any]) -> Results:
        record = dict(self.record)
        if self._earlier is not None:  # which made every row
            record |= {k: self._earlier[k] for k in _ORIGINS if k in self._earlier}
        task = self.record["settings"]["task"]
        results = {"format_version": FORMAT_VERSION, "task": task, **_finite(figures), **record}
        self._write_rows()
        self._write(RESULTS, results)
        (self._folder / UNFINISHED).unlink(missing_ok=True)
        return results

    def _write_rows(self) -> None:
        with replacing(self._folder / SAMPLES) as scratch, scratch.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in self.rows)

    def _write(self, name: str, values: Mapping[str, Any]) -> None:
        with replacing(self._folder / name) as scratch:
            scratch.write_text(json.dumps(values, indent=2) + "\n")


def read_results(path: Path) -> Results:
    try:
        results = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MercuryError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(results, dict) or not isinstance(results.get("settings"), dict):
        raise MercuryError(f"{path} is not the result of a Mercury evaluation")
    if (version := results.get("format_version")) != FORMAT_VERSION:
        raise MercuryError(f"{path} has format version {version}; upgrade Mercury")
    return results


def read_samples(folder: Path) -> list[Fields]:
    rows = []
    with (folder / SAMPLES).open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict) and isinstance(row.get("id"), int):
                rows.append(row)
            elif line.strip() and line.endswith(b"\n"):  # or else a kill has torn it
                raise MercuryError(f"{folder / SAMPLES}:{number}: not a row of results")
    return rows


def _origin(record: Results, name: str) -> Any:
    value = record.get(name)
    return value["sha256"] if isinstance(value, dict) else value


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {name: _finite(inner) for name, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


@functools.cache
def _code() -> dict[str, str | None]:
    """The hash tells edited code apart, which a version and a commit do not."""
    package, digest, commit = Path(mercury.__file__).parent, hashlib.sha256(), None
    plugins = sorted(path for folder in plugin_folders() for path in folder.glob("*.py"))
    for path in sorted(package.rglob("*.py")) + plugins:
        digest.update(path.read_bytes())
    if (package.parent / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(package), "rev-parse", "HEAD"]
        commit = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return {"commit": commit or None, "sha256": digest.hexdigest()}
