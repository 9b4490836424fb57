import pytest

import megatrain
from tests.ranks import run_on_ranks
from tests.runs import metrics, settings_for


def figures_of(*runs):
    return [megatrain.train("sft", each).metrics for each in runs]


def test_the_outcome_has_the_last_figures_with_a_held_out_loss_for_each_source(assets, tmp_path):
    lines = (assets / "chats.jsonl").read_text().splitlines(keepends=True)
    for name, part in {"a": lines[:11], "b": lines[11:]}.items():
        (tmp_path / name).with_suffix(".jsonl").write_text("".join(part))
    sources = [{"path": str(tmp_path / f"{name}.jsonl"), "name": name} for name in "ab"]
    shared = {"data.held_out": 0.4, "optim.lr": 0.0, "train.max_steps": 2}
    runs = [
        settings_for(assets, "sft", tmp_path / f"run{index}", shared | {"data.train": train})
        for index, train in enumerate([sources, *sources])
    ]
    first, second = run_on_ranks(2, figures_of, *runs, runs[0])
    mix, a, b, already_finished = first
    assert first == second
    assert (
        mix
        == already_finished
        == metrics(tmp_path / "run0")[-1] | metrics(tmp_path / "run0", "eval_loss")[-1]
    )
    alone = [a["eval_loss"], b["eval_loss"]]
    assert [mix["eval_loss/held_out/a"], mix["eval_loss/held_out/b"]] == pytest.approx(alone, rel=1e-6)
    assert mix["eval_tokens"] == a["eval_tokens"] + b["eval_tokens"]
