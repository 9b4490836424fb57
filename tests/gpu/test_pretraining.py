"""Pretraining on a GPU against plain PyTorch on the CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.architectures import tiny_config
from tests.engines.test_same_update import (
    assert_matches,
    layouts_for,
    plain_run,
    with_balancing_loss,
)
from tests.gpu.runs import BF16, MOMENTS, assert_within_rounding, installed, train_on_gpu
from tests.reference import next_token_loss
from tests.runs import FSDP, ZERO, column, relative_error, settings_for, tensors, train

pytestmark = pytest.mark.gpu

ENGINES = installed({"fsdp": FSDP, "zero3": ZERO[3]})


def runs_of(assets, folder, layouts, changes):
    """Of the tiny models, only Qwen3 has heads that are wide enough for the fast kernels."""
    shared = {"model.path": str(assets / "qwen3"), "train.micro_batch_size": 2} | changes
    return [settings_for(assets, "pretrain", folder / name, shared | each) for name, each in layouts.items()]


def assert_follows(run, plain):
    if run["precision"] == "fp32":
        assert_matches(run, plain)
    assert_within_rounding("pretrain", run, plain.first_moments, plain.losses)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("precision", ["fp32", "amp_bf16", "amp_fp16", "pure_bf16"])
def test_every_layout_gives_the_plain_update(assets, tmp_path, precision, ranks):
    runs = runs_of(assets, tmp_path, installed(layouts_for(precision)), {"precision": precision})
    train_on_gpu(ranks, "pretrain", *runs)
    plain = plain_run(runs[0])
    for run in runs:
        assert_follows(run, plain)


@pytest.mark.parametrize("checkpointing", ["none", "selective", "full"])
def test_compiled_blocks_give_the_plain_update(assets, tmp_path, checkpointing):
    changes = BF16 | {"compile": True, "model.activation_checkpointing": checkpointing}
    runs = runs_of(assets, tmp_path, ENGINES, changes)
    train_on_gpu(1, "pretrain", *runs)
    for run in runs:
        assert_follows(run, plain_run(run))


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "mixtral"])
def test_other_architectures_give_the_plain_update(assets, tmp_path, architecture):
    wide_heads = {"n_head": 2} if architecture == "gpt2" else {"head_dim": 16}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(tiny_config(architecture, **wide_heads)).save_pretrained(tmp_path / "in")
    model = {"model.path": str(tmp_path / "in"), "model.tokenizer": str(assets / "llama"), "optim.eps": 1e-6}
    model |= {"moe.balance": "row"} if architecture == "mixtral" else {}
    exact = runs_of(assets, tmp_path / "fp32", ENGINES, model)
    # Rounding to bf16 sends some tokens to other experts, so there only the loss is compared.
    mixed = runs_of(assets, tmp_path / "bf16", ENGINES, model | BF16)
    train_on_gpu(1, "pretrain", *exact, *mixed)
    plain = plain_run(exact[0], with_balancing_loss if architecture == "mixtral" else next_token_loss)
    for run in exact:
        assert_matches(run, plain)
    for run in mixed:
        if architecture == "mixtral":
            assert column(run["output_dir"], "loss") == pytest.approx(plain.losses, rel=0.01)
        else:
            assert_follows(run, plain)


@pytest.mark.parametrize(("ranks", "compiled"), [(1, False), (2, True)])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "mxfp8"])
def test_float8_is_as_close_to_fp32_as_its_emulation(assets, tmp_path, recipe, ranks, compiled):
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < ((10, 0) if recipe == "mxfp8" else (8, 9)):
        pytest.skip("needs a later GPU")
    runs = runs_of(assets, tmp_path, ENGINES, BF16 | {"model.float8": recipe, "compile": compiled})
    train_on_gpu(ranks, "pretrain", *runs)
    plain = plain_run(runs[0])
    for run in runs:
        assert_follows(run, plain)
        assert relative_error(tensors(run["output_dir"], MOMENTS), plain.first_moments) > 0.04


def test_a_run_moves_between_cpus_and_gpus_engines_and_rank_counts(assets, tmp_path):
    adam, muon, unbroken = runs_of(
        assets, tmp_path, {"adam": {}, "muon": {"optim.name": "muon"}, "unbroken": {"optim.name": "muon"}}, {}
    )
    other = ENGINES.get("zero3", FSDP)
    launches = [(train, 2, FSDP), (train_on_gpu, 2, other), (train_on_gpu, 1, FSDP), (train, 1, other)]
    for step, (launch, ranks, layout) in enumerate(launches, 1):
        launch(ranks, "pretrain", *(run | layout | {"train.stop_after": step} for run in (adam, muon)))
    train(1, "pretrain", unbroken)
    plain = plain_run(adam)
    assert_matches(adam, plain)
    # The spacing of bf16 numbers, in which Muon iterates.
    assert relative_error(tensors(tmp_path / "muon"), tensors(tmp_path / "unbroken"), plain.start) < 2**-7
