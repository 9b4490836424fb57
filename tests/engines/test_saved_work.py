"""Work that the engines needn't do, counted in real steps."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain.distributed.mesh import join_mesh
from megatrain.learning.runtime import Runtime
from megatrain.tasks.pretrain import Pretrain
from tests.ranks import run_on_ranks
from tests.runs import ZERO, config_for, settings_for, task_for, train_here


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func._opname] += 1
        if func._opname == "add" and any(torch.is_tensor(each) and 0 in each.stride()[-1:] for each in args):
            self.counts["add of a zero"] += 1
        return func(*args, **kwargs or {})


class Counted(Pretrain):
    def train_global_batch(self, *arguments):
        with Operations() as self.operations:
            return super().train_global_batch(*arguments)


def last_steps(*runs):
    tasks = [Counted() for _ in runs]
    for task, run in zip(tasks, runs, strict=True):
        train_here(task, run)
    return [task.operations.counts for task in tasks]


def test_fsdp_gathers_no_more_than_its_memory_needs_and_adds_no_zeros(assets, tmp_path):
    shared = {"train.batch_size": 6, "train.micro_batch_size": 1, "train.max_steps": 2, "optim.clip": 1e-3}
    runs = [
        settings_for(assets, "pretrain", tmp_path / str(each), shared | {"fsdp.reshard_after_forward": each})
        for each in (True, False)
    ]
    resharding, keeping = run_on_ranks(2, last_steps, *runs)[0]
    blocks, micro_batches = 2, 3
    assert resharding["_allgather_base_"] == micro_batches * (2 * blocks + 1)
    assert keeping["_allgather_base_"] == blocks + 1
    assert resharding["add of a zero"] == resharding["_foreach_mul_"] == 0


def shares_memory(settings):
    config = config_for("pretrain", settings)
    engine = Runtime.of(config, join_mesh("cpu")).learner(task_for("pretrain", config)).engine
    working = dict(engine.module.named_parameters())
    return {shard.holder.data_ptr() == working[name].data_ptr() for name, shard in engine.shards.items()}


def test_one_rank_runs_on_its_master_weights(assets, tmp_path):
    assert run_on_ranks(1, shares_memory, settings_for(assets, "pretrain", tmp_path)) == [{True}]


def backward_fetches(run):
    """For each block in a backward pass: whether its weights were on their way before they were needed."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    fetch, were_asked_for = PartitionedParameterCoordinator.fetch_sub_module, []

    def noting(self, module, forward):
        if not forward and hasattr(module, "mlp"):
            were_asked_for.append(module.mlp.up_proj.weight.ds_status.name != "NOT_AVAILABLE")
        return fetch(self, module, forward)

    PartitionedParameterCoordinator.fetch_sub_module = noting
    train_here("dpo", run)
    return were_asked_for


def test_zero_3_prefetches_while_the_reference_and_the_policy_take_turns(assets, tmp_path):
    run = settings_for(assets, "dpo", tmp_path, ZERO[3] | {"lora.rank": 2})
    assert run_on_ranks(2, backward_fetches, run)[0][-4:] == [True] * 4
