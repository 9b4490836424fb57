"""SFT, DPO, reward models and users' own tasks on a GPU, against plain PyTorch on the CPU."""

import pytest

from tests.examples.test_examples import EXAMPLES
from tests.gpu.runs import BF16, GPU, assert_within_rounding, installed, run_on_gpu, train_on_gpu
from tests.learning import custom_runs
from tests.runs import FSDP, ZERO, column, settings_for
from tests.tasks.test_tuning import LORA, STEADY, plain_run

pytestmark = pytest.mark.gpu

ENGINES = installed({"fsdp": FSDP, "zero3": ZERO[3]})


@pytest.mark.parametrize(
    "changes", [{}, LORA, {"compile": True, "precision": "amp_bf16"}], ids=["full", "lora", "compiled"]
)
@pytest.mark.parametrize("stage", ["sft", "dpo", "reward"])
def test_each_stage_gives_the_plain_update_and_resumes(assets, tmp_path, stage, changes):
    shared = STEADY | {"model.path": str(assets / "qwen3"), "data.shuffle": False} | changes
    runs = [
        settings_for(
            assets, stage, tmp_path / f"{name}-{precision}", shared | each | {"precision": precision}
        )
        for name, each in ENGINES.items()
        for precision in {changes.get("precision", "fp32"), "amp_bf16"}
    ]
    start = settings_for(assets, stage, tmp_path / "start", shared | {"precision": "fp32", "compile": False})
    halves = [run | {"train.stop_after": step} for run in runs for step in (2, None)]
    train_on_gpu(1, stage, start | {"train.stop_after": 0}, *halves)
    plain = plain_run(stage, start, tmp_path / "start")
    for run in runs:
        assert_within_rounding(stage, run, plain.first_moments, plain.losses)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_give_the_same_update_as_on_the_cpu(tmp_path, name):
    example, task = EXAMPLES[name]
    short = {"train.batch_size": 5, "train.micro_batch_size": 2, "train.max_steps": 4, "eval.max_batches": 1}
    shared = [example.prepare(tmp_path / "data"), custom_runs.EXACT, short]
    runs = [[*shared, GPU, each, {"output_dir": tmp_path / key}] for key, each in ENGINES.items()]
    in_bf16 = [*shared, GPU, BF16, {"output_dir": tmp_path / "bf16"}]
    [(outcomes, _)] = run_on_gpu(1, custom_runs.train_here, task, [*runs, in_bf16])
    assert [outcome for outcome in outcomes if isinstance(outcome, str)] == []
    plain = custom_runs.train_plainly(task, *shared)
    for key in ENGINES:
        custom_runs.assert_matches(tmp_path / key, plain)
    assert column(tmp_path / "bf16", "loss") == pytest.approx(column(tmp_path / "fsdp", "loss"), rel=0.03)
