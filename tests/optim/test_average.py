"""The moving average of the weights, against one worked out from every step's checkpoint."""

import pytest
import torch
from safetensors.torch import load_file

from megatrain.cli.main import main
from tests.architectures import load_plainly
from tests.parallel.splits import EXACTING, split
from tests.ranks import run_on_ranks
from tests.runs import (
    FSDP,
    ZERO,
    assert_identical,
    column,
    errors_of,
    relative_error,
    settings_for,
    tensors,
    train,
    train_stages,
)

STEPS, DECAY = 4, 1 - 1 / 2


def averaged(assets, folder, changes=None):
    shared = {"data.eval": str(assets / "text_eval.jsonl"), "eval.every": 2, "eval.max_batches": 1}
    shared |= {"train.max_steps": STEPS, "optim.average": "50%", "checkpoint.every": 1}
    shared |= {"checkpoint.keep": None, "optim.lr": 0.01}
    return settings_for(assets, "pretrain", folder, EXACTING | shared | (changes or {}))


def expected_average(folder, steps=range(1, STEPS + 1)):
    weights = [tensors(folder / f"checkpoints/step_{step:06}") for step in steps]
    shares = [DECAY**age for age in reversed(range(len(weights)))]
    return {
        name: sum(share * each[name].double() for share, each in zip(shares, weights, strict=True))
        / sum(shares)
        for name in weights[0]
    }


def assert_averages_its_weights(folder, **steps):
    actual, expected = tensors(folder, "average/"), expected_average(folder, **steps)
    assert relative_error(actual, expected, tensors(folder)) < 1e-4, folder


@pytest.fixture(scope="module")
def runs(assets, tmp_path_factory):
    """The tied Llama on one rank; and `moved`, which changes its engine, split and unit as it goes."""
    folder = tmp_path_factory.mktemp("averaged")
    moved = averaged(assets, folder / "moved")
    changes = {
        "whole": {"checkpoint.keep_best": "eval_loss_averaged"},
        "without": {"optim.average": None},
        "lora": {"lora.rank": 2, "train.skip_batches": [[2, 2]]},
    }
    train(1, "pretrain", *(averaged(assets, folder / name, each) for name, each in changes.items()))
    layouts = [
        split(pipeline=2),
        ZERO[3] | {"optim.average": 2},
        split(tensor=2) | {"optim.average": "320 tokens"},
        FSDP,
    ]
    train(2, "pretrain", *(moved | each | {"train.stop_after": n} for n, each in enumerate(layouts, 1)))
    return folder


def test_the_average_is_the_same_through_changes_of_engine_and_split(runs):
    for name in ("whole", "moved"):
        assert_averages_its_weights(runs / name)
    losses = column(runs / "whole", "eval_loss_averaged")
    assert len(losses) == 2 and column(runs / "moved", "eval_loss_averaged") == pytest.approx(
        losses, rel=1e-5
    )
    for key in ("flops", "parameters"):
        assert column(runs / "moved", key) == column(runs / "whole", key)


def test_keeping_and_evaluating_an_average_leaves_training_as_it_was(runs):
    assert_identical(tensors(runs / "whole"), tensors(runs / "without"))
    assert column(runs / "whole", "eval_loss") == column(runs / "without", "eval_loss")
    assert not tensors(runs / "without", "average/")


def test_a_skipped_step_adds_nothing_and_only_adapters_are_averaged(runs):
    assert_averages_its_weights(runs / "lora", steps=(1, 3, 4))


def test_the_exported_average_has_the_loss_that_was_logged_for_it(runs, assets, tmp_path):
    names = ("moved", "lora")
    for name in names:
        main(["export", str(runs / name), str(tmp_path / name), "--averaged"])
    still = {"optim.lr": 0, "optim.average": None, "train.max_steps": 1}
    again = (averaged(assets, tmp_path / f"{n}2", still | {"model.path": str(tmp_path / n)}) for n in names)
    train(1, "pretrain", *again)
    for name in names:
        (loss,) = column(tmp_path / f"{name}2", "eval_loss")
        assert loss == pytest.approx(column(runs / name, "eval_loss_averaged")[-1], rel=1e-6)
        assert loss != pytest.approx(column(runs / name, "eval_loss")[-1], rel=1e-4)
    model = load_plainly(tmp_path / "moved")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_identical(dict(model.named_parameters()), tensors(runs / "moved", "average/"))


