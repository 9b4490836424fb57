import pytest

from megatrain.errors import UserError
from megatrain.workflows.launching import Launcher
from megatrain.workflows.running import prepare_folder
from megatrain.workflows.sweep.grid import read_sweep
from megatrain.workflows.sweep.results import mix_of
from megatrain.workflows.sweep.running import run_sweep
from megatrain.workflows.sweep.trunks import Trunks, with_shared_warmups
from tests.test_manual import ROOT
from tests.workflows.sweep.sweeps import write_sweep

RATES = {"optim.lr": [0.001, 0.002]}


@pytest.mark.parametrize(
    ("grid", "top", "message"),
    [
        ({}, {}, "grid: .*at least 1"),
        ({"optim.lr": 0.1}, {}, "optim.lr needs a list"),
        ({"optim.lr": []}, {}, "optim.lr needs a list"),
        ({"optim.lrr": [0.1]}, {}, "unknown key optim.lrr.*optim.lr"),
        ({"size": [1, 2]}, {}, "unknown key size"),
        ({"optim.lr": [0.1, "fast"]}, {}, "point optim.lr=fast: optim.lr: .*number"),
        ({"optim.lr": [0.001, "1e-3"]}, {}, "this run twice"),
        (RATES | {"size": [{"optim": {"lr": 1}}]}, {}, "optim.lr and size both set optim.lr"),
        ({"output_dir": ["a", "b"]}, {}, "output_dir is the sweep's"),
        ({"resume": ["never"]}, {}, "resume: never"),
        ({"model.path": ["stage:sft"]}, {}, "is for pipelines"),
        ({"parallel.tensor": [1, 2]}, {}, "ranks: 2"),
        ({"mix": {"random_mixes": 3}}, {}, "axis mix: .*two or more sources"),
        ({"seed": list(range(200)), "train.max_steps": list(range(1, 200))}, {}, "39,800 points"),
        (RATES, {"stage": "train"}, "unknown stage 'train'"),
        (RATES, {"at_ones": 2}, "unknown key at_ones"),
        (RATES, {"predict": {"parameters": "1B"}}, "predict.tokens"),
        (RATES, {"launcher": "no-such-command -m"}, "there is no command"),
        ({"data.train": ["missing.jsonl"]}, {}, "run .*missing.jsonl"),
        ({"model.overrides.num_attention_heads": [4, 5]}, {}, "run num_attention_heads=5"),
    ],
)
def test_a_mistake_in_any_point_is_named_before_anything_is_written(assets, tmp_path, grid, top, message):
    with pytest.raises(UserError, match=message):
        run_sweep(read_sweep(write_sweep(assets, tmp_path, grid, **top)), Launcher())
    assert not (tmp_path / "out").exists()


def test_an_axis_is_a_key_or_a_name_for_points_of_several_keys(assets, tmp_path):
    (tmp_path / "base.yaml").write_text("{seed: 7, output_dir: elsewhere, optim: {clip: 3}}")
    grid = {
        "optim": [{"lr": 0.1}, {"lr": 0.2}],
        "model": [{"model.overrides": {"hidden_size": 16}, "ranks": 2}, {}],
        "data.fields": [{"text": "body"}],
    }
    shared = {"checkpoint.dir": "memory://bucket/"}
    runs = read_sweep(write_sweep(assets, tmp_path, grid, shared, extends="base.yaml")).runs
    assert [(run.config.optim.lr, run.config.model.overrides, run.stage.ranks) for run in runs] == [
        (lr, overrides, ranks)
        for lr in (0.1, 0.2)
        for overrides, ranks in (({"hidden_size": 16}, 2), ({}, 1))
    ]
    assert runs[1].point == {"optim.lr": 0.1, "data.fields.text": "body"}
    for run in runs:
        assert (run.config.seed, run.config.output_dir) == (7, str(tmp_path / "out" / run.name))
        assert run.config.checkpoint.dir == f"memory://bucket/{run.name}"


def test_a_name_is_one_plain_folder_and_holds_no_secret(assets, tmp_path):
    grid = {"data.train": ["https://me:hunter2@example.invalid/a?token=hunter2", "../" + "é $x\n" * 99]}
    for run in read_sweep(write_sweep(assets, tmp_path, grid)).runs:
        assert run.stage.folder.parent == tmp_path / "out" and "hunter2" not in f"{run.name} {run.point}"
        assert len(run.name) < 100 and run.name.isascii() and not set(run.name) & set(" $\n")


def test_more_random_mixes_begin_with_the_same_ones(assets, tmp_path):
    def runs(**axis):
        sources = ["a.jsonl", {"path": "b.jsonl", "name": "code", "repeat": 2}, "c.jsonl"]
        return read_sweep(write_sweep(assets, tmp_path, {"mix": axis}, {"data.train": sources})).runs

    few, more = runs(random_mixes=3), runs(random_mixes=40)
    assert [run.name for run in few] == [run.name for run in more[:3]]
    assert mix_of(runs(random_mixes=1, seed=1)[0]) != mix_of(few[0])
    assert list(mix_of(few[0])) == ["a.jsonl", "code", "c.jsonl"] and few[0].config.data.train[1].repeat == 2
    shares = sorted(mix_of(run)["code"] for run in more)
    assert 0 < shares[0] < 0.1 and shares[-1] > 0.7 and sum(shares) / 40 == pytest.approx(1 / 3, abs=0.1)


@pytest.mark.parametrize(
    ("shared", "shares"),
    [
        ({}, True),
        ({"optim.decay": 5, "optim.warmup": "100 tokens", "eval.every": "10%"}, True),
        ({"optim.warmup": "1%"}, True),
        ({"optim.average": "5%"}, False),
        ({"optim.schedule": "cosine"}, False),
        ({"optim.decay": "100 tokens"}, False),
        ({"train.epochs": 1}, False),
        ({"checkpoint.permanent_every": 7}, False),
    ],
)
def test_only_runs_whose_stable_phase_is_the_same_share_it(assets, tmp_path, shared, shares):
    grid = RATES | {"train.max_steps": [40, 20]}
    path = write_sweep(assets, tmp_path, grid, {"optim.schedule": "wsd"} | shared)
    runs = with_shared_warmups(read_sweep(path).runs)
    expected = {runs[0].name: [runs[1]], runs[2].name: [runs[3]]} if shares else {}
    assert {name: others for name, others in Trunks(runs).shorter.items() if others} == expected


def test_a_percentage_warmup_is_the_next_shorter_runs_and_stays_once_a_run_has_begun(assets, tmp_path):
    def warmups(lengths, rates=(0.1,), schedule="wsd"):
        grid, shared = {"optim.lr": [*rates], "train.max_steps": lengths}, {"optim.warmup": "10%"}
        sweep = read_sweep(write_sweep(assets, tmp_path, grid, shared | {"optim.schedule": schedule}))
        for run in (runs := with_shared_warmups(sweep.runs)):
            prepare_folder(run.stage, run.alone)
        return [round(run.config.optim.warmup.amount * run.config.train.max_steps / 100, 9) for run in runs]

    assert warmups([100]) == [10]
    assert warmups([300, 100]) == [10, 10]
    assert warmups([300]) == [10]
    assert warmups([20, 50, 100, 400], rates=(0.1, 0.2)) == [2, 2, 10, 10] * 2
    assert warmups([300, 100], schedule="cosine") == [30, 10]


def test_the_shipped_sweep_shares_its_trunks():
    runs = read_sweep(ROOT / "configs/sweep.yaml").runs
    assert len(Trunks(runs).shorter) == len(runs) > 1
