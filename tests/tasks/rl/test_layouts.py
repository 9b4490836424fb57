"""The same run on other engines, rank counts, samplers and micro-batches, and stopped and resumed."""

import pytest

from tests.runs import FSDP, ZERO, assert_identical, column, relative_error, tensors, train
from tests.tasks.rl.scoring import recorded
from tests.tasks.rl.toy_runs import toy_settings

STEPS = 2
METHODS = {
    "grpo": {},
    "ppo": {"rl.algorithm": "ppo", "rl.epochs": 2, "rl.minibatches": 2, "rl.group_size": 2},
    "lora": {"rl.algorithm": "ppo", "rl.epochs": 1, "lora.rank": 2},
    "resampled": {"rl.algorithm": "gspo", "rl.resample": 2, "rl.baseline": "batch", "train.batch_size": 3},
    # With one prompt, a rank has nothing to do; and this model runs on its own cache and attention.
    "idle_rank": {"rl.algorithm": "rloo", "train.batch_size": 1, "model.path": "bloom", "optim.lr": 0.005},
}
# Room for a second group only once part of the first has ended, so ranks refill at different times.
SHARDED = {"rl.sampler": "sharded", "rl.max_sequences": 7}
LAYOUTS = {
    ("grpo", "fsdp"): FSDP | {"train.micro_batch_size": 3},
    ("grpo", "zero2"): ZERO[2] | {"train.micro_batch_tokens": 20},
    ("grpo", "zero3_sharded"): ZERO[3] | SHARDED,
    ("ppo", "fsdp_sharded"): FSDP | SHARDED,
    ("ppo", "zero3"): ZERO[3] | {"train.micro_batch_size": 1},
    ("lora", "fsdp"): FSDP,
    ("lora", "zero3"): ZERO[3],
    ("resampled", "zero2"): ZERO[2] | {"train.micro_batch_size": 3},
    ("idle_rank", "fsdp_sharded"): FSDP | SHARDED,
    ("idle_rank", "zero3"): ZERO[3],
}
RESUMED = [("grpo", "fsdp"), ("ppo", "zero3"), ("lora", "fsdp"), ("resampled", "zero2")]


@pytest.fixture(scope="module")
def runs(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")

    def settings(method, name, changes=None):
        shared = {
            "train.max_steps": STEPS,
            "data.train_on_eval": True,
            "data.eval": str(toy / "prompts.jsonl"),
            "rl.eval_temperature": 1,
        }
        given = shared | METHODS[method] | (changes or {})
        given["model.path"] = str(toy / given.get("model.path", "llama"))
        return toy_settings(toy, folder / method / name, given | {"eval.max_batches": 2})

    stop = {"train.stop_after": 1}
    train(1, "rl", *(settings(method, "alone") for method in METHODS), settings("ppo", "moved", stop))
    train(
        2,
        "rl",
        *(settings(*key, changes) for key, changes in LAYOUTS.items()),
        *(settings(key[0], "resumed", LAYOUTS[key] | part) for key in RESUMED for part in (stop, {})),
        settings("ppo", "moved", ZERO[2]),
    )
    return folder


@pytest.mark.parametrize(("method", "layout"), [*LAYOUTS, ("ppo", "moved")])
def test_every_layout_samples_the_same_and_makes_the_same_update(runs, method, layout):
    run, alone = runs / method / layout, runs / method / "alone"
    for step in range(1, STEPS + 1):
        assert recorded(f"{run}.jsonl", step) == recorded(f"{alone}.jsonl", step)
    assert column(run, "batch_hash") == column(alone, "batch_hash")
    for key in ("loss", "grad_norm", "reward", "entropy", "eval_reward"):
        assert column(run, key) == pytest.approx(column(alone, key), rel=1e-4, abs=1e-6), key
    assert (run / "samples.jsonl").read_text() == (alone / "samples.jsonl").read_text()
    assert max(column(run, "sampler_gap")) < 1e-5
    for prefix in ("optimizer/exp_avg/", "value/optimizer/exp_avg/")[: 1 + (method in ("ppo", "lora"))]:
        assert relative_error(tensors(run, prefix), tensors(alone, prefix)) < 1e-4


@pytest.mark.parametrize(("method", "layout"), RESUMED)
def test_a_resumed_run_is_bit_identical(runs, method, layout):
    run, unbroken = runs / method / "resumed", runs / method / layout
    assert_identical(tensors(run, ""), tensors(unbroken, ""))
    assert column(run, "loss") == column(unbroken, "loss")
    assert (run / "samples.jsonl").read_text() == (unbroken / "samples.jsonl").read_text()
