from megatrain.cli.main import main
from tests.ranks import run_on_ranks
from tests.runs import ZERO, as_flags, assert_identical, settings_for, tensors


def _commands(*runs):
    for settings in runs:
        main(["sft", *as_flags(settings)])


def test_deepspeed_runs_again_after_a_command_has_left_the_process_group(assets, tmp_path):
    runs = [settings_for(assets, "sft", tmp_path / name, ZERO[2] | {"train.max_steps": 1}) for name in "ab"]
    run_on_ranks(1, _commands, *runs)
    assert_identical(tensors(tmp_path / "a"), tensors(tmp_path / "b"))
