"""Compilation in real runs."""

import os

import pytest
import torch

from megatrain.building import steps
from megatrain.kernels import fused_loss
from megatrain.kernels.linear import linears
from tests.engines.test_same_update import assert_matches, plain_run
from tests.parallel.splits import EXACTING, assert_same_run, saved_model, split
from tests.ranks import run_on_ranks
from tests.runs import FSDP, ZERO, errors_of, settings_for, train, train_here

ENGINES = {"fsdp": FSDP, "zero3": ZERO[3]}


def test_compiled_blocks_and_loss_give_the_plain_update(assets, tmp_path):
    compiled = {"compile": True, "train.batch_size": 4, "train.micro_batch_size": 2}
    runs = [
        settings_for(assets, "pretrain", tmp_path / name, each | compiled) for name, each in ENGINES.items()
    ]
    train(1, "pretrain", *runs)
    for run in runs:
        assert_matches(run, plain_run(run))


def test_compiled_blocks_on_two_fsdp_ranks_give_the_plain_update_across_a_resume(assets, tmp_path):
    """The blocks and the loss have the shapes of the test above, so Inductor may have their kernels."""
    compiled = {"compile": True, "train.batch_size": 4, "train.micro_batch_size": 2}
    run = settings_for(assets, "pretrain", tmp_path, FSDP | compiled)
    train(2, "pretrain", run | {"train.stop_after": 2}, run)
    assert_matches(run, plain_run(run))


def train_with_traced_graphs(stage, runs):
    """On each rank. The rewritten graphs run as they are, since generating their kernels takes minutes."""
    fused = []

    def without_inductor(traced, inputs, **_):
        nodes = [node for each in traced.modules() for node in each.graph.nodes]
        fused.extend(node for node in nodes if node.target is linears and len(node.args[1]) > 1)
        return torch._dynamo.lookup_backend("aot_eager")(traced, inputs)

    torch._inductor.compile = without_inductor
    fused_loss._compiled = lambda function: function
    counts = []
    for run in runs:
        torch._dynamo.reset()
        fused.clear()
        train_here(stage, run)
        counts.append(len(fused))
    return counts


LORA, SWEEP = {"lora.rank": 2}, pytest.mark.sweep


@pytest.mark.parametrize(
    ("ranks", "layout", "feature"),
    [
        (2, FSDP, {"optim.name": "muon"}),
        pytest.param(2, ZERO[3] | split(tensor=2), LORA, marks=SWEEP),
        pytest.param(1, FSDP, LORA | {"model.activation_checkpointing": "selective"}, marks=SWEEP),
        pytest.param(1, FSDP, LORA | {"model.quantize": "nf4"}, marks=SWEEP),
        pytest.param(2, ZERO[3], {"model.activation_checkpointing": "full"}, marks=SWEEP),
        pytest.param(2, FSDP | split(context=2), {}, marks=SWEEP),
        pytest.param(2, FSDP | split(pipeline=2), {}, marks=SWEEP),
    ],
    ids=str,
)
def test_fused_projections_give_the_update_of_plain_kernels(assets, tmp_path, ranks, layout, feature):
    stage = "sft" if ranks == 1 else "pretrain"  # SFT's varying shapes take far longer to trace.
    shared = EXACTING | feature | {"train.max_steps": 2, "train.micro_batch_size": 2}
    if "model.quantize" in feature:
        shared |= saved_model(assets, tmp_path / "model", "llama", hidden_size=64, intermediate_size=64)
    plain = settings_for(assets, stage, tmp_path / "plain", shared | {"kernels": "plain"})
    run = settings_for(assets, stage, tmp_path / "fused", shared | layout | {"compile": True})
    train(1, stage, plain)
    assert all(run_on_ranks(ranks, train_with_traced_graphs, stage, [run])[0])
    # Muon rounds to bf16, where a difference in fp32's last place may flip a bit.
    assert_same_run(run, plain, limit=1e-2 if "optim.name" in feature else 1e-4)


def train_with_compiled_update(runs):
    """On each rank. Only the optimizer is compiled, so that both kernels get the same gradients."""
    steps.tune_block = lambda *_, **__: None
    fused_loss._compiled = lambda function: function
    train_here("pretrain", *runs)


def test_one_pass_gives_the_plain_optimizers_update_and_resumes(assets, tmp_path):
    def run(name, kernel, **more):
        changes = {"precision": "amp_bf16", "compile": True, "optim.clip": 0.05, "train.max_steps": 2}
        kernels = {"kernels": {"update": kernel}}
        return settings_for(
            assets, "pretrain", tmp_path / f"{name}-{kernel}", ENGINES[name] | changes | kernels | more
        )

    stopped = [run(name, "one_pass", **{"train.stop_after": 1}) for name in ENGINES]
    pairs = [(run(name, "one_pass"), run(name, "plain")) for name in ENGINES]
    run_on_ranks(1, train_with_compiled_update, [*stopped, *(each for pair in pairs for each in pair)])
    for pair in pairs:
        assert_same_run(*pair)


def test_a_kernel_of_compiled_code_is_refused_in_an_uncompiled_run(assets, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path, {"kernels": {"projections": "fused"}})
    assert "fused needs compile: true" in run_on_ranks(1, errors_of, [("pretrain", run)])[0][0]


def errors_without_a_compiler_on_rank_1(run):
    steps.has_compiler = lambda: os.environ["RANK"] != "1"
    return errors_of([("pretrain", run)])


def test_one_host_without_a_compiler_stops_every_rank_of_a_compiled_run(assets, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path, {"compile": True})
    for (error,) in run_on_ranks(2, errors_without_a_compiler_on_rank_1, run):
        assert "on every host" in error
