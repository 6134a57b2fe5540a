"""Data sets on the Hugging Face hub. Their rows are streamed once into a local file."""

import gzip
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from mercury.atomic import made_once
from mercury.data.files import cached
from mercury.data.rows import Fields
from mercury.errors import MercuryError, first_line

_NAME = re.compile(
    r"hf:(?P<repository>[^:@]+)(?::(?P<subset>[^:@]*))?(?::(?P<split>[^:@]+))?"
    r"(?:@(?P<revision>.+))?"
)


def on_hub(name: str) -> bool:
    return name.startswith("hf:")


def stream_rows(name: str) -> Iterator[Fields]:
    """`name` is `hf:owner/name[:subset[:split]][@revision]`."""
    import datasets

    if not (match := _NAME.fullmatch(name)) or name.startswith("hf:/"):
        raise MercuryError(f"write a hub data set as hf:owner/name[:subset[:split]], got {name}")
    try:
        yield from datasets.load_dataset(
            match["repository"],
            match["subset"] or None,
            split=match["split"] or "train",
            revision=match["revision"],
            streaming=True,
        )
    except Exception as error:  # the hub client has no common base for its errors
        raise MercuryError(f"cannot fetch {name}: {first_line(error):.160}") from error


def local_copy(name: str, limit: int | None, folder: Path) -> Path:
    """Only the first `limit` rows are fetched. The copy stays, so a resume reads the same data."""

    def write(path: Path) -> None:
        # With no name and no time in its header, the same rows give the same file.
        with path.open("wb") as raw, gzip.GzipFile("", "wb", 1, raw, mtime=0) as file:
            for row in itertools.islice(stream_rows(name), limit):
                file.write(json.dumps(row, default=lambda _: None).encode() + b"\n")

    return made_once(cached(folder, (name, limit), ".jsonl.gz"), write)
