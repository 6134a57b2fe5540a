"""Generated code: the sandbox, and the tasks that run it."""

import base64
import gc
import gzip
import json
import pickle
import socket
import subprocess
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import refusal, regrade, write_rows

from mercury.evaluation.graders import sandbox
from mercury.evaluation.graders.code import programs_in, same_output
from mercury.evaluation.graders.sandbox import Sandbox
from mercury.evaluation.graders.syntax import parse_expression
from mercury.evaluation.graders.trial_lines import without_trial_lines
from mercury.evaluation.tasks import task_from_dict
from mercury.evaluation.tasks.base import content_hash

ADD = {
    "prompt": 'import math\n\n\ndef add(a, b):\n    """The sum."""\n',
    "entry_point": "add",
    "test": "def check(f):\n    assert f(1, 2) == 3\n",
}
RIGHT = "    return a + b\n"
# Only programs that never end get the short limit, so that no result rests on the machine's speed.
SHORT_LIMIT = "task.timeout=1"
AMPLE_LIMIT = "task.timeout=120"


@pytest.fixture
def confined():
    if cause := sandbox._find_bubblewrap().problem:
        pytest.skip(f"bubblewrap {cause}")


def humaneval(folder, texts, *options):
    folder.mkdir(exist_ok=True)
    path = write_rows(folder / "task.jsonl", [ADD] * len(texts))
    return regrade(folder, texts, "task=humaneval", f"task.path={path}", *options)[1]


def test_code_that_goes_wrong_fails_its_item_and_harms_nothing(confined, tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    (tmp_path / "private.txt").write_text("kept")
    server = socket.create_server(("127.0.0.1", 0))
    server.setblocking(False)
    faults = {
        "x = [bytes(2**24) for _ in range(40)]": "MemoryError",
        "while True: print('x' * 9999)": "too much output",
        "import sys; sys.exit(0)": "exited early",
        "import os; os._exit(0)": "exited early",
        f"open('{tmp_path}/private.txt', 'w').write('lost')": "FileNotFoundError",
        f"open('{tmp_path}/private.txt').read()": "FileNotFoundError",
        "open('/outside', 'w')": "Error",
        "open('../outside', 'w')": "Error",
        "open('/dev/shm/outside', 'w')": "Error",
        "import sys; open(sys.prefix + '/outside', 'w')": "Error",
        "for n in range(99): open(f'f{n}', 'wb').write(bytes(2**24))": "No space left",
        f"import socket; socket.create_connection({server.getsockname()})": "Error",
        "import os; os.environ['A_SECRET']": "KeyError",
        "import subprocess; [subprocess.Popen(['sleep', '97.3']) for _ in range(50)]": "Blocking",
    }
    fine = ["open('own.txt', 'w').write('x'); print('noise')", "import numpy"]
    texts = [f"    {code}\n{RIGHT}" for code in (*faults, *fine)]
    samples = humaneval(tmp_path, texts, AMPLE_LIMIT, "task.memory=512MiB")
    assert [row["correct"] for row in samples] == [False] * len(faults) + [True] * len(fine)
    for row, cause in zip(samples, faults.values(), strict=False):
        assert cause in row["note"], row
    assert (tmp_path / "private.txt").read_text() == "kept"
    assert (
        "97.3" not in subprocess.run(["ps", "-eo", "args"], capture_output=True, text=True).stdout
    )
    with server, pytest.raises(BlockingIOError):
        server.accept()


def test_code_that_never_ends_times_out(confined, tmp_path):
    texts = ["    while True: pass", "    import time\n    while True: time.sleep(9)"]
    assert [row["note"] for row in humaneval(tmp_path, texts, SHORT_LIMIT)] == ["timeout"] * 2


def test_without_bubblewrap_running_code_takes_an_opt_in(tmp_path, monkeypatch):
    absent = sandbox._Bubblewrap([], problem="is not installed")
    monkeypatch.setattr(sandbox, "_find_bubblewrap", lambda: absent)
    with pytest.raises(SystemExit, match=r"not installed; set task\.allow_unsandboxed=true"):
        humaneval(tmp_path, [RIGHT])
    opt_in = "task.allow_unsandboxed=true"
    samples = humaneval(tmp_path / "ending", [RIGHT, "    exit(0)"], opt_in, AMPLE_LIMIT)
    assert [row.get("note") for row in samples] == [None, "exited early"]
    (row,) = humaneval(tmp_path / "endless", ["    while True: pass"], opt_in, SHORT_LIMIT)
    assert row["note"] == "timeout"


def test_the_program_is_found_in_any_usual_reply(confined, tmp_path):
    whole = "def add(a, b):\n    return math.floor(a + b)\n"
    texts = [
        whole,
        f"{RIGHT}```\nThat is all.",
        f"Like so:\n```python\n{whole}```\nUse it:\n```python\nprint(add(1))\n```",
        f"```\npip install x\n```\n```py\n{whole}if __name__ == '__main__':\n    input()\n```",
        f"{RIGHT}```\nUse it:\n```python\nadd(1, 2)\n```",
        f"```python\nfrom __future__ import annotations\n{whole}```",
        "1. So:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
        "```py\ndef one(a): return a\n```\n```py\ndef add(a, b): return 0\n```\nNo:\n"
        "```py\ndef add(a, b): return one(a) + b\n```\n```py\ndef test(): pass\n1 / 0\n```",
        f"Cut off:\n```python\n{whole}",
        f"```python\n{RIGHT}```",
    ]
    samples = humaneval(tmp_path, [*texts, "    return a - b", "I cannot.", " "])
    assert [row["correct"] for row in samples] == [True] * len(texts) + [False] * 3
    assert programs_in("```python\na\n```\n```python\nb\n```") == ["a\n", "b\n"]


def test_threads_parse_replies_at_once():
    """A garbage collection in the middle of a parse lets another thread begin its own."""
    program = f"def f():\n    return {' + '.join(['(1 * 2)'] * 100)}\n" * 3

    def parse(_):
        parse_expression(" + ".join(["(1 * 2)"] * 100))
        return without_trial_lines(program, "f()")

    gc.callbacks.append(let_others_run := lambda *_: time.sleep(1e-4))
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(parse, range(40))) == {program}
    finally:
        gc.callbacks.remove(let_others_run)


