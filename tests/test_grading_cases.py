"""Replies as models really write them: with reasoning, corrections, trial lines and in Chinese."""

import copy
import random
import unicodedata
from fractions import Fraction

import pytest
from helpers import (
    CASES,
    byte_tokenizer,
    diffusion_config,
    encode_chat,
    evaluate,
    language_model,
    reciting,
    refusal,
    regrade,
    write_rows,
)

import mercury
from mercury import MercuryError
from mercury.evaluation import questions
from mercury.evaluation.graders.latex import grade_latex, same_formula
from mercury.evaluation.graders.numbers import is_flexible_match, read_answer
from mercury.evaluation.graders.sandbox import Sandbox
from mercury.evaluation.graders.trial_lines import without_trial_lines
from mercury.evaluation.graders.words import grade_choice, grade_contains, grade_exact
from mercury.evaluation.scores import accuracy_metrics
from mercury.evaluation.tasks.base import Item, ModelInfo
from mercury.evaluation.tasks.custom import Custom
from mercury.evaluation.tasks.gpqa import GPQA
from mercury.evaluation.tasks.maths import AIME, GSM8K, MATH
from mercury.text.reasoning import answer_of
from mercury.text.tokenizer import Tokenizer

GROUP_SEPARATORS = r"\, \; {,} ,\! ~ ' _ . {,}\! \text{,}".split()


def graded(tmp_path, case, task, *options):
    files = f"task.path={CASES / case}/task.jsonl", f"predictions={CASES / case}/predictions.jsonl"
    return evaluate(tmp_path, f"task={task}", *files, *options)


@pytest.mark.parametrize(
    ("case", "task", "answers", "correct"),
    [
        ("gsm8k_corrected", "gsm8k", ["26", "26", "28"], [True, True, False]),
        ("thousands_latex", "gsm8k", ["6400", "12000", "6400"], [True, True, False]),
        ("gpqa_box", "gpqa", ["C", "D", "C", "B"], [True] * 4),
        ("two_boxes", "math", ["3,-4", "9"], [True, True]),
        ("aime_degree", "aime", ["41", "120"], [True, True]),
    ],
)
def test_the_reported_replies(tmp_path, case, task, answers, correct):
    _, rows = graded(tmp_path, case, task)
    assert ([row["answer"] for row in rows], [row["correct"] for row in rows]) == (answers, correct)


@pytest.mark.parametrize("case", ["code_think_draft", "code_demo_lines"])
def test_the_reported_programs(tmp_path, case):
    try:
        Sandbox(10, 2**31, False).check()
    except MercuryError as error:
        pytest.skip(str(error))
    assert graded(tmp_path, case, "humaneval")[0]["accuracy"] == 1


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("The answer is 7.\n</think>\n\nThere are 9 of them.", 9),
        ("<think>The answer is 7. Or", None),
        ("[THINK]#### 7[/THINK]It is 8", 8),
        ("\\boxed{20}\nWait, that forgot the spares. The answer is 26.", 26),
        ("#### 20\nNo: #### 26", 26),
        ("The answer is 26. This answer is correct because 20 + 6 works.", 26),
        ("The answer is 26. If the answer is 20, six are missing.", 26),
        ("The answer is 26. To check the answer: 26 - 6 = 20.", 26),
        ("The answer is 26, and the answer is not 20.", 26),
        ("The answer is 31, I guess. No, the answer is that she has 28 left.", 28),
        ("**Final Answer:**\n\n$26 for the 2 crates.", 26),
        ("Answer: She has 16 eggs.\nShe eats 3, so 13 remain.", 13),
        ("Answer:\n1. Take 16.\n2. Eat 3, which leaves 13.", 13),
        ("答案是42，因为6乘以7。", 42),
        ("答案：４２", 42),
        ("解答：\n3个苹果加4个\n一共7个", 7),
        ("答案是负5", -5),
        ("The answer is 18.\nNote: if she ate 4 eggs, the answer would be 16.", 18),
        ("The answer is 18. A common wrong answer is 12.", 18),
        ("The answer is 12. Wait, that is wrong. It should be 18.", 18),
        ("The answer is not 12, it is 18.", 18),
        ("Sure.\nAnswer: 16 eggs are laid daily. She eats 3, so she has 13.", 13),
        ("The answer is 3 250ml bottles", 3),
        ("先算出答案是40。不对，答案为-42，因为6×7=42。", -42),
        *((f"\\boxed{{1{gap}234{gap}567}} in 2 days", 1234567) for gap in GROUP_SEPARATORS),
        *((f"It costs 6{gap}400 euros.", 6400) for gap in " \u00a0\u202f\u2009"),
        ("It is 12,34,567 rupees.", 1234567),
        ("She ran 2 100-metre races", 100),
        ("The answer is 2.5e-3", Fraction(1, 400)),
    ],
)
def test_the_last_word_on_a_number(text, number):
    assert read_answer(answer_of(text)) == number


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("答案是B。", "B"),
        ("答案：B", "B"),
        ("答案是B，不应选C。很多人会误选A", "B"),
        (r"Answer: B, since \boxed{C = 5}", "B"),
        ("选（B）", "B"),
        ("选项A错误，不选A，故选Ｃ项。", "C"),
        (r"\boxed{\textbf{(B)}\ 12}", "B"),
        (r"\boxed{\text{Choice A: heat}}", "A"),
        (r"\boxed{\text{A bit of heat}}", None),
        (r"\boxed{A or B}", None),
        (r"Answer: A. On reflection, \boxed{D}", "D"),
        ("The correct option is C. If the answer is A, energy is lost.", "C"),
    ],
)
def test_the_last_word_on_a_choice(text, letter):
    assert grade_choice("B", text, "D").answer == letter


