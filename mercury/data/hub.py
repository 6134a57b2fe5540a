"""Data sets on the Hugging Face hub, named `hf:owner/name[:subset[:split]][@revision]`."""

import contextlib
import gzip
import itertools
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mercury.atomic import made_once, replacing
from mercury.data.files import cache_path
from mercury.data.rows import Fields
from mercury.errors import MercuryError, first_line

RECORDS_PER_PART = 100_000
_RECORDS = "records.jsonl.gz"
_POSITION = "position.json"
_HUB_NAME = re.compile(
    r"hf:(?P<repository>[^:@]+)(?::(?P<subset>[^:@]*))?(?::(?P<split>[^:@]+))?"
    r"(?:@(?P<revision>.+))?"
)


def on_hub(name: str) -> bool:
    """Return whether `name` is a data set on the hub, and not a local path."""
    return name.startswith("hf:")


def default_cache_dir() -> Path:
    """Return the cache folder of the `datasets` library, within which Mercury has its own."""
    import datasets

    return Path(datasets.config.HF_DATASETS_CACHE)


def cached_rows(name: str) -> Iterator[Fields]:
    """Yield all records of a hub data set. After the first time, this needs no network."""
    with gzip.open(local_copy(name, None, default_cache_dir() / "mercury")) as file:
        yield from map(json.loads, file)


def local_copy(name: str, limit: int | None, folder: Path) -> Path:
    """Return a JSONL file in `folder` with the first `limit` records of a hub data set.

    The records are fetched only once, so a resumed run reads the same data. They come in parts,
    and a download that was interrupted goes on after its last whole part.
    """
    target = cache_path(folder, (name, limit), ".jsonl.gz")
    parts = target.with_suffix(".parts")

    def write(path: Path) -> None:
        _fetch_parts(name, limit, parts)
        # With no name and no time in the gzip header, the same records give the same file hash.
        with (
            path.open("wb") as raw,
            gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=raw, mtime=0) as file,
        ):
            for part in sorted(parts.glob("[0-9]*")):
                with gzip.open(part / _RECORDS) as lines:
                    file.writelines(lines)

    made_once(target, write)
    shutil.rmtree(parts, ignore_errors=True)
    return target


def _fetch_parts(name: str, limit: int | None, parts: Path) -> None:
    """Write a folder for each part, with its records and the stream's position after them."""
    finished = sorted(parts.glob("[0-9]*"))
    if finished and not (finished[-1] / _POSITION).exists():
        return  # Only the last part of all has no position.
    with _fetching(name):
        dataset = _open_stream(name)
        if finished:
            dataset.load_state_dict(json.loads((finished[-1] / _POSITION).read_text()))
    wanted = None if limit is None else max(limit - len(finished) * RECORDS_PER_PART, 0)
    records = itertools.islice(_records(name, dataset), wanted)
    for number in itertools.count(len(finished)):
        count = 0
        with replacing(parts / f"{number:06}") as part:
            part.mkdir()
            with gzip.open(part / _RECORDS, "wb", compresslevel=1) as file:
                for record in itertools.islice(records, RECORDS_PER_PART):
                    # A value that JSON cannot hold, such as an image, is written as null.
                    file.write(json.dumps(record, default=lambda _: None).encode() + b"\n")
                    count += 1
            if count == RECORDS_PER_PART:
                (part / _POSITION).write_text(json.dumps(dataset.state_dict()))
        if count < RECORDS_PER_PART:
            return


def _open_stream(name: str) -> Any:
    import datasets

    match = _HUB_NAME.fullmatch(name)
    if match is None or name.startswith("hf:/"):
        raise MercuryError(f"write a hub data set as hf:owner/name[:subset[:split]], got {name}")
    return datasets.load_dataset(
        match["repository"],
        match["subset"] or None,
        split=match["split"] or "train",
        revision=match["revision"],
        streaming=True,
    )


def _records(name: str, dataset: Any) -> Iterator[Fields]:
    with _fetching(name):
        yield from dataset


@contextlib.contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except MercuryError:
        raise
    except Exception as error:  # The hub client's errors have no common base class.
        raise MercuryError(f"cannot fetch {name}: {first_line(error):.160}") from error
