"""Real runs on NCCL ranks, which share GPUs where there are too few."""

import os
from importlib.util import find_spec

import numpy as np
import torch

from tests.ranks import run_on_ranks
from tests.runs import column, relative_error, tensors, train, train_here

GPU = {"device": "cuda", "tf32": False}
BF16 = {"precision": "amp_bf16"}
MOMENTS = "optimizer/exp_avg/"
_LAYOUT = ("output_dir", "engine", "ds_config", "fsdp.", "parallel.", "compile", "kernels")
_on_cpu = {}


def installed(layouts):
    """Those whose engine is there."""
    has_deepspeed = find_spec("deepspeed") is not None
    return {name: each for name, each in layouts.items() if has_deepspeed or "ds_config" not in each}


def run_on_gpu(ranks, function, *arguments):
    return run_on_ranks(ranks, _with_a_gpu, function, *arguments, timeout_s=400, on_gpu=True)


def train_on_gpu(ranks, stage, *runs):
    run_on_gpu(ranks, train_here, stage, *(run | GPU for run in runs))


def on_cpu(stage, run):
    """The folder of the same run on one CPU rank, with no split, engine or compiler."""
    settings = {key: value for key, value in run.items() if not key.startswith(_LAYOUT)}
    if (key := f"{stage} {settings}") not in _on_cpu:
        _on_cpu[key] = f"{run['output_dir']}-cpu-{run['precision']}"
        train(1, stage, settings | {"output_dir": _on_cpu[key]})
    return _on_cpu[key]


def assert_within_rounding(stage, run, first_moments, losses):
    """A run's gradients are at most twice as far from the exact ones as the CPU's in its precision."""

    def errors(folder):
        loss_error = np.linalg.norm(np.subtract(column(folder, "loss"), losses)) / np.linalg.norm(losses)
        return relative_error(tensors(folder, MOMENTS), first_moments), loss_error

    limits = 1e-4, 1e-5
    if run["precision"] != "fp32":
        gradients, loss = errors(on_cpu(stage, run))
        # A few losses may be nearly exact by chance, where thousands of gradients can't.
        limits = 2 * gradients, max(3 * loss, gradients / 16)
    actual = errors(run["output_dir"])
    assert actual[0] < limits[0] and actual[1] < limits[1], (run["output_dir"], actual, limits)


def _with_a_gpu(function, *arguments):
    rank, count = int(os.environ["RANK"]), torch.cuda.device_count()
    if int(os.environ["WORLD_SIZE"]) > count:
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(LOCAL_RANK=str(rank % count), NCCL_HOSTID=f"host{rank}")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return function(*arguments)