@pytest.mark.parametrize(
    ("gold", "text", "correct"),
    [
        ("1, 2, 5", r"$x_1 = \boxed{5}$, $x_2 = \boxed{1}$, and $x_3 = \boxed{2}$.", True),
        ("3, -4", r"解为 $\boxed{-4}$ 或 $\boxed{3}$。", True),
        ("9", r"It is \boxed{3} or \boxed{9}.", False),
        ("9", r"I get \boxed{3}. That is wrong; it is \boxed{9}.", True),
        ("9", r"\boxed{3}, or rather \boxed{9}", True),
        (r"\frac{1}{2}", r"\boxed{\frac12} or \boxed{0.5}", True),
        ("9", r"\boxed{3}. Wait, I forgot to square it. The answer is 9.", True),
        ("9", r"\boxed{9}. So the answer is 9 cm.", True),
        ("12", r"\boxed{12} 答案是12个。", True),
        ("1", r"\boxed{1}. No, the answer is 12.", False),
        ("(3,4)", r"\boxed{(3,4)}. The answer is $x=3$ and $y=4$.", True),
        (r"\frac13", r"\boxed{\frac{1}{3}}. So the answer is 0.33.", True),
        ("2, 3", r"One is \boxed{3}, and the other is \boxed{2}.", True),
        ("2, 3", r"It is \boxed{3}. Wait, it is \boxed{2}.", False),
        ("5", r"a = \boxed{2}, b = \boxed{3}, s = \boxed{5}", True),
        ("6400", r"\boxed{6 400}", True),
        ("9", r"\boxed{9}. The answer is 9 square units.", True),
        ("9", r"\boxed{9}. We check our answer: $9 - 6 = 3$.", True),
        (r"\frac{3}{4}", r"答案是 $\frac{3}{4}$，因为有4份。", True),
    ],
)
def test_the_last_word_on_a_formula(gold, text, correct):
    assert grade_latex(gold, text).correct == correct


def test_a_solution_that_lists_its_roots_accepts_the_list():
    task = MATH()
    item = task.item({"problem": "?", "solution": r"They are $\boxed{-2}$ and $\boxed{1}$."})
    assert task.grade(item, r"\boxed{1, -2}").correct and not task.grade(item, r"\boxed{3}").correct


def test_equal_values_vote_together(tmp_path):
    results, _ = graded(tmp_path, "vote_by_value", "math", "task.samples=5")
    assert results["majority_accuracy"] == 1
    answers = ["7", "7", r"\frac{1}{2}", "0.5", "1/2"]
    rows = [{"id": 0, "answer": answer, "correct": answer == "7"} for answer in answers]
    assert accuracy_metrics(rows, None, True, same_formula)["majority_accuracy"] == 0


@pytest.mark.parametrize("gold", ["120°", r"120^{\circ}", r"$\boxed{120}$", 120.0])
def test_an_aime_answer_may_have_markup(gold):
    assert AIME().item({"problem": "?", "answer": gold}).gold == "120"


