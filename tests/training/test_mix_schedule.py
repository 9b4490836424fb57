import pytest

from megatrain.cli.main import main
from megatrain.config.loading import nest
from megatrain.config.resolve import resolve_config
from megatrain.errors import UserError
from tests.ranks import run_on_ranks
from tests.runs import column, errors_of, settings_for, train_stages


def resolved(first, second, stage="sft", **settings):
    sources = [{"path": "a", "weight": first}, {"path": "b", "weight": second}]
    return resolve_config(stage, nest({"data.train": sources} | settings)).data


def test_a_start_is_a_step_or_gets_one_when_it_is_reached():
    data = resolved(1, {"0%": 1, "7": 2, "1k steps": 3, "90%": 4, "80 %": 5, "1.5k tokens": 6, "2 epoch": 7})
    assert data.durations == ["2 epochs", "80%", "90%", "1500 tokens"]
    reached = {"90%": 9, "80%": 9, "1500 tokens": 3}
    source = data.by_step(reached).train[1]
    assert [source.weight_at(step) for step in (2, 3, 8, 9, 999, 10**9)] == [1, 6, 2, 4, 4, 3]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (1, {"1 h": 1}, "clock time"),
        (1, {"soon": 1}, "write a number of steps"),
        (1, {-1: 1}, "write a number of steps"),
        ({"1%": 1}, {"1 epoch": 1}, "weight 0 at step 1"),
        ({0: 1, "50%": 0}, {"60%": 1}, "weight 0 at 50%"),
    ],
)
def test_a_start_that_is_no_duration_or_leaves_nothing_to_read_is_refused(first, second, message):
    with pytest.raises(UserError, match=message):
        resolved(first, second)


def switching(assets, stage, folder, start, changes=None):
    """A run that reads one source until `start`, and then another."""
    files = ("text", "text_eval") if stage == "pretrain" else ("chats", "chats")
    weights = {"early": {0: 1, start: 0}, "late": {start: 1}}
    sources = [
        {"name": name, "path": str(assets / f"{file}.jsonl"), "weight": weight}
        for (name, weight), file in zip(weights.items(), files, strict=True)
    ]
    return stage, settings_for(assets, stage, folder, {"data.train": sources} | (changes or {}))


def test_a_weight_holds_from_the_step_after_its_duration_on_any_ranks_and_across_a_resume(
    assets, tmp_path, capsys
):
    stop = {"train.stop_after": 3}
    runs = {
        "by_step": ("pretrain", 3),
        "share": ("pretrain", "50%"),
        "tokens": ("sft", "400 tokens"),
        "epochs": ("sft", "0.15 epochs"),
    }

    def run(name, changes=None):
        return switching(assets, runs[name][0], tmp_path / name, runs[name][1], changes)

    run_on_ranks(2, train_stages, [run("share", stop), run("tokens")])
    run_on_ranks(1, train_stages, [run("by_step"), run("share"), run("epochs")])
    assert column(tmp_path / "share", "batch_hash") == column(tmp_path / "by_step", "batch_hash")
    assert column(tmp_path / "share", "recent_share/early") == [1, 1, 0, 0]
    assert column(tmp_path / "share", "share/early") == pytest.approx([1, 1, 2 / 3, 1 / 2], abs=0.02)
    before = [0, *column(tmp_path / "tokens", "tokens")[:-1]]
    assert column(tmp_path / "tokens", "recent_share/early") == [each < 400 for each in before]
    assert before[-1] >= 400
    # An epoch is the 23 records of both sources, and a step takes 5.
    assert column(tmp_path / "epochs", "recent_share/early") == [1, 1, 0, 0]

    main(["data", "show", str(tmp_path / "share"), "--step", "4"])
    shown = capsys.readouterr().out
    assert "text_eval.jsonl:" in shown and "text.jsonl:" not in shown

    moved = switching(assets, "pretrain", tmp_path / "share", "90%", {"train.max_steps": 5})
    assert "weight of early" in run_on_ranks(1, errors_of, [moved])[0][0]
