"""Runs that began before images could be trained on go on as they began."""

from unittest.mock import patch

import pytest

from megatrain.building.start import StartingModel
from megatrain.checkpoint.export import export_checkpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.models.hf import architecture
from tests.images.families import save_family
from tests.models.test_quantized_files import read
from tests.ranks import run_on_ranks
from tests.runs import assert_identical, settings_for, tensors, train_here


def begin_as_released_and_go_on(unbroken, broken):
    with (
        patch.object(architecture, "_WHOLE_OR_HALF", ()),
        patch.object(StartingModel, "frozen_towers") as towers,
    ):
        towers.return_value = None
        train_here("sft", unbroken, broken | {"train.stop_after": 1})
    train_here("sft", broken)


@pytest.mark.parametrize(
    ("family", "sign"), [("qwen3_5", "model.layers."), ("gemma3", "model.vision_tower.")]
)
def test_on_the_text_half_or_with_adapters_on_the_tower(assets, tmp_path, family, sign):
    changes = save_family(family, tmp_path / "model") | {
        "lora.rank": 2,
        "train.max_steps": 2,
        "data.seq_len": 200,
    }
    runs = [settings_for(assets, "sft", tmp_path / name, changes) for name in ("unbroken", "broken")]
    run_on_ranks(1, begin_as_released_and_go_on, *runs)
    assert any(name.startswith(sign) for name in tensors(tmp_path / "broken"))
    assert_identical(tensors(tmp_path / "broken"), tensors(tmp_path / "unbroken"))
    export_checkpoint(Checkpoint.open(tmp_path / "broken"), tmp_path / "adapter", adapter=True)
    (tmp_path / "adapter/trained_config.json").unlink()
    assert_identical(read(tmp_path / "adapter"), read(tmp_path / "broken/final"))