def test_only_trial_lines_are_dropped():
    needed = """import sys
try:
    from math import lcm
except ImportError:
    print('old')
sys.setrecursionlimit(5000)
TABLE = [0] * 3
for i in range(3):
    TABLE[i] = i * i
def helper(n):
    return lcm(TABLE[n])
def square(n):
    result = helper(n)
    return result
square = (lambda f: f)(square)
def main():
    print(square(int(input())))
"""
    trials = """result = square(9)
other = result + 1
print("done")
text = open("a.txt").read()
assert square(2) == 5
main()
if __name__ == "__main__":
    TABLE = None
"""
    tests = "assert square(2) == 4"
    assert without_trial_lines(needed, tests) == needed
    assert without_trial_lines(needed + trials, tests).split() == needed.split()


def test_a_tag_that_a_program_mentions_is_no_reasoning():
    program = "```python\nreturn s.split('</think>')[-1].replace('<think>', '')\n```"
    assert answer_of(program) == answer_of(f"Hm.</think>\n\n{program}") == program


def test_a_continuation_keeps_its_first_space(tmp_path):
    folder = CASES / "leading_space"
    lm = mercury.load(folder / "model")
    prompt = 'def successor(n):\n    """The whole number after n."""\n'
    assert lm.generate(prompt, max_tokens=16, temperature=0).text.startswith("    return")
    for seed, text in enumerate([prompt, "def", "a b", ""] * 3):
        options = {"max_tokens": 8, "temperature": 50, "seed": seed}
        updates = list(lm.stream(text, **options))
        together = lm.tokenizer.decode(lm.encode(text) + updates[-1].result.token_ids)
        assert text + "".join(update.delta for update in updates) == together


@pytest.mark.parametrize(
    ("gold", "text", "correct"),
    [
        ("北京", "北京。", True),
        ("café", unicodedata.normalize("NFD", "Café."), True),
        ("ABC", "ＡＢＣ", True),
        ("cafe", "café", False),
    ],
)
def test_exact_in_other_languages(gold, text, correct):
    assert grade_exact(gold, text).correct == correct


def test_contains_finds_whole_words_in_any_script(tmp_path):
    files = CASES / "files"
    task = "task=custom", "task.grader=contains", f"task.path={files}/contains_task.csv"
    assert (
        evaluate(tmp_path, *task, f"predictions={files}/contains_predictions.csv")[0]["accuracy"]
        == 0
    )
    found = [
        ("да", "Да, конечно"),
        ("北京", "首都是北京市"),
        ("Ann", "是Ann吗"),
        ("서울", "서울입니다"),
    ]
    assert all(grade_contains(*pair).correct for pair in found)
    assert not any(grade_contains(*pair).correct for pair in [("ναι", "είναι"), ("कम", "कमी")])


def test_a_reply_that_is_cut_in_reasoning_which_the_prompt_opened_has_no_answer():
    tokenizer = Tokenizer.load(CASES / "double_think/tok")
    task, items, size = GSM8K(), {0: Item("?", gold=Fraction(7))}, len(tokenizer) + 1
    prompts = questions.build_prompts(ModelInfo(True, len), task, items, [(0, 0)])
    first = len(encode_chat(tokenizer, prompts[0].prompt))
    ids = [*tokenizer.encode("So 7</think>7"), tokenizer.end_id]
    model = reciting(ids, size, first)
    lm = language_model(model, diffusion_config(size), tokenizer.end_ids, tokenizer, chat=True)
    for max_tokens, answer in ((len(tokenizer.encode("So 7")), None), (32, "7")):
        rows = questions.generate_rows(lm.options(max_tokens=max_tokens), 1, lm, prompts)
        assert [row["answer"] for row in questions.grade_rows(task, items, rows)] == [answer]


def test_reasoning_tags_that_are_special_tokens_stay_in_the_text():
    backend = copy.deepcopy(byte_tokenizer()._backend)
    backend.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer = Tokenizer(backend)
    ids = tokenizer.encode_rendered("<|user|><think>1</think>2")
    assert len(ids) == 5 and tokenizer.decode(ids) == "<think>1</think>2"


