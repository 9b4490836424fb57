"""A compiler that gets gradients wrong stops a run before its first update. A right one changes nothing."""

import pytest
import torch

from megatrain.learning import learner
from tests.parallel.splits import saved_model, split
from tests.ranks import run_on_ranks
from tests.runs import ZERO, assert_identical, column, errors_of, settings_for, tensors, train_here

COMPILED = {"compile": True, "train.max_steps": 1}


def scaling_gradients(factor):
    """A compiler whose forward pass is right."""

    def backend(graph, _):
        def run(*inputs):
            trained = [isinstance(each, torch.nn.Parameter) and each.ndim == 2 for each in inputs]
            pairs = zip(inputs, trained, strict=True)
            return graph(
                *(x.detach() + factor * (x - x.detach()) if is_trained else x for x, is_trained in pairs)
            )

        return run

    return backend


def refusals(factor, runs):
    with torch.compiler.set_stance(force_backend=scaling_gradients(factor)):
        return errors_of(runs)


def test_blocks_that_would_not_train_are_refused_on_every_rank_of_both_engines(assets, tmp_path):
    """DPO's own first gradient may be nothing but rounding, and dropout differs when compiled."""
    dropout = {"model.overrides": {"attention_dropout": 0.1}}
    cases = [("dpo", ZERO[3]), ("sft", split(pipeline=2) | dropout)]
    runs = [(stage, settings_for(assets, stage, tmp_path / stage, COMPILED | each)) for stage, each in cases]
    for messages in run_on_ranks(2, refusals, 0.0, runs):
        for message in messages:
            assert "changes the gradient of model.layers.0." in message and "compile: false" in message
    assert not list(tmp_path.glob("*/checkpoints/step*"))


@pytest.mark.parametrize(("precision", "factor"), [("fp32", 1.05), ("amp_bf16", 0.5)])
def test_a_gradient_of_the_wrong_size_is_refused(assets, tmp_path, precision, factor):
    changes = COMPILED | {"precision": precision, "kernels": "plain"}
    run = settings_for(assets, "pretrain", tmp_path, changes)
    ((message,),) = run_on_ranks(1, refusals, factor, [("pretrain", run)])
    assert "the gradient of model.layers.0." in message


def train_without_and_with_the_check(runs):
    check, graphs = learner.check_compiled_blocks, []
    with torch.compiler.set_stance(force_backend="eager"):
        for learner.check_compiled_blocks, run in zip([lambda *_: None, check], runs, strict=True):
            train_here("sft", run)
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    return graphs


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", ZERO[2] | {"precision": "amp_fp16", "model.overrides": {"resid_pdrop": 0.1}}),
        pytest.param("mixtral", {}, marks=pytest.mark.sweep),
    ],
)
def test_the_check_compiles_nothing_more_and_leaves_no_trace(assets, tmp_path, family, changes):
    changes = COMPILED | saved_model(assets, tmp_path / "model", family) | changes | {"train.max_steps": 2}
    runs = [settings_for(assets, "sft", tmp_path / name, changes) for name in ("unchecked", "checked")]
    ((before, after),) = run_on_ranks(1, train_without_and_with_the_check, runs)
    assert 0 < before == after
    assert_identical(*(tensors(run["output_dir"], "") for run in runs))
    assert column(runs[0]["output_dir"], "loss") == column(runs[1]["output_dir"], "loss")
