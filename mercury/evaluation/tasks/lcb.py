"""LiveCodeBench's code generation: programs that read their input, and methods that are called."""

import base64
import dataclasses
import datetime
import functools
import hashlib
import io
import json
import os
import pickle
import re
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NoReturn

from mercury.data.rows import Fields, field, text_field
from mercury.errors import MercuryError, first_line
from mercury.evaluation.graders.code import programs_in, same_output
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.tasks.base import Item, first_of, rows_of
from mercury.evaluation.tasks.code import CodeTask, fenced
from mercury.registry import register_class
from mercury.text.tokenizer import Message

_REPOSITORY, _REVISION = (
    "livecodebench/code_generation_lite",
    "0fe84c3912ea0c4d4a78037083943e8f0c4dd505",
)
_LATEST = 6
_MOST_BYTES = 2**30  # of one row, and of its tests once unpacked
_CHECKED_EARLY = 2**20  # larger tests are unpacked only when they are run

# What the benchmark's programs may assume. `builtins` comes late, to take `pow` back from `math`.
_STARRED = "string re datetime collections heapq bisect copy math random statistics itertools"
_STARRED += " functools operator io sys json builtins typing"
_PREAMBLE = "".join(f"from {name} import *\n" for name in _STARRED.split())
_PREAMBLE += f"import {', '.join(_STARRED.split())}\n"

# Each call has the time limit to itself: the alarm ends the process.
_CALLS = """
def _run_tests(name, cases, seconds, scope):
    import json, signal
    call = getattr(scope["Solution"](), name) if "Solution" in scope else scope[name]
    for arguments, wanted in cases:
        values = [json.loads(line) for line in arguments.strip().split("\\n")]
        signal.setitimer(signal.ITIMER_REAL, seconds)
        found = call(*values)
        signal.setitimer(signal.ITIMER_REAL, 0)
        if not (list(found) if isinstance(found, tuple) else found) == json.loads(wanted):
            raise SystemExit("wrong answer")
_run_tests({!r}, {!r}, {!r}, globals())
"""


