"""LiveCodeBench's code generation: problems from programming contests.

A problem wants either a script that reads standard input, or a method that the tests call. Each has
the date of its contest, so a run can be limited to problems that are newer than a model.
"""

import dataclasses
import datetime
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mercury.data.rows import Fields, field, text_field
from mercury.errors import MercuryError, first_line
from mercury.evaluation.graders.code import programs_in, same_output
from mercury.evaluation.graders.grade import Grade
from mercury.evaluation.tasks.base import Item, read_source, required_text
from mercury.evaluation.tasks.code import CodeTask, fenced
from mercury.evaluation.tasks.lcb_tests import (
    MAX_BYTES,
    Case,
    StoredTests,
    decode_cases,
    start_new_file,
)
from mercury.registry import register_class
from mercury.text.chat import Message

_REPOSITORY = "livecodebench/code_generation_lite"
_REVISION = "0fe84c3912ea0c4d4a78037083943e8f0c4dd505"
_LATEST_RELEASE = 6
# Private tests that are longer than this are not checked until they are run, to keep loading quick.
_MAX_LENGTH_CHECKED_ON_LOAD = 2**20

# The benchmark's programs may use these modules, and every name in them, without an import.
# `builtins` comes after `math`, so that `pow` is the built-in one, which takes a modulus.
_PRELOADED_MODULES = (
    "string re datetime collections heapq bisect copy math random statistics itertools"
    " functools operator io sys json builtins typing"
).split()
_PREAMBLE = "".join(f"from {name} import *\n" for name in _PRELOADED_MODULES)
_PREAMBLE += f"import {', '.join(_PRELOADED_MODULES)}\n"

# This runs in the sandbox after a program whose function or method is to be called. A case's input
# has one JSON argument on each line. Each call has the whole time limit, and its alarm ends the
# process.
_CALL_TESTS_TEMPLATE = """
def _run_tests(name, cases, seconds, scope):
    import json, signal
    call = getattr(scope["Solution"](), name) if "Solution" in scope else scope[name]
    for arguments, expected in cases:
        values = [json.loads(line) for line in arguments.strip().split("\\n")]
        signal.setitimer(signal.ITIMER_REAL, seconds)
        result = call(*values)
        signal.setitimer(signal.ITIMER_REAL, 0)
        if not (list(result) if isinstance(result, tuple) else result) == json.loads(expected):
            raise SystemExit("wrong answer")
_run_tests({name!r}, {cases!r}, {seconds!r}, globals())
"""
_STARTUP_SECONDS = 5


class _Context(NamedTuple):
    starter_code: str
    date: str


