"""µP, against its table written out for Llama in plain PyTorch."""

import math
from pathlib import Path

import pytest
import torch

from megatrain.errors import UserError
from megatrain.models.hf.architecture import build_model
from megatrain.models.hf.roles import find_roles
from tests.architectures import load_plainly
from tests.mixtures import saved_model
from tests.parallel.splits import assert_same_run, split
from tests.ranks import run_on_ranks
from tests.reference import global_batches, next_token_loss
from tests.runs import (
    ZERO,
    assert_identical,
    column,
    config_for,
    errors_of,
    relative_error,
    settings_for,
    tensors,
    train,
    train_stages,
)
from tools.shrinking import shrunken_config

# The tiny models are 4 times as wide and twice as deep. So large an epsilon shows in the update.
SCALED = {"optim.base_width": 8, "optim.base_depth": 1, "optim.eps": 1e-4, "optim.lr": 0.01}
SCALED |= {"model.from_scratch": True, "train.max_steps": 3}
ENDS = ("o_proj.weight", "down_proj.weight")


def llama_table(name, tied):
    """The initial root mean square, and the factors of the rate and of epsilon."""
    if "embed" in name:
        return (0.02, 3, 1 / 4) if tied else (1, 10, 1 / 4)
    if "lm_head" in name:
        return 0.02 / 4, 1 / 4, 1
    if name == "model.norm.weight":
        return (1 / 4, 1 / 4, 1) if tied else (1, 1, 1 / 4)
    if name.endswith(ENDS):
        return 0, 1 / 8, 1 / 4
    return (1, 1, 1 / 8) if "norm" in name else (0.02 / 2, 1 / 4, 1 / 8)


def trained_by_the_table(run, start, tied):
    config = config_for("pretrain", run)
    model, groups = load_plainly(start), []
    for name, parameter in model.named_parameters():
        _, rate, eps = llama_table(name, tied)
        decay = 0.1 / rate * (parameter.ndim > 1)
        groups.append({"params": [parameter], "lr": 0.01 * rate, "eps": 1e-4 * eps, "weight_decay": decay})
    before = {name: each.detach().clone() for name, each in model.named_parameters()}
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for rows in global_batches("pretrain", config, 3):
        optimizer.zero_grad()
        next_token_loss(model, rows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return before, {name: each.detach() for name, each in model.named_parameters()}


def assert_follows_the_table(run, start, tied):
    before, expected = trained_by_the_table(run, start, tied)
    for name, actual in tensors(run["output_dir"]).items():
        assert relative_error({name: actual}, {name: expected[name]}, before) < 2e-3, name


def test_initial_values_and_updates_follow_the_table_and_stored_weights_are_kept(assets, tmp_path):
    def run(name, changes):
        return settings_for(assets, "pretrain", tmp_path / name, SCALED | changes)

    untied, still = {"model.overrides": {"tie_word_embeddings": False}}, {"optim.lr": 0, "train.max_steps": 1}
    cases = [
        (True, run("t", {}), run("t0", still)),
        (False, run("u", untied), run("u0", untied | still)),
    ]
    stored = run("stored", {"model.from_scratch": False})
    train(1, "pretrain", stored, *(each for case in cases for each in case[1:]))
    for tied, moving, start in cases:
        for name, values in tensors(start["output_dir"]).items():
            assert values.square().mean().sqrt() == pytest.approx(llama_table(name, tied)[0], rel=0.1), name
        assert_follows_the_table(moving, Path(start["output_dir"], "final"), tied)
    assert_follows_the_table(stored, assets / "llama", tied=True)


def test_a_models_own_multipliers_change_nothing(assets, tmp_path):
    """Clipping is off, since it goes by the gradient of the stored values."""
    multipliers = {"embedding_multiplier": 12.0, "logits_scaling": 8.0, "residual_multiplier": 0.22}
    shared = SCALED | {"model.path": saved_model(assets, "granite"), "optim.clip": None, "optim.lr": 0.03}
    runs = [
        settings_for(assets, "pretrain", tmp_path / f"{tied}{len(own)}", shared)
        | {"model.overrides": {"tie_word_embeddings": tied, "logits_scaling": 1.0} | own}
        for tied in (False, True)
        for own in ({}, multipliers)
    ]
    train(1, "pretrain", *runs)
    for plain, multiplied in (runs[:2], runs[2:]):
        expected = column(plain["output_dir"], "loss")
        assert column(multiplied["output_dir"], "loss") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "optimizer", "layouts"),
    [
        ("mixtral", "adamw", [ZERO[3] | {"parallel.expert": 2}]),
        pytest.param("mixtral", "adamw", [split(tensor=2), split(pipeline=2)], marks=pytest.mark.sweep),
        pytest.param("gemma2", "adamw", [ZERO[1], ZERO[2], split(context=2), {}], marks=pytest.mark.sweep),
        pytest.param("llama", "muon", [ZERO[3], split(tensor=2), split(pipeline=2)], marks=pytest.mark.sweep),
    ],
)
def test_every_layout_gives_the_same_run(assets, tmp_path, family, optimizer, layouts):
    shared = SCALED | {"model.path": str(assets / family), "optim.name": optimizer}
    whole, *runs = (
        settings_for(assets, "pretrain", tmp_path / str(index), shared | layout)
        for index, layout in enumerate([{}, *layouts])
    )
    train(1, "pretrain", whole)
    train(2, "pretrain", *runs)
    for run in runs:
        if optimizer == "muon":  # It orthogonalizes in bf16.
            error = relative_error(tensors(run["output_dir"]), tensors(whole["output_dir"]))
            assert error < torch.finfo(torch.bfloat16).eps
        else:
            assert_same_run(run, whole)


