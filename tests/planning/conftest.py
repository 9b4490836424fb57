import pytest

from megatrain.config.loading import nest
from megatrain.config.resolve import resolve_config
from megatrain.engines.precision import PRECISIONS
from megatrain.planning.hardware import GIB, Hardware
from megatrain.planning.planner import Planner
from megatrain.tasks import load_task


@pytest.fixture
def make_planner(assets):
    def make(stage="pretrain", changes=None, model="llama", ranks=1, memory=80 * GIB, device="cuda"):
        settings = {"model.path": str(assets / model), "data.train": "unread", "data.seq_len": 64}
        config = resolve_config(stage, nest(settings | (changes or {})), ranks=ranks)
        return Planner(
            load_task(stage), config, Hardware(ranks, memory, min(8, ranks), device), PRECISIONS["amp_bf16"]
        )

    return make
