"""`train.micro_batch_size: auto`, and running out of memory."""

import shlex
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from megatrain.config.loading import merge, nest, read_settings
from megatrain.config.resolve import resolve_config
from megatrain.distributed.mesh import Mesh, join_mesh
from megatrain.health.failure import RunFailed, memory_advice
from megatrain.learning.learner import MicroBatchLimits
from megatrain.learning.runtime import Runtime
from megatrain.planning.automatic import fit_micro_batch, planned_micro_batch
from megatrain.planning.hardware import GIB
from megatrain.planning.splits import imagined_mesh
from megatrain.tasks.pretrain import Pretrain
from tests.ranks import run_on_ranks
from tests.runs import config_for, settings_for, status, train_here

DEEP = {
    "model.overrides": {"hidden_size": 1024, "head_dim": 256, "num_hidden_layers": 25},
    "data.seq_len": 1024,
}


def fitted(planner):
    runtime = SimpleNamespace(
        config=planner.config, precision=planner.precision, mesh=Mesh(torch.device("cuda"))
    )
    return fit_micro_batch(planner.task, runtime, planner.hardware.memory)


def test_it_takes_the_largest_micro_batch_that_fits_up_to_the_cap(make_planner):
    planner = make_planner(changes=DEEP | {"train.batch_size": 12}, memory=8 * GIB)
    rows = fitted(planner) // 1024
    with_fewer_passes = -(-12 // (planner.rows.micro_batches(rows) - 1))
    assert rows > 1 and planner.estimate(planner.config, rows).fits
    assert not planner.estimate(planner.config, with_fewer_passes).fits
    assert fitted(make_planner(changes={"train.batch_size": 4096})) == 32768


def test_short_conversations_are_not_packed_up_to_a_limit_that_does_not_fit(make_planner, caplog):
    assert (
        fitted(make_planner("sft", DEEP | {"data.seq_len": 32768, "train.batch_size": 1}, memory=12 * GIB))
        < 32768
    )
    assert "may not fit" in caplog.text


def limits_with_unequal_gpus(settings):
    """No GPU is touched: the runtime is made on the CPU, and then told that it has one."""

    def limits(changes, fit, device="cuda"):
        config, mesh = config_for("pretrain", settings | changes), join_mesh("cpu")
        runtime, memory = Runtime.of(config, mesh), SimpleNamespace(total_memory=9000 - mesh.data.rank)
        runtime = replace(runtime, mesh=replace(mesh, device=torch.device(device)))
        with (
            patch("torch.cuda.get_device_properties", lambda _: memory),
            patch("megatrain.planning.automatic.fit_micro_batch", fit),
        ):
            return replace(runtime, auto_tokens=planned_micro_batch(None, runtime)).limits

    def by_rank(task, runtime, memory):
        return memory + 100 * runtime.mesh.data.rank

    return [
        limits({}, by_rank),
        limits({}, by_rank, "cpu"),
        limits({"train.micro_batch_size": 3}, by_rank),
        limits({}, lambda *_: 1 / 0),
    ]


def test_all_ranks_take_the_answer_for_the_smallest_gpu_and_only_where_it_is_asked_for(assets):
    expected = [
        MicroBatchLimits(tokens=8999),
        MicroBatchLimits(tokens=4096),
        MicroBatchLimits(3),
        MicroBatchLimits(tokens=8192),
    ]
    assert (
        run_on_ranks(2, limits_with_unequal_gpus, settings_for(assets, "pretrain", "unused"))
        == [expected] * 2
    )


def train_into_a_refused_allocation(settings):
    with (
        patch.object(Pretrain, "loss", lambda *_: torch.empty(2**60, dtype=torch.uint8)),
        pytest.raises(RunFailed) as caught,
    ):
        train_here("pretrain", settings)
    return str(caught.value)


def test_running_out_of_memory_in_a_step_ends_with_advice_for_this_run(assets, tmp_path):
    changes = {"train.micro_batch_size": 4, "model.activation_checkpointing": "full"}
    (message,) = run_on_ranks(
        1, train_into_a_refused_allocation, settings_for(assets, "pretrain", tmp_path, changes)
    )
    assert message == status(tmp_path)["reason"]
    assert "in a step" in message and "--train.micro_batch_size 2" in message
    assert not any(word in message for word in ("checkpointing", "offload", "sharding"))


def advice_for(module, settings, error=None, heads=0):
    namespace = {"__name__": module, "error": error or torch.OutOfMemoryError("CUDA out of memory")}
    with pytest.raises(RuntimeError) as caught:
        exec("raise error", namespace)
    config = resolve_config("rl", nest({"data.train": "unread"} | settings))
    mesh = imagined_mesh(8, **config.parallel.degrees)
    mesh = replace(mesh, device=torch.device("cuda"))
    return memory_advice(caught.value, config, mesh, MicroBatchLimits(tokens=8192), heads)


@pytest.mark.parametrize(
    ("module", "settings", "flags"),
    [
        (
            "engines.fsdp",
            {"fsdp.sharding": "hybrid", "fsdp.shard_size": 4},
            ["fsdp.sharding", "fsdp.cpu_offload"],
        ),
        ("engines.deepspeed", {"engine": "deepspeed"}, ["ds_config", "ds_config"]),
        (
            "training.loop",
            {"fsdp.cpu_offload": True},
            ["train.micro_batch_tokens", "model.activation_checkpointing"],
        ),
        ("inference.decoding", {"fsdp.cpu_offload": True}, ["rl.max_sequences", "rl.sampler"]),
    ],
)
def test_advice_fits_what_the_run_was_doing_and_can_be_pasted(module, settings, flags):
    lines = advice_for(f"megatrain.{module}", settings).splitlines()
    offered = [shlex.split(line, comments=True) for line in lines if line.startswith("  --")]
    assert [words[0] for words in offered] == [f"--{flag}" for flag in flags]
    before = nest({"data.train": "unread"} | settings)
    for words in offered:
        assert resolve_config("rl", merge(before, read_settings(words))) != resolve_config("rl", before)


def test_advice_offers_only_splits_and_ranks_that_the_run_can_use():
    def advice(module, settings, heads=4):
        return advice_for(f"megatrain.{module}", settings, heads=heads)

    assert "--parallel.context 2 --parallel.tensor 2\n" in advice("training.loop", {"parallel.context": 2})
    assert "--parallel" not in advice("training.loop", {"parallel.context": 4})
    assert "--parallel" not in advice("training.loop", {"parallel.pipeline": 8})
    assert "rl.sampler" not in advice("inference.decoding", {"parallel.tensor": 2})
    assert "more ranks" in advice("training.loop", {"train.batch_size": 16})
    assert "more ranks" not in advice("training.loop", {"train.batch_size": 8})
    assert "more ranks" not in advice("training.loop", {"fsdp.sharding": "replicate"})


def test_other_errors_get_no_advice():
    assert advice_for("megatrain.training.loop", {}, RuntimeError("shapes differ")) == ""
