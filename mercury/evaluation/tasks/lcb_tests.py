"""Decode and store the tests of LiveCodeBench's problems.

A row holds its public and its private tests as two texts. Each is a JSON list of objects with an
`input` and an `output`, or the base64 of a compressed pickle of that JSON text.
"""

import base64
import dataclasses
import functools
import hashlib
import io
import json
import os
import pickle
import tempfile
import zlib
from typing import IO, NoReturn

from mercury.errors import MercuryError, first_line

MAX_BYTES = 2**30  # The limit on one row of the data, and on its tests once they are decompressed.

Case = tuple[str, str]  # An input, and the output that is expected.


@dataclasses.dataclass(frozen=True)
class StoredTests:
    """One problem's tests. A release's run to gigabytes, so they wait on disk until they run."""

    function_name: str | None  # What the tests call. If None, the program reads standard input.
    sha256: str
    size_and_offset: tuple[int, int] = dataclasses.field(repr=False)
    file: IO[bytes] = dataclasses.field(repr=False, compare=False)

    @classmethod
    def store(cls, function_name: str | None, public: str, private: str) -> "StoredTests":
        """Append a row's two encoded texts to the temporary file, and return a handle to them."""
        data = json.dumps([public, private]).encode()
        file = _temporary_file()
        offset = file.tell()
        file.write(data)
        file.flush()
        return cls(function_name, hashlib.sha256(data).hexdigest(), (len(data), offset), file)

    def cases(self) -> list[Case]:
        """Return the public cases and then the private ones. Threads may call this at once."""
        size, offset = self.size_and_offset
        public, private = json.loads(os.pread(self.file.fileno(), size, offset))
        return decode_cases(public) + decode_cases(private)


def decode_cases(text: str) -> list[Case]:
    """Return the cases of one encoded text. No code in a pickle is run."""
    try:
        is_pickled = bool(text.strip()) and not text.lstrip().startswith("[")
        if is_pickled:
            data = zlib.decompressobj().decompress(base64.b64decode(text), MAX_BYTES)
            text = _DataOnlyUnpickler(io.BytesIO(data)).load()
        cases = [(case["input"], case["output"]) for case in json.loads(text or "[]")]
        if not all(isinstance(part, str) for case in cases for part in case):
            raise TypeError("an input or an output is not text")
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise MercuryError(f"cannot read a problem's tests: {first_line(error):.120}") from error
    return cases


class _DataOnlyUnpickler(pickle.Unpickler):
    """Refuses to import anything, which is the only way in which a pickle can run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"they name {module}.{name}, and no code is run")


def start_new_file() -> None:
    """Store further tests from offset 0, since the offsets are part of the hash of the data."""
    _temporary_file.cache_clear()


@functools.cache
def _temporary_file() -> IO[bytes]:
    return tempfile.TemporaryFile()  # It has no name, so a kill leaves nothing behind.
