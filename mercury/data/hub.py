"""Data sets on the Hugging Face hub, named `hf:owner/name[:subset[:split]][@revision]`."""

import gzip
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from mercury.atomic import made_once
from mercury.data.files import cache_path
from mercury.data.rows import Fields
from mercury.errors import MercuryError, first_line

_HUB_NAME = re.compile(
    r"hf:(?P<repository>[^:@]+)(?::(?P<subset>[^:@]*))?(?::(?P<split>[^:@]+))?"
    r"(?:@(?P<revision>.+))?"
)


def on_hub(name: str) -> bool:
    """Return whether `name` is a data set on the hub, and not a local path."""
    return name.startswith("hf:")


def stream_rows(name: str) -> Iterator[Fields]:
    """Yield the records of a hub data set as they are downloaded."""
    import datasets

    match = _HUB_NAME.fullmatch(name)
    if match is None or name.startswith("hf:/"):
        raise MercuryError(f"write a hub data set as hf:owner/name[:subset[:split]], got {name}")
    try:
        yield from datasets.load_dataset(
            match["repository"],
            match["subset"] or None,
            split=match["split"] or "train",
            revision=match["revision"],
            streaming=True,
        )
    except Exception as error:  # The hub client's errors have no common base class.
        raise MercuryError(f"cannot fetch {name}: {first_line(error):.160}") from error


def local_copy(name: str, limit: int | None, folder: Path) -> Path:
    """Return a JSONL file in `folder` with the first `limit` records of a hub data set.

    The records are fetched only once, so a resumed run reads the same data.
    """

    def write(path: Path) -> None:
        # With no name and no time in the gzip header, the same records give the same file hash.
        with (
            path.open("wb") as raw,
            gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=raw, mtime=0) as file,
        ):
            for record in itertools.islice(stream_rows(name), limit):
                # A value that JSON cannot hold, such as an image, is written as null.
                file.write(json.dumps(record, default=lambda _: None).encode() + b"\n")

    return made_once(cache_path(folder, (name, limit), ".jsonl.gz"), write)
