"""The elementwise optimizers, their state in checkpoints, and rates by pattern."""

import inspect

import pytest
import torch

from megatrain.config.loading import build_config
from megatrain.config.optimizers import OPTIONS, takes
from megatrain.errors import UserError
from megatrain.optim.optimizers import ElementwiseRule
from megatrain.optim.state import SCALAR_STATE
from tests.architectures import load_plainly
from tests.ranks import run_on_ranks
from tests.reference import global_batches, next_token_loss
from tests.runs import (
    FSDP,
    ZERO,
    config_for,
    relative_error,
    settings_for,
    status,
    tensors,
    train,
    train_here,
)

# Each with the options that give it the most state.
ADAM = {"betas": (0.9, 0.95), "eps": 1e-6}
CASES = {
    "sgd": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.1}, {}),
    "adam": (torch.optim.Adam, {"amsgrad": True}, ADAM),
    "adamw": (torch.optim.AdamW, {"amsgrad": True}, ADAM),
    "nadam": (torch.optim.NAdam, {"momentum_decay": 0.01}, ADAM),
    "radam": (torch.optim.RAdam, {"decoupled_weight_decay": True}, ADAM),
    "adamax": (torch.optim.Adamax, {}, ADAM),
    "adadelta": (torch.optim.Adadelta, {"rho": 0.8}, {"eps": 1e-6}),
    "adagrad": (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.01}, {"eps": 1e-6}),
    "rmsprop": (torch.optim.RMSprop, {"momentum": 0.5, "centered": True}, {"eps": 1e-6}),
}
SCALES = {"*.mlp.*": 0.5, "model.layers.0.*": 3, "model.norm.weight": 0}


def plain_run(settings, batches, name):
    model, (kind, options, shared) = load_plainly(settings["model.path"]), CASES[name]
    named = dict(model.named_parameters())
    start = {key: parameter.detach().clone() for key, parameter in named.items()}
    groups = [
        {
            "params": [parameter],
            "lr": 0.01 * 0.5 ** (".mlp." in key) * 3 ** (".layers.0." in key) * (key != "model.norm.weight"),
            "weight_decay": 0.01 * (parameter.ndim > 1),
        }
        for key, parameter in named.items()
    ]
    optimizer = kind(groups, **options, **shared)
    for rows in batches:
        optimizer.zero_grad()
        next_token_loss(model, rows).backward()
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        optimizer.step()
    return {key: parameter.detach() for key, parameter in named.items()}, start


def test_every_optimizer_gives_the_plain_update_across_a_change_of_engine(assets, tmp_path):
    assert CASES.keys() == OPTIONS.keys() - {"muon"}
    zero, runs, launches = [ZERO[3], ZERO[2], ZERO[0], ZERO["2_offload"]], {}, []
    for index, (name, (_, options, shared)) in enumerate(CASES.items()):
        optim = {"name": name, "options": options, "lr": 0.01, "lr_scales": SCALES, "weight_decay": 0.01}
        changes = {f"optim.{key}": value for key, value in (optim | shared).items()}
        runs[name] = settings_for(assets, "pretrain", tmp_path / name, changes)
        first, second = (FSDP, zero[index // 2 % 4])[:: (-1) ** index]
        launches += [runs[name] | first | {"train.stop_after": 2}, runs[name] | second]
    train(2, "pretrain", *launches)
    batches = global_batches("pretrain", config_for("pretrain", runs["sgd"]), 4)
    for name, run in runs.items():
        assert relative_error(tensors(run["output_dir"]), *plain_run(run, batches, name)) < 1e-3, name


@pytest.mark.parametrize("name", CASES)
def test_the_tables_agree_with_pytorch(name):
    kind, options, _ = CASES[name]
    signature = inspect.signature(kind).parameters
    assert {key: signature[key].default for key in OPTIONS[name]} == OPTIONS[name]
    assert [takes(name, key) for key in ("betas", "eps")] == [key in signature for key in ("betas", "eps")]
    config = build_config({"optim": {"name": name, "options": options}}).optim
    state = ElementwiseRule(config).blank_state(torch.ones(5))
    assert all(value.shape == (() if key in SCALAR_STATE else (5,)) for key, value in state.items())
    assert config.weight_decay == (0.1 if name == "adamw" else 0)


@pytest.mark.parametrize(
    ("optim", "message"),
    [
        ({"name": "Adafactor"}, "only part of a matrix"),
        ({"name": "lbfgs"}, "several times"),
        ({"name": "moun"}, "did you mean muon"),
        ({"name": "sgd", "options": {"rho": 0.9}}, "sgd has no option 'rho'; it has momentum"),
        ({"name": "sgd", "options": {"lr": 0.1}}, "set optim.lr"),
        ({"name": "sgd", "options": {"nesterov": True}}, "needs options.momentum"),
        ({"name": "sgd", "options": {"momentum": "high"}}, "takes a number"),
        ({"name": "sgd", "betas": [0.5, 0.6]}, "optim.betas doesn't apply to sgd"),
        ({"name": "muon", "options": {"momentum": 1}}, "below 1"),
        ({"name": "muon", "options": {"parameters": "*"}}, "a list of patterns"),
        ({"lr_scales": {"*": -1}}, "optim.lr_scales"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_reason(optim, message):
    with pytest.raises(UserError, match=message):
        config_for("sft", {"data.train": "unread.jsonl", "optim": optim})


def refusals(*runs):
    messages = []
    for settings in runs:
        try:
            train_here("pretrain", settings)
        except UserError as error:
            messages.append(str(error))
    return messages


def test_a_pattern_that_matches_nothing_is_an_error(assets, tmp_path):
    changes = [
        {"optim.lr_scales": {"embed": 0.1}},
        {"optim.name": "muon", "optim.options": {"parameters": ["*.mlp.*", "*norm*"]}},
    ]
    runs = [settings_for(assets, "pretrain", tmp_path / str(at), each) for at, each in enumerate(changes)]
    [(scales, matrices)] = run_on_ranks(1, refusals, *runs)
    assert "'embed' matches no trained parameter" in scales and "try '*embed*'" in scales
    assert "'*norm*' matches no matrix" in matrices


def test_a_changed_optimizer_is_refused_on_resume_and_starts_afresh_on_a_branch(assets, tmp_path):
    run = settings_for(assets, "pretrain", tmp_path / "run", {"optim.name": "sgd", "train.stop_after": 2})
    branch = {"output_dir": str(tmp_path / "branch"), "resume": run["output_dir"], "train.stop_after": None}
    muon, momentum = {"optim.name": "muon"}, {"optim.options": {"momentum": 0.9}}
    [messages] = run_on_ranks(1, refusals, run, run | muon, run | momentum, run | muon | branch)
    assert len(messages) == 2
    assert "from sgd to muon" in messages[0] and "from sgd to sgd with momentum" in messages[1]
    assert status(tmp_path / "run")["status"] == "stopped"
    assert status(tmp_path / "branch")["step"] == 4
    assert "from sgd to muon, so its state starts afresh" in (tmp_path / "branch" / "train.log").read_text()