def stop_refuse_and_resume(whole, stopped, reference, refused):
    train_stages([("pretrain", whole), ("pretrain", stopped | {"train.stop_after": 1}), ("dpo", reference)])
    errors = errors_of([("pretrain", each) for each in refused])
    train_stages([("pretrain", stopped)])
    return errors


def test_a_run_resumes_under_its_own_base_alone_and_a_reference_starts_as_its_policy(assets, tmp_path):
    whole, stopped, adapted = (settings_for(assets, "pretrain", tmp_path / name, SCALED) for name in "abc")
    reference = settings_for(assets, "dpo", tmp_path / "dpo", SCALED | {"train.max_steps": 1})
    refused = {
        "optim.base_width: 8 -> 16": stopped | {"optim.base_width": 16},
        "optim.base_depth: 1 -> null": stopped | {"optim.base_depth": None},
        "can't tell the role of": adapted | {"model.from_scratch": False, "lora.rank": 2},
        "set base_width too": adapted | {"optim.base_width": None},
        "none for adam": adapted | {"optim.name": "adam"},
    }
    (errors,) = run_on_ranks(1, stop_refuse_and_resume, whole, stopped, reference, list(refused.values()))
    assert [words for words, error in zip(refused, errors, strict=True) if words not in error] == []
    assert_identical(tensors(stopped["output_dir"], ""), tensors(whole["output_dir"], ""))
    assert column(reference["output_dir"], "loss") == pytest.approx([math.log(2)])


@pytest.mark.parametrize(("family", "reason"), [("openai-gpt", "residual"), ("olmo", "no norm's gain")])
def test_a_model_without_a_place_for_a_multiplier_is_refused(family, reason):
    config = shrunken_config(family)
    config.tie_word_embeddings = True
    with pytest.raises(UserError, match=reason):
        find_roles(build_model(config), torch.device("cpu"))


def losing_the_gates_gradient(graph, _):
    def run(*inputs):
        return graph(*(x.detach() if getattr(x, "shape", None) == (40, 32) else x for x in inputs))

    return run


def compiled_rightly_and_wrongly(plain, right, wrong):
    with torch.compiler.set_stance(force_backend="eager"):
        train_stages([("pretrain", plain), ("pretrain", right)])
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=losing_the_gates_gradient):
        return errors_of([("pretrain", wrong)])


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [("llama", 1, {}), pytest.param("gemma2", 2, ZERO[3], marks=pytest.mark.sweep)],
)
def test_the_check_of_compiled_blocks_sees_behind_the_zeros(assets, tmp_path, family, ranks, changes):
    shared = SCALED | changes | {"model.path": str(assets / family), "kernels": "plain", "train.max_steps": 1}
    runs = [
        settings_for(assets, "pretrain", tmp_path / name, shared | {"compile": name != "plain"})
        for name in ("plain", "right", "wrong")
    ]
    (message,) = run_on_ranks(ranks, compiled_rightly_and_wrongly, *runs)[0]
    assert "the gradient of model.layers.0.mlp.gate_proj.weight" in message
    assert relative_error(*(tensors(run["output_dir"]) for run in runs[:2])) < 1e-6
