"""The splits over NCCL, against plain PyTorch on the CPU."""

import pytest
import torch

from tests.engines.test_same_update import assert_matches, plain_run
from tests.gpu.runs import BF16, TOLERANCES, installed, train_on_gpu
from tests.gpu.test_pretraining import runs_of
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
    },
    8: {"all": split(2, 2, 2)},
}


@pytest.mark.parametrize("ranks", LAYOUTS)
@pytest.mark.parametrize("changes", [{"precision": "fp32"}, BF16, BF16 | {"compile": True}], ids=str)
def test_each_split_gives_the_plain_update(assets, tmp_path, ranks, changes):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    runs = runs_of(assets, tmp_path, installed(LAYOUTS[ranks]), changes)
    train_on_gpu(ranks, "pretrain", *runs)
    plain = plain_run(runs[0])
    for run in runs:
        assert_matches(run, plain, TOLERANCES.get(changes["precision"], 1e-4))