@dataclasses.dataclass(frozen=True)
class Tests:
    """A release's tests run to gigabytes, so they wait on disk."""

    function: str | None
    sha256: str
    place: tuple[int, int] = dataclasses.field(repr=False)  # a size and an offset

    @classmethod
    def of(cls, function: str | None, public: str, private: str) -> "Tests":
        data, file = json.dumps([public, private]).encode(), _waiting_room()
        place = len(data), file.tell()
        file.write(data)
        file.flush()
        return cls(function, hashlib.sha256(data).hexdigest(), place)

    def cases(self) -> list[tuple[str, str]]:
        parts = json.loads(os.pread(_waiting_room().fileno(), *self.place))
        return [case for part in parts for case in _cases(part)]


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class LiveCodeBench(CodeTask):
    name = "lcb"
    max_tokens = 2000
    usual_timeout = 6
    columns = "question_content", "public_test_cases", "private_test_cases"

    release: str | None = None
    start_date: str | None = None
    end_date: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("start_date", "end_date"):
            if date := getattr(self, name):
                object.__setattr__(self, name, _date(f"task.{name}", date))

    def sources(self) -> list[str]:
        if self.path and not self.release:
            return [self.path]
        names = _files_of(self.release or "release_latest")
        if not self.path:
            return list(map(_fetched, names))
        if not Path(self.path).is_dir():
            raise MercuryError(
                "task.release chooses among the files of a folder; task.path is not one"
            )
        return [str(Path(self.path, name)) for name in names]

    def read(self, source: str) -> Iterator[Item]:
        return rows_of(source, self.item, self.columns, most=_MOST_BYTES)

    def items(self) -> dict[int, Item]:
        items = {index: item for index, item in super().items().items() if item.gold}
        if not items:
            raise MercuryError("no problem lies between task.start_date and task.end_date")
        return items

    def describe(self, items: Mapping[int, Any]) -> dict[str, Any]:
        dates = [item.context[1] for item in items.values()]
        release = self.release or (None if self.path else f"release_v{_LATEST}")
        return {**super().describe(items), "release": release, "dates": [min(dates), max(dates)]}

    def item(self, row: Fields) -> Item:
        """One outside the dates has no tests."""
        date = _date("contest_date", str(field(row, "contest_date"))[:10])
        if not (self.start_date or date) <= date <= (self.end_date or date):
            return Item("")
        public, private = (_as_text(field(row, f"{kind}_test_cases")) for kind in _KINDS)
        if len(private) < _CHECKED_EARLY and not _cases(public) + _cases(private):
            raise MercuryError("the row has no tests")
        try:
            function = json.loads(_as_text(field(row, "metadata")) or "{}").get("func_name")
        except (ValueError, AttributeError) as error:
            raise MercuryError("'metadata' must be a JSON object") from error
        groups = {name: text_field(row, name) for name in ("difficulty",) if field(row, name)}
        question, starter = first_of(row, "question_content"), field(row, "starter_code") or ""
        tests, solution = Tests.of(function, public, private), field(row, "solution") or ""
        return Item(question, tests, solution, groups, (starter, date))

    def opening(self, item: Item) -> list[Message]:
        role = "You are an expert Python programmer. Write a correct program that passes all tests."
        return [{"role": "system", "content": role}]

    def ask(self, item: Item, chat: bool) -> str:
        starter = item.context[0]
        if starter:
            how = f"Complete this starter code.\n{fenced(starter)}"
        else:
            how = "Read the input from standard input, and write the answer to standard output."
        wrap = "Give the whole program in one block of Python code."
        return f"### Question:\n{item.question}\n\n### Format: {wrap} {how}\n\n### Answer:\n"

    def answer(self, item: Item, chat: bool) -> str:
        return fenced(item.solution)

    def stop(self, chat: bool) -> tuple[str, ...]:
        return () if chat else ("###",)

    def grade(self, item: Item, text: str) -> Grade:
        if not (program := programs_in(text)[-1]).strip():
            return Grade(None, False)
        failure = self._failure(program, item.gold)
        return Grade(program, failure is None, note=failure)

    def _failure(self, program: str, tests: Tests) -> str | None:
        sandbox, cases = self.sandbox, tests.cases()
        if not cases:
            raise MercuryError("a problem has no tests")
        if tests.function:
            calls = _CALLS.format(tests.function, cases, sandbox.seconds)
            whole = dataclasses.replace(sandbox, seconds=(sandbox.seconds + 1) * len(cases) + 5)
            return whole.run(program, calls, preamble=_PREAMBLE).failure
        for given, wanted in cases:
            failure, output = sandbox.run(program, stdin=given, preamble=_PREAMBLE)
            if failure or not same_output(output, wanted):
                return failure or "wrong answer"
        return None


_KINDS = "public", "private"


@functools.cache
def _waiting_room() -> IO[bytes]:
    return tempfile.TemporaryFile()  # which has no name, so a kill leaves nothing behind


def _files_of(release: str) -> list[str]:
    """`release_v3` is the first three files, `v3` the third, and `v2_v3` a range."""
    name = release.replace("latest", f"v{_LATEST}").replace("release", "v1")
    match = re.fullmatch(rf"v([1-{_LATEST}])(?:_v([1-{_LATEST}]))?", name)
    if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise MercuryError(f"task.release is written as release_v6, v6 or v4_v5, got {release}")
    return [f"test{number if number > 1 else ''}.jsonl" for number in numbers]


def _fetched(name: str) -> str:
    """As plain files: the data set's loading script is not run."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(_REPOSITORY, name, repo_type="dataset", revision=_REVISION)
    except Exception as error:  # the hub client has no common base for its errors
        raise MercuryError(
            f"cannot fetch {_REPOSITORY}: {first_line(error):.160}; give a file as task.path"
        ) from error


def _date(name: str, text: str) -> str:
    try:
        return datetime.date.fromisoformat(text).isoformat()
    except ValueError as error:
        raise MercuryError(f"{name} must be a date such as 2024-08-01, got {text}") from error


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


class _TextOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"they name {module}.{name}, and no code is run")


def _cases(text: str) -> list[tuple[str, str]]:
    """From JSON, or from the base64 of a compressed pickle of it."""
    try:
        if text.strip() and not text.lstrip().startswith("["):
            data = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES)
            text = _TextOnly(io.BytesIO(data)).load()
        return [(case["input"] + "", case["output"] + "") for case in json.loads(text or "[]")]
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise MercuryError(f"cannot read a problem's tests: {first_line(error):.120}") from error