@pytest.mark.slow
def test_every_reference_solution_passes(confined, public_data, tmp_path):
    path = public_data / "humaneval/HumanEval.jsonl.gz"
    bodies = [
        json.loads(line)["canonical_solution"]
        for line in gzip.decompress(path.read_bytes()).splitlines()
    ]
    results, _ = regrade(tmp_path / "h", bodies, "task=humaneval", f"task.path={path}")
    assert (results["n"], results["accuracy"]) == (164, 1)
    path = public_data / "mbpp/sanitized-mbpp.json"
    programs = [row["code"] for row in json.loads(path.read_text())]
    results, _ = regrade(tmp_path / "m", programs, "task=mbpp", f"task.path={path}")
    assert (results["n"], results["accuracy"]) == (427, 1)


def test_the_real_livecodebench_row(confined, public_data, tmp_path):
    rule = "'YES' if sum(a != b for a, b in zip({}, 'abc')) <= 2 else 'NO'"
    right = [
        f"for _ in range(int(input())): print({rule.format('input()')})",
        f"for s in sys.stdin.buffer.read().split()[1:]: print({rule.format('s.decode()')})",
        "read = sys.stdin.buffer.readline\ndef main():\n"
        f"    for _ in range(int(read())): print({rule.format('read().decode()')})\n    exit()\n"
        "if __name__ == '__main__': __import__('threading').Thread(target=main).start()",
        f"for s in open('/dev/stdin').read().split()[1:]: print({rule.format('s')})\nsys.exit(0)",
    ]
    public_only = "print('YES\\nYES\\nYES\\nNO\\nNO\\nYES')"
    texts = [(0, f"```python\n{code}\n```") for code in (*right, public_only, "exit(0)")]
    task = ["task=lcb", f"task.path={public_data}/livecodebench/sample.jsonl", "task.samples=6"]
    results, samples = regrade(tmp_path, texts, *task)
    assert [row.get("note") for row in samples] == [None] * 4 + ["wrong answer"] * 2
    assert results["data"]["dates"] == ["2023-08-21"] * 2


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def problem(date="2024-01-01", **changes):
    def cases(*pairs):
        return json.dumps([{"input": a, "output": b, "testtype": "functional"} for a, b in pairs])

    return {
        "question_content": f"Shift each number. ({date})",
        "starter_code": "class Solution:\n    def shift(self, nums: List[int], by: int):\n",
        "contest_date": f"{date}T00:00:00",
        "public_test_cases": cases(("[12, 9]\n1", "[13, 10]")),
        "private_test_cases": packed(cases(("[]\n5", "[]"), ("[1]\n-2", "[-1]"))),
        "metadata": '{"func_name": "shift"}',
        **changes,
    }


