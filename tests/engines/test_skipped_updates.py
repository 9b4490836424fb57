"""Updates that are vetoed, overflow or leave a module unused, on every engine."""

import math

import pytest
import torch
from torch import nn

from megatrain.config.loading import build_config, nest
from megatrain.config.schema import OptimConfig
from megatrain.distributed.mesh import join_mesh
from megatrain.engines.loading import weight_shards
from megatrain.learning.runtime import Runtime
from megatrain.learning.task import Task
from megatrain.optim.state import describe_optimizer, optimizer_shards
from tests.ranks import run_on_ranks
from tests.reference import train_plainly
from tests.runs import FSDP, ZERO, assert_identical, relative_error

LAYOUTS = {"fsdp": FSDP, **{f"zero{name}": settings for name, settings in ZERO.items()}}
OPTIM = {"optim.lr": 0.01, "train.micro_batch_size": 1}
BATCHES = [[1, 2, 3], [4, 6, 8], [5, 7, 2]]
"""Odd rows use the modules that even rows don't, so ranks differ, and the second batch uses them nowhere."""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, hidden, is_odd):
        return torch.tanh(self.always(self.sometimes(hidden) if is_odd else hidden))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.sometimes = nn.Embedding(9, 5), nn.Linear(5, 5)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.gain = nn.Parameter(torch.tensor(0.3))

    def forward(self, row):
        hidden = self.table(torch.tensor([abs(row)]))
        hidden = self.sometimes(hidden) if row % 2 else hidden
        if row < 0:  # The loss stays finite; only the gradient is spoiled.
            hidden.register_hook(lambda grad: grad * math.inf)
        for block in self.blocks:
            hidden = block(hidden, row % 2)
        return (self.gain * hidden).float().square().sum()


def plain_network():
    torch.manual_seed(0)
    return Network()


class Squares(Task):
    def model(self):
        return plain_network()

    def filler_row(self):
        return 0

    def collate(self, rows):
        return rows

    def loss(self, model, batch, step):
        with torch.autocast("cpu", enabled=False):
            return sum(model(row) for row in batch)


def whole(shards, ranks):
    tensors = {name: torch.zeros(shard.shape) for name, shard in shards.items()}
    for name, shard in shards.items():
        for box in () if shard.is_replica else shard.boxes:
            tensors[name][box.slices] = box.values
        torch.distributed.all_reduce(tensors[name])
    return tensors


def follow_script(settings, script, task=Squares):
    """Each entry is a batch and the reason to skip it, if any."""
    mesh = join_mesh("cpu")
    learner = Runtime.of(build_config(nest(OPTIM | settings)), mesh).learner(task())
    engine = learner.engine
    results, scales = [], []
    for batch, reason in script:
        rows = batch[mesh.data.rank :: mesh.data.size]
        results.append(learner.train(learner.batch_of(rows, rows, 1), 0.01, lambda _, r=reason: r))
        scales.append(engine.loss_scale())
    state = whole(weight_shards(engine), mesh), whole(optimizer_shards(engine), mesh)
    return results, scales, *state, describe_optimizer(engine, OptimConfig())["scalars"]["step"]


def follow_everywhere(precision, scripts):
    return {
        name: [follow_script(layout | {"precision": precision}, script) for script in scripts]
        for name, layout in LAYOUTS.items()
    }


@pytest.mark.parametrize("precision", ["fp32", "amp_bf16", "amp_fp16"])
def test_nothing_of_a_skipped_batch_remains(precision):
    clean = [(batch, None) for batch in BATCHES]
    troubled = [([1, 3, 5], "spike"), clean[0], ([8, 7, 6], "spike"), clean[1], ([2, -3, 4], None), clean[2]]
    by_rank = run_on_ranks(2, follow_everywhere, precision, [clean, troubled])
    for outcomes in by_rank:
        for name, ((_, _, *expected), (results, scales, weights, moments, steps)) in outcomes.items():
            skipped = [result.skipped for result in results]
            assert skipped == ["spike", None, "spike", None, "the gradient is not finite", None], name
            assert steps == 3, name
            if precision == "amp_fp16":  # The halved scale rounds the last gradient differently.
                assert [scale.scale for scale in scales] == [2**16] * 4 + [2**15] * 2, name
                assert relative_error(moments, expected[1]) < 1e-3, name
            else:
                assert_identical(weights, expected[0])
                assert_identical(moments, expected[1])


def test_modules_that_only_some_batches_use_get_the_plain_update():
    outcomes, *_ = run_on_ranks(
        3, follow_everywhere, "fp32", [[(batch + batch[:1], None) for batch in BATCHES]]
    )
    plain = train_plainly(
        plain_network(),
        [batch + batch[:1] for batch in BATCHES],
        lambda network, rows: sum(map(network, rows)) / len(rows),
        build_config(nest(OPTIM)).optim,
    )
    for name, [(results, _, weights, _, _)] in outcomes.items():
        assert relative_error(weights, plain.weights, plain.start) < 1e-4, name
        assert [result.grad_norm for result in results] == pytest.approx(plain.grad_norms, rel=1e-5), name


MASKED = ("table.weight", "blocks.1.always.weight")


def mask_gradient(parameter):
    parameter.grad[:, :2] = 0


class Masking(Squares):
    def model(self):
        network = plain_network()
        first, second = map(network.get_parameter, MASKED)
        first.register_hook(lambda grad: grad * (torch.arange(5) > 1))
        second.register_post_accumulate_grad_hook(mask_gradient)
        return network


def moments_under_masks():
    script = [(BATCHES[0], None)] * 2
    layouts = FSDP, ZERO[1], ZERO[3]
    return [follow_script(each | {"precision": "amp_bf16"}, script, Masking)[3] for each in layouts]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_hook_on_a_parameters_gradient_runs_on_every_engine(ranks):
    for moments in run_on_ranks(ranks, moments_under_masks)[0]:
        for name in MASKED:
            assert moments[f"exp_avg/{name}"].any(0).tolist() == [False, False, True, True, True], name
