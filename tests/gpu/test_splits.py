"""The splits over NCCL, against plain PyTorch on the CPU. Ranks share GPUs where there are too few."""

import pytest

from tests.engines.test_same_update import plain_run
from tests.gpu.runs import BF16, installed, train_on_gpu
from tests.gpu.test_pretraining import assert_follows, runs_of
from tests.parallel.splits import split
from tests.runs import ZERO

pytestmark = pytest.mark.gpu

LAYOUTS = {
    2: {
        "context": split(context=2),
        "tensor": split(tensor=2),
        "pipeline": split(pipeline=2),
        "context-zero3": split(context=2) | ZERO[3],
        "tensor-zero2": split(tensor=2) | ZERO[2],
    },
    4: {
        "context-tensor": split(context=2, tensor=2),
        "context-pipeline": split(context=2, pipeline=2),
        "tensor-pipeline": split(tensor=2, pipeline=2),
        "pipeline-data": split(pipeline=2),
        "hybrid": {"fsdp.sharding": "hybrid", "fsdp.shard_size": 2},
    },
    8: {"all": split(2, 2, 2)},
}


@pytest.mark.parametrize("ranks", LAYOUTS)
@pytest.mark.parametrize("changes", [{"precision": "fp32"}, BF16, BF16 | {"compile": True}], ids=str)
def test_each_split_gives_the_plain_update(assets, tmp_path, ranks, changes):
    runs = runs_of(assets, tmp_path, installed(LAYOUTS[ranks]), changes)
    train_on_gpu(ranks, "pretrain", *runs)
    plain = plain_run(runs[0])
    for run in runs:
        assert_follows(run, plain)