def test_every_stage_logs_the_figures_that_its_exported_average_has(assets, tmp_path):
    """RL samples from a copy of the weights, and DPO's reference is the same model without its adapters."""
    (tmp_path / "score.py").write_text(
        "def score(completions, **_):\n    return [len(str(c)) for c in completions]"
    )
    lora = {"lora.rank": 2}
    stages = {
        "dpo": lora,
        "reward": lora,
        "rl": {"rl.reward": f"{tmp_path}/score.py:score", "rl.group_size": 2, "rl.max_new_tokens": 4},
    }

    def run(stage, name, changes):
        shared = {"train.max_steps": 2, "optim.lr": 0.03, "data.train_on_eval": True, "eval.max_batches": 1}
        settings = settings_for(assets, stage, tmp_path / f"{stage}-{name}", shared | stages[stage] | changes)
        return stage, settings | {"data.eval": settings["data.train"]}

    run_on_ranks(1, train_stages, [run(stage, "run", {"optim.average": 2}) for stage in stages])
    for stage, changes in stages.items():
        words = [str(tmp_path / f"{stage}-{name}") for name in ("run", "out")]
        main(["export", *words, "--averaged", *["--adapter"] * (changes is lora)])
    adapter = load_file(tmp_path / "dpo-out/adapter_model.safetensors")
    expected = tensors(tmp_path / "dpo-run", "average/")
    assert_identical(
        adapter, {f"base_model.model.{name.replace('.default', '')}": each for name, each in expected.items()}
    )
    compared = {"reward": "eval_margin", "rl": "eval_reward"}
    still = {"optim.lr": 0}
    again = [
        run(stage, "again", still | {"model.path": str(tmp_path / f"{stage}-out")}) for stage in compared
    ]
    run_on_ranks(1, train_stages, again)
    for stage, key in compared.items():
        logged = column(tmp_path / f"{stage}-run", f"{key}_averaged")
        assert logged == pytest.approx(column(tmp_path / f"{stage}-again", key), rel=1e-4), stage
        assert logged != pytest.approx(column(tmp_path / f"{stage}-run", key), rel=1e-3), stage
    assert column(tmp_path / "dpo-run", "eval_loss_averaged") != column(tmp_path / "dpo-run", "eval_loss")


def test_a_full_run_and_a_lora_run_are_averaged_as_their_models(runs, tmp_path):
    main(["average", str(runs / "whole"), str(runs / "lora"), str(tmp_path / "mean")])
    ends = [dict(load_plainly(runs / name / "final").named_parameters()) for name in ("whole", "lora")]
    expected = {name: (ends[0][name] + ends[1][name]).detach() / 2 for name in ends[0]}
    torch.testing.assert_close(tensors(tmp_path / "mean"), expected)


def test_an_average_is_neither_dropped_nor_made_up(runs, assets, tmp_path, capsys):
    cases = [
        averaged(assets, runs / "whole", {"optim.average": None, "train.max_steps": 6}),
        averaged(assets, tmp_path / "zero", {"optim.average": 0}),
        averaged(
            assets, tmp_path / "best", {"optim.average": None, "checkpoint.keep_best": "eval_loss_averaged"}
        ),
    ]
    [(dropped, zero, best)] = run_on_ranks(1, errors_of, [("pretrain", each) for each in cases])
    assert "would be lost" in dropped and "above zero" in zero and "needs optim.average" in best
    with pytest.raises(SystemExit):
        main(["export", str(runs / "without"), str(tmp_path / "out"), "--averaged"])
    assert "no moving average" in capsys.readouterr().err


@pytest.mark.sweep
def test_other_layouts_and_precisions_average_their_own_weights_and_train_as_without(assets, tmp_path):
    mixed, experts = {"precision": "amp_bf16"}, {"model.path": str(assets / "mixtral"), "parallel.expert": 2}
    layouts = [mixed, *(ZERO[stage] | mixed for stage in (0, 1, 2, "3_offload"))]
    layouts += [{"precision": "pure_bf16"}, split(context=2), experts]
    cases = [
        averaged(assets, tmp_path / f"{index}{suffix}", layout | changes)
        for index, layout in enumerate(layouts)
        for suffix, changes in (("", {}), ("-without", {"optim.average": None}))
    ]
    train(2, "pretrain", *cases)
    for index in range(len(layouts)):
        folder = tmp_path / str(index)
        assert_averages_its_weights(folder)
        assert {each.dtype for each in tensors(folder, "average/").values()} == {torch.float32}
        assert_identical(tensors(folder), tensors(tmp_path / f"{index}-without"))
        assert column(folder, "eval_loss_averaged") != column(folder, "eval_loss")
