"""Splits together with the options that they meet, and with other architectures."""

import pytest
import torch

import megatrain
from tests.parallel.splits import assert_same_run, saved_model, split
from tests.parallel.test_compiled import compile_and_count
from tests.parallel.test_same_update import check
from tests.parallel.test_stages import SPLITS, runs_of
from tests.ranks import run_on_ranks
from tests.runs import ZERO, assert_identical, column, metrics, relative_error, tensors, train, train_here

CONTEXT, TENSOR, PIPELINE = SPLITS


def test_activation_checkpointing(assets, tmp_path):
    layouts = [
        each | {"model.activation_checkpointing": kind} for each in SPLITS for kind in ("full", "selective")
    ]
    layouts += [each | {"model.activation_checkpointing": "full_with_collectives"} for each in SPLITS[:2]]
    check(assets, tmp_path, {"model.path": str(assets / "gemma2")}, {2: layouts})


@pytest.mark.sweep
def test_compiled_blocks(assets, tmp_path):
    layout = split(context=2, tensor=2) | {"compile": True, "model.activation_checkpointing": "full"}
    model = saved_model(assets, tmp_path / "model", "llama", num_hidden_layers=4)
    whole, run = runs_of(assets, tmp_path, "sft", model, [{}, layout])
    train(1, "sft", whole)
    breaks, graphs = run_on_ranks(4, compile_and_count, run)[0]
    assert_same_run(run, whole)
    assert not breaks and graphs <= 4  # For all blocks one, and the loss's.


def test_muon_orthogonalizes_whole_matrices(assets, tmp_path):
    """It works in bf16, where one rounding that falls the other way shows in the whole update."""
    layouts = [{"train.stop_after": 0}, {}, *SPLITS, split(tensor=2) | ZERO[2]]
    start, whole, *runs = runs_of(
        assets, tmp_path, "pretrain", {"optim.name": "muon", "train.max_steps": 1}, layouts
    )
    train(2, "pretrain", start, whole, *runs)
    expected, initial = tensors(whole["output_dir"]), tensors(start["output_dir"])
    for run in runs:
        assert relative_error(tensors(run["output_dir"]), expected, initial) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [pytest.param("amp_bf16", torch.bfloat16, marks=pytest.mark.sweep), ("amp_fp16", torch.float16)],
)
def test_sixteen_bits_stay_within_their_rounding(assets, tmp_path, precision, dtype):
    layouts = [{}, *SPLITS, *(split(tensor=2) | ZERO[stage] for stage in range(4))]
    whole, *runs = runs_of(
        assets, tmp_path, "pretrain", {"precision": precision, "train.max_steps": 1}, layouts
    )
    train(2, "pretrain", whole | {"precision": "fp32"}, *runs)
    moments, spacing = tensors(whole["output_dir"], "optimizer/exp_avg/"), torch.finfo(dtype).eps
    for run in runs:
        folder = run["output_dir"]
        assert relative_error(tensors(folder, "optimizer/exp_avg/"), moments) < 2 * spacing, run
        assert column(folder, "grad_norm") == pytest.approx(
            column(whole["output_dir"], "grad_norm"), rel=spacing
        ), run


@pytest.mark.sweep
def test_float8_is_as_close_to_bf16_as_it_is_unsplit(assets, tmp_path):
    shared = saved_model(assets, tmp_path / "model", "qwen3", intermediate_size=64)
    shared |= {"precision": "amp_bf16", "model.float8": True, "train.max_steps": 1}
    plain, *runs = runs_of(assets, tmp_path, "pretrain", shared, [{"model.float8": False}, {}, *SPLITS])
    train(2, "pretrain", plain, *runs)
    expected = tensors(plain["output_dir"], "optimizer/exp_avg/")
    unsplit, *errors = (
        relative_error(tensors(run["output_dir"], "optimizer/exp_avg/"), expected) for run in runs
    )
    assert errors == pytest.approx([unsplit] * len(errors), rel=0.25)


class InfiniteOnOneRank(megatrain.LanguageTask):
    """At step 2, in the gradient of the last rank's part of the last block, which the loss doesn't show."""

    def loss(self, model, batch, step):
        weight = model.model.model.layers[-1].mlp.up_proj
        if step.number != 2 or torch.distributed.get_rank() == 0:
            return -model.log_probs(batch).sum()

        def spoil(_, inputs, output):
            output.register_hook(lambda grad: grad * torch.inf)

        with weight.register_forward_hook(spoil):
            return -model.log_probs(batch).sum()


def test_an_overflow_on_one_rank_skips_the_update_on_all(assets, tmp_path):
    layouts = [*SPLITS, split(tensor=2) | ZERO[2], split(tensor=2) | ZERO[3]]
    shared = saved_model(assets, tmp_path / "model", "llama", num_hidden_layers=4) | {"precision": "amp_fp16"}
    runs = runs_of(assets, tmp_path, "sft", shared | {"train.max_steps": 2, "checkpoint.every": 1}, layouts)
    run_on_ranks(2, train_here, InfiniteOnOneRank(), *runs)
    for run in runs:
        folder = run["output_dir"]
        assert [bool(line.get("skipped")) for line in metrics(folder)] == [False, True], run
        assert_identical(tensors(folder), tensors(f"{folder}/checkpoints/step_000001"))


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_routers_see_whole_rows(assets, tmp_path, family):
    shared = saved_model(assets, tmp_path / "model", family) | {"moe.z_loss": 0.01}
    whole, *runs = runs_of(assets, tmp_path, "pretrain", shared, [{}, *SPLITS])
    train(2, "pretrain", whole, *runs)
    for run in runs:
        assert_same_run(run, whole, "router_z_loss", "expert_load")


def test_an_adapted_router_is_recomputed_selectively(assets, tmp_path):
    shared = saved_model(assets, tmp_path / "model", "deepseek_v3") | {"lora.rank": 2, "train.max_steps": 2}
    layouts = [{}, TENSOR | {"model.activation_checkpointing": "selective"}]
    whole, run = runs_of(assets, tmp_path, "sft", shared, layouts)
    train(2, "sft", whole, run)
    assert any("gate.lora_A" in name for name in tensors(run["output_dir"]))
    assert_same_run(run, whole)


_DYNAMIC = {
    "max_position_embeddings": 24,
    "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
}


def test_rotary_scaling_follows_the_whole_rows_length(assets, tmp_path):
    shared = saved_model(assets, tmp_path / "model", "llama", **_DYNAMIC) | {"train.micro_batch_size": 1}
    whole, run = runs_of(assets, tmp_path, "sft", shared, [{}, CONTEXT])
    train(1, "sft", whole)
    train(2, "sft", run)
    assert_same_run(run, whole)


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("gpt_oss", SPLITS),  # Sinks.
        ("llama4_text", [CONTEXT, PIPELINE]),  # Chunks, and queries scaled by position.
        ("phi3", [TENSOR]),  # Fused projections.
        ("gpt2", [CONTEXT, PIPELINE]),  # Learnt positions.
        ("bamba", [PIPELINE]),
        ("bloom", [PIPELINE]),  # Padded batches.
    ],
)
def test_other_architectures(assets, tmp_path, family, layouts):
    model = saved_model(assets, tmp_path / "model", family) | (
        {"moe.balance": "none"} if family == "gpt_oss" else {}
    )
    check(assets, tmp_path, model, {2: layouts})
