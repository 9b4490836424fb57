import pytest

from examples import shapes
from tests.runs import train


@pytest.mark.sweep
def test_it_names_held_out_pictures_in_plain_transformers(tmp_path):
    train(
        1, "sft", shapes.prepare(tmp_path / "data") | {"output_dir": str(tmp_path / "run"), "device": "cpu"}
    )
    assert shapes.share_named_rightly(tmp_path / "run/final") > 0.9