def test_flexible_extract_is_lm_evals():
    from lm_eval.api.metrics import exact_match_hf_evaluate
    from lm_eval.filters.extraction import RegexFilter

    extract, rng = RegexFilter("(-?[$0-9.,]{2,})|(-?[0-9]+)", group_select=-1), random.Random(0)
    pieces = ["18", "$18", "18.", "18.00", "1,8", " ", " eggs", "...", "-", "3", "\n#### "]
    ignored = [",", r"\$", "(?s).*#### ", r"\.$"]
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=4))
        (found,) = extract.apply([[text]], [{}])
        wanted = exact_match_hf_evaluate(found, ["#### 18"], ignored)["exact_match"]
        assert is_flexible_match(Fraction(18), text) == bool(wanted), text


def test_shots_are_drawn_for_each_question_by_seed(tmp_path):
    rows = [{"question": f"q{n}", "answer": f"#### {n}"} for n in range(40)]
    paths = {
        "path": write_rows(tmp_path / "a.jsonl", rows[:4]),
        "shots_path": write_rows(tmp_path / "b.jsonl", rows),
    }

    def shots(seed):
        task = GSM8K(shots=3, shots_seed=seed, **{name: str(path) for name, path in paths.items()})
        items = task.items()
        prompts = map(task.prompter(items, ModelInfo(True, len)), items.values())
        return [tuple(message["content"] for message in prompt[:-1:2]) for prompt in prompts]

    assert set(shots(None)) == {("q4", "q5", "q6")}
    assert len(set(shots(1))) == 4 and shots(1) == shots(1) != shots(2)
    assert not {"q0", "q1", "q2", "q3"} & {shot for drawn in shots(1) for shot in drawn}


def test_each_sample_of_gpqa_has_its_own_order_and_votes_by_content(tmp_path):
    path = CASES / "gpqa_box/task.jsonl"
    task = GPQA(path=str(path), samples=8)
    keys = [(0, sample) for sample in range(8)]
    prompts = [
        x.prompt for x in questions.build_prompts(ModelInfo(False, len), task, task.items(), keys)
    ]
    assert len(set(prompts)) > 4
    wanted = ["right"] * 3 + ["w1"] * 2 + ["w2"] * 2 + ["w3"]
    texts = [
        (0, f"Answer: {x[x.index(f') {y}') - 1]}") for x, y in zip(prompts, wanted, strict=True)
    ]
    options = "task=gpqa", f"task.path={path}", "task.samples=8"
    results, _ = regrade(tmp_path, texts, *options)
    assert (results["accuracy"], results["majority_accuracy"]) == (3 / 8, 1)
    again = f"predictions={tmp_path}/graded/samples.jsonl", f"run_dir={tmp_path}/again"
    assert "in another order" in refusal("evaluate", *options, *again, "task.reshuffle=false")


@pytest.mark.parametrize(
    ("name", "grader", "right", "wrong"),
    [
        ("float_answers.jsonl", "number", ["42", "1.1", "0.00001"], "3"),
        ("float_answers.jsonl", "exact", ["42", "1.10", "1e-05"], "42 or 1.1"),
        ("small_float.jsonl", "math", [r"\boxed{10^{-5}}"], "0"),
        ("exponent.csv", "number", ["2.5", "1,250", "-7", "1250.25", "42"], "2"),
        ("bool.jsonl", "exact", ["True."], "false"),
        ("list_answers.jsonl", "exact", ["paris"], "Rome"),
        ("question_choices.jsonl", "choice", ["B"], "A"),
    ],
)
def test_answers_as_programs_save_them(name, grader, right, wrong):
    task = Custom(path=str(CASES / "files" / name), grader=grader)
    for item, text in zip(task.items().values(), right, strict=True):
        assert task.assess(item, text)["correct"] and not task.assess(item, wrong)["correct"]


@pytest.mark.parametrize(
    "answers",
    [
        {"answer": ["NYC", "New York"]},
        {"answer": '["NYC", "New York"]'},
        {"answers": {"text": ["NYC", "New York"]}},
        {"answers": "['NYC', 'New York']"},
    ],
)
def test_any_of_the_accepted_answers_is_right(answers):
    task = Custom(grader="contains")
    item = task.item({"question": "Where?", **answers})
    assert [task.grade(item, x).correct for x in ("In New York", "NYC", "York")] == [1, 1, 0]


def test_ids_that_a_spreadsheet_wrote_as_floats(tmp_path):
    files = CASES / "files"
    task = "task=gsm8k", f"task.path={files}/exponent.csv"
    results, rows = evaluate(tmp_path, *task, f"predictions={files}/float_ids.csv")
    assert results["accuracy"] == 1 and [row["id"] for row in rows] == [0, 1]
