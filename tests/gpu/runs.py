"""Real runs on NCCL ranks, which share GPUs where there are too few."""

import os
from importlib.util import find_spec

import torch

from tests.ranks import run_on_ranks
from tests.runs import train_here

GPU = {"device": "cuda", "tf32": False}
BF16 = {"precision": "amp_bf16"}
# Against fp32 on the CPU.
TOLERANCES = {"amp_bf16": 0.1, "amp_fp16": 0.03, "pure_bf16": 0.3}


def installed(layouts):
    """Those whose engine is there."""
    has_deepspeed = find_spec("deepspeed") is not None
    return {name: each for name, each in layouts.items() if has_deepspeed or "ds_config" not in each}


def run_on_gpu(ranks, function, *arguments):
    return run_on_ranks(ranks, _with_a_gpu, function, *arguments, timeout_s=400, on_gpu=True)


def train_on_gpu(ranks, stage, *runs):
    run_on_gpu(ranks, train_here, stage, *(run | GPU for run in runs))


def _with_a_gpu(function, *arguments):
    rank, count = int(os.environ["RANK"]), torch.cuda.device_count()
    if int(os.environ["WORLD_SIZE"]) > count:
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(LOCAL_RANK=str(rank % count), NCCL_HOSTID=f"host{rank}")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return function(*arguments)
