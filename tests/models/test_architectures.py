"""Popular families, and those with a trait of their own, through `tools/architectures.py`."""

import pytest

from tools import architectures


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    architectures.prepare(folder := tmp_path_factory.mktemp("architectures"))
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "qwen2",
        "deepseek_v3",
        "qwen3_5",
        pytest.param("gemma4_text", id="heads differ by layer"),
        pytest.param("afmoe", id="frozen parameters"),
        pytest.param("cwm", id="needs a start token"),
    ],
)
def test_a_step_and_its_export_equal_plain_pytorch_on_the_fast_path(shared, name):
    assert architectures.check(name, shared) == (architectures.FAST, "")


def test_a_model_that_reads_ahead_is_refused(shared):
    outcome, reason = architectures.check("cpmant", shared)
    assert outcome == architectures.REFUSED and "is not causal" in reason
