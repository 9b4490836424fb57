"""What an ordinary step spends on collectives and on waiting for the device."""

from collections import Counter
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from megatrain.training.intake import Intake
from tests.ranks import run_on_ranks
from tests.runs import settings_for, train_here

READS = (
    torch.Tensor.item,
    torch.Tensor.tolist,
    torch.Tensor.__bool__,
    torch.Tensor.__float__,
    torch.Tensor.cpu,
)


class CountReads(TorchFunctionMode):
    """Of floating-point tensors. The integer ones that we read are the host's own: layouts and agreements."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function in READS and args[0].is_floating_point()
        return function(*args, **kwargs or {})


def costs_of_the_third_step(settings):
    take, reads, profiler = Intake.take, CountReads(), torch.profiler.profile()

    def watch(intake, loader, step, *rest):
        if step == 3:
            profiler.start()
            reads.__enter__()
        if step == 4:
            reads.__exit__(None, None, None)
            profiler.stop()
        return take(intake, loader, step, *rest)

    with patch.object(Intake, "take", watch):
        train_here("pretrain", settings)
    return Counter(event.name for event in profiler.events() if event.name.startswith("c10d::")), reads.count


def test_a_step_makes_two_agreements_and_waits_for_the_device_once(assets, tmp_path):
    changes = {"log.every": 100, "train.batch_size": 4, "train.micro_batch_size": 1}
    micro_batches, blocks = 2, 2
    for collectives, reads in run_on_ranks(
        2, costs_of_the_third_step, settings_for(assets, "pretrain", tmp_path, changes)
    ):
        assert reads == 1
        assert collectives == {
            "c10d::send": 1,
            "c10d::recv_": 1,
            "c10d::allreduce_": 1,
            "c10d::_allgather_base_": micro_batches * (2 * blocks + 1),
            "c10d::_reduce_scatter_base_": micro_batches * (blocks + 1),
        }