@register_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class LiveCodeBench(CodeTask):
    """An item's `gold` is its `StoredTests`. It keeps its id whichever dates are chosen."""

    name = "lcb"
    max_tokens = 2000
    default_timeout = 6
    columns = ("question_content", "public_test_cases", "private_test_cases")

    release: str | None = None
    start_date: str | None = None
    end_date: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # In ISO form, dates can be compared as text.
        for name in ("start_date", "end_date"):
            date = getattr(self, name)
            if date:
                object.__setattr__(self, name, _iso_date(f"task.{name}", date))

    def sources(self) -> list[str]:
        if self.path and not self.release:
            return [self.path]
        file_names = _release_files(self.release or "release_latest")
        if not self.path:
            return [_download(name) for name in file_names]
        if not Path(self.path).is_dir():
            raise MercuryError(
                "task.release chooses among the files of a folder; task.path is not one"
            )
        return [str(Path(self.path, name)) for name in file_names]

    def read(self, source: str) -> Iterator[Item]:
        return read_source(
            source, self.item, self.columns, max_characters=MAX_BYTES, encoding=self.encoding
        )

    def items(self) -> dict[int, Item]:
        start_new_file()
        items = {item_id: item for item_id, item in super().items().items() if item.gold}
        if not items:
            raise MercuryError("no problem lies between task.start_date and task.end_date")
        return items

    def describe(self, items: Mapping[int, Any]) -> dict[str, Any]:
        dates = [item.context.date for item in items.values()]
        release = self.release or (None if self.path else f"release_v{_LATEST_RELEASE}")
        return {**super().describe(items), "release": release, "dates": [min(dates), max(dates)]}

    def item(self, row: Fields) -> Item:
        """Return the row's problem. One outside the dates is an empty item, which `items` drops."""
        day = str(field(row, "contest_date"))[: len("YYYY-MM-DD")]
        date = _iso_date("contest_date", day)
        if not (self.start_date or date) <= date <= (self.end_date or date):
            return Item("")

        public = _as_json_text(field(row, "public_test_cases"))
        private = _as_json_text(field(row, "private_test_cases"))
        if len(private) < _MAX_LENGTH_CHECKED_ON_LOAD:
            cases = decode_cases(public) + decode_cases(private)
            if not cases:
                raise MercuryError("the row has no tests")
        try:
            metadata = json.loads(_as_json_text(field(row, "metadata")) or "{}")
            function_name = metadata.get("func_name")
        except (ValueError, AttributeError) as error:
            raise MercuryError("'metadata' must be a JSON object") from error
        groups = {"difficulty": text_field(row, "difficulty")} if field(row, "difficulty") else {}
        return Item(
            required_text(row, "question_content"),
            gold=StoredTests.store(function_name, public, private),
            solution=field(row, "solution") or "",
            groups=groups,
            context=_Context(field(row, "starter_code") or "", date),
        )

    def opening(self, item: Item) -> list[Message]:
        text = "You are an expert Python programmer. Write a correct program that passes all tests."
        return [{"role": "system", "content": text}]

    def ask(self, item: Item, chat: bool) -> str:
        instruction = "Give the whole program in one block of Python code."
        if item.context.starter_code:
            instruction += f" Complete this starter code.\n{fenced(item.context.starter_code)}"
        else:
            instruction += (
                " Read the input from standard input, and write the answer to standard output."
            )
        return f"### Question:\n{item.question}\n\n### Format: {instruction}\n\n### Answer:\n"

    def answer(self, item: Item, chat: bool) -> str:
        return fenced(item.solution)

    def stop(self, chat: bool) -> tuple[str, ...]:
        return () if chat else ("###",)

    def grade(self, item: Item, text: str) -> Grade:
        program = programs_in(text)[-1]
        if not program.strip():
            return Grade(None, correct=False)
        tests: StoredTests = item.gold
        cases = tests.cases()
        if not cases:
            raise MercuryError("a problem has no tests")
        if tests.function_name:
            failure = self._test_function(program, tests.function_name, cases)
        else:
            failure = self._test_script(program, cases)
        return Grade(program, correct=failure is None, note=failure)

    def _test_function(self, program: str, name: str, cases: list[Case]) -> str | None:
        """Call the function on all the cases in one process. Return why it failed, or None."""
        seconds = self.sandbox.seconds
        tests = _CALL_TESTS_TEMPLATE.format(name=name, cases=cases, seconds=seconds)
        # Each call has its alarm, so the limit on the whole process is only a backstop.
        total_seconds = (seconds + 1) * len(cases) + _STARTUP_SECONDS
        sandbox = dataclasses.replace(self.sandbox, seconds=total_seconds)
        return sandbox.run(program, tests, preamble=_PREAMBLE).failure

    def _test_script(self, program: str, cases: list[Case]) -> str | None:
        """Run the script once for each case. Return why it first failed, or None."""
        for stdin, expected in cases:
            result = self.sandbox.run(program, stdin=stdin, preamble=_PREAMBLE)
            if result.failure:
                return result.failure
            if not same_output(result.output, expected):
                return "wrong answer"
        return None


def _release_files(release: str) -> list[str]:
    """Return the names of a release's files. Each release added one file to the data set.

    `release_v3` is the first three files, `v3` is the third alone, and `v2_v3` is a range.
    """
    as_range = release.replace("latest", f"v{_LATEST_RELEASE}").replace("release", "v1")
    version = f"v([1-{_LATEST_RELEASE}])"
    match = re.fullmatch(f"{version}(?:_{version})?", as_range)
    numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not numbers:
        raise MercuryError(f"task.release is written as release_v6, v6 or v4_v5, got {release}")
    return ["test.jsonl" if number == 1 else f"test{number}.jsonl" for number in numbers]


def _download(file_name: str) -> str:
    """Fetch one plain file and return its path. The data set's loading script is never run."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(_REPOSITORY, file_name, repo_type="dataset", revision=_REVISION)
    except Exception as error:  # The hub client has no common base class for its errors.
        raise MercuryError(
            f"cannot fetch {_REPOSITORY}: {first_line(error):.160}; give a file as task.path"
        ) from error


def _iso_date(name: str, text: str) -> str:
    try:
        return datetime.date.fromisoformat(text).isoformat()
    except ValueError as error:
        raise MercuryError(f"{name} must be a date such as 2024-08-01, got {text}") from error


def _as_json_text(value: Any) -> str:
    """Return a column as text, whether the file holds it as encoded text or as nested values."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)