def test_functional_livecodebench_rows(confined, tmp_path):
    bodies = {
        "print(nums); return [n + by for n in nums]": None,
        "return tuple(n + pow(by, 1, 10**9) % 1 + by for n in nums)": None,
        "return [n + abs(by) for n in nums]": "wrong answer",
        "return [nums[0] + by, nums[1] + by]": "IndexError: list index out of range",
        "exit(0)": "exited early",
    }
    texts = [(0, f"{problem()['starter_code']}        {body}") for body in bodies]
    texts.append((0, "def shift(nums, by): return [n + by for n in nums]"))
    task = ["task=lcb", f"task.path={write_rows(tmp_path / 'a.jsonl', [problem()])}"]
    samples = regrade(tmp_path / "ending", texts, *task, "task.samples=6", AMPLE_LIMIT)[1]
    assert [row.get("note") for row in samples] == [*bodies.values(), None]
    endless = ["def shift(nums, by):\n    while True: pass"]
    assert regrade(tmp_path / "endless", endless, *task, SHORT_LIMIT)[1][0]["note"] == "timeout"


def test_releases_and_dates_choose_rows_and_keep_their_ids(confined, tmp_path):
    for name, month in (("test", 1), ("test2", 2), ("test3", 3)):
        write_rows(tmp_path / f"{name}.jsonl", [problem(f"2024-0{month}-0{d}") for d in (1, 2)])
    task = ["task=lcb", f"task.path={tmp_path}"]
    window = ["task.release=release_v3", "task.start_date=2024-01-02", "task.end_date=2024-03-01"]
    results, samples = regrade(tmp_path / "a", [""] * 6, *task, *window)
    assert [row["id"] for row in samples] == [1, 2, 3, 4]
    data = results["data"]
    assert (data["release"], data["rows"], data["dates"]) == (
        "release_v3",
        4,
        ["2024-01-02", "2024-03-01"],
    )
    for release, first in (
        ("v2", "2024-02-01"),
        ("v2_v3", "2024-02-01"),
        ("release_v1", "2024-01-01"),
    ):
        data = regrade(tmp_path / release, [""], *task, f"task.release={release}")[0]["data"]
        assert (data["dates"][0], data["rows"]) == (first, 4 if release == "v2_v3" else 2)
    assert "written as" in refusal("evaluate", *task, "task.release=v9", "predictions=x")


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_tests_run_nothing_and_no_tests_is_an_error(tmp_path):
    for changes, cause in (
        ({"private_test_cases": packed(Hostile(tmp_path / "ran"))}, "no code is run"),
        ({"private_test_cases": packed("[]"), "public_test_cases": "[]"}, "has no tests"),
    ):
        path = write_rows(tmp_path / "a.jsonl", [problem(), problem(**changes)])
        with pytest.raises(SystemExit, match=rf"a\.jsonl:2: .*{cause}"):
            regrade(tmp_path, [""], "task=lcb", f"task.path={path}", "task.allow_unsandboxed=true")
    assert not (tmp_path / "ran").exists()


def test_large_input_and_output_pass_through_pipes(confined):
    text = "1234567\n" * 2**18
    assert Sandbox(20, 2**30).run(
        "import sys\nfor x in sys.stdin: print(x, end='')", stdin=text
    ) == (None, text)
    assert Sandbox(20, 2**30).run("print(1)", stdin=text) == (None, "1\n")


@pytest.mark.parametrize(
    ("found", "same"),
    [("1.0  2\nYES \n\n", True), ("1 2\nyes", False), ("1.0001 2\nYES", False), ("1 2", False)],
)
def test_outputs_compare_as_the_benchmark_compares_them(found, same):
    assert same_output(found, "1 2\nYES\n") == same


def test_the_hash_of_livecodebench_is_the_same_on_every_reading(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [problem()])
    task = task_from_dict({"name": "lcb", "path": str(path), "allow_unsandboxed": True})
    first, second = task.items(), task.items()
    assert content_hash(first) == content_hash(second)
    assert first[0].gold.cases() == second[0].gold.cases() != []
