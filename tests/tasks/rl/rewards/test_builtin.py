from fractions import Fraction

import pytest

from megatrain.tasks.rl.rewards.builtin import final_number, matches_format, numeric_answer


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
