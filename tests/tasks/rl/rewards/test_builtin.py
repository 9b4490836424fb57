import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from megatrain.config.rl import RewardConfig
from megatrain.errors import UserError
from megatrain.tasks.rl.rewards import math_worker
from megatrain.tasks.rl.rewards.answers import final_number
from megatrain.tasks.rl.rewards.builtin import matches_format, math_answer, numeric_answer
from megatrain.tasks.rl.rewards.loading import load_functions

SYMBOLIC = [
    *[r"5\sqrt{7}", r"\frac{\pi}{5}", r"5\pi", "5x", "x + 5", "2^5", "5^{2}", r"\sqrt{5}", "√5", "5π", "5i"],
    *[
        "(5, 5)",
        r"[5, \infty)",
        r"5\frac{1}{5}",
        "sqrt(5)",
        "5 + 5",
        "5 - 5",
        "x < 5",
        r"x \le 5",
        "5:5",
        "5²",
    ],
    *[r"\log 5", "5*5", r"5 \times 10^{5}", "5/x", "5ab", r"\frac{x}{5}", r"\{5\}", "e^5", "5_{8}", "x >= 5"],
]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 apples and 4 more make 7.", 7),
        ("2 + 2\n#### 1,234.50\nQuestion 2", Fraction(2469, 2)),
        ("so \\boxed{-\\frac{1}{2}} after 3 steps", Fraction(-1, 2)),
        ("<answer>\\$1{,}000</answer> 5", 1000),
        ("a loss of -$5", -5),
        ("pages 10-12", 12),
        ("1,2,3", 3),
        ("it is 5 ####", None),
        ("1/0", None),
        ("9" * 5000, None),
        ("no idea", None),
        ("So she makes 9 * 2 = $<<9*2=18>>18 a day.", 18),
        ("The total is **$1,200**!", 1200),
        ("He drives at 60 km/h.", 60),
        ("It's a 3-hour trip", 3),
        ("The area is 20 cm^2.", 20),
        ("she earns $15/hour (before tax)", 15),
        ("so \\( x = 2.5 \\).", Fraction(5, 2)),
        ("答案是18。", 18),
        ("<think>1 + 1</think>4", 4),
        ("\\boxed{18 \\text{ dollars}}", 18),
        ("\\boxed{x = 90^\\circ}", 90),
        ("\\boxed{25\\%}", 25),
        ("#### 72 clips, in 2 months", 72),
        ("\\boxed{3 \\text{ or } 5}", None),
        ("\\boxed{5!}", None),
        ("\\boxed{\\pi} after 3 steps", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_number_is_found(text, number):
    assert final_number(text) == number


def test_numeric_answer_compares_values_and_skips_records_without_one():
    completions = ["18.0", [{"role": "assistant", "content": "17"}], "0.00001", "none", "1", "1"]
    answers = ["9 * 2\n#### 18", 18, 1e-5, 3, None, float("nan")]
    assert numeric_answer(completions, answer=answers) == [1, 0, 1, 0, None, None]
    with pytest.raises(ValueError, match="no column 'solution'"):
        numeric_answer(completions, column="solution", answer=answers)


def test_format_looks_for_its_pattern():
    assert matches_format(["so\n#### 12\n", "#### 12 and more", "12"]) == [1, 0, 0]
    assert matches_format(["<think>a\nb</think>c", "c"], pattern="^<think>.*</think>") == [1, 0]


@pytest.mark.parametrize("form", ["%s", r"\boxed{%s}", "so\n#### %s", "<answer>%s</answer>", "It is $%s$."])
def test_an_expression_is_not_taken_for_one_of_its_digits(form):
    texts = [form % expression for expression in SYMBOLIC]
    assert {text: number for text in texts if (number := final_number(text)) is not None} == {}
    assert numeric_answer(["5"] * len(texts), answer=texts) == [None] * len(texts)


def test_a_records_answer_is_one_number():
    plain = ["5", " 5.0\n", "$5", "5 apples", "10/2", r"\frac{10}{2}", "5e0", "2 + 3 = 5. The answer is: 5"]
    assert numeric_answer(["5"] * len(plain), answer=plain) == [1] * len(plain)
    others = ["3, 5", "3 or 5", "3-5", "B5", [3, 5], True, "", "#### 5 or 3", "5 million", "Apollo 5", "CO5"]
    assert numeric_answer(["5"] * len(others), answer=others) == [None] * len(others)


def test_math_compares_values_on_any_thread():
    cases = [
        (r"So it is \boxed{5\sqrt{7}}.", r"5\sqrt{7}", 1),
        (r"\boxed{5\sqrt{7}}", r"\frac{\pi}{5}", 0),
        (r"\boxed{\sqrt{175}}", r"We find that $x = \boxed{5\sqrt{7}}$.", 1),
        (r"5\sqrt{7}", 5, 0),
        (r"<think>\boxed{3}</think><answer>\frac{1}{2}</answer>", 0.5, 1),
        ([{"role": "assistant", "content": "She has 3 + 15 = 18 eggs left."}], "9 * 2\n#### 18", 1),
        ("3 and 4\n#### 1,200\nQuestion 2", 1200, 1),
        (r"The answer is $(x+1)^2$", "x^2 + 2x + 1", 1),
        (r"The answer is 1/4", "$0.25$", 1),
        (r"\boxed{(1, 2]}", "(1, 2)", 0),
        ("0.00001", 1e-5, 1),
        ("", "3", 0),
        *(("3", missing, None) for missing in (None, " ", float("nan"))),
    ]
    replies, answers, rewards = map(list, zip(*cases, strict=True))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(math_answer, replies, answer=answers).result() == rewards


def test_a_reply_that_computes_for_ever_gets_0_and_the_next_is_scored(caplog):
    assert math_answer([r"\boxed{9^{9^{9^{9}}} + 1}", "2"], answer=["2", "2"], limit_s=0.5) == [0, 1]
    assert "gave up" in caplog.text


def test_a_reply_is_never_run_as_code(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    replies = [code, rf"\boxed{{\text{{{code}}}}}", rf"The answer is $\{{{code}, 1\}}$"]
    assert math_answer(replies, answer=["7"] * 3) == [0] * 3
    # Whichever way a string reaches sympy.
    guarded = f"import runpy, sympy; runpy.run_path({math_worker.__file__!r})['refuse_code']()"
    done = subprocess.run([sys.executable, "-c", f"{guarded}; sympy.sympify({code!r})"], capture_output=True)
    assert b"not arithmetic" in done.stderr
    assert not (tmp_path / "ran").exists()


def test_math_without_its_extra_is_refused_before_the_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match=r"megatrain\[math\]"):
        load_functions([RewardConfig(function="math")])
