"""The released `Task` had nine methods and no state, so every other name in a subclass is its author's."""

import dataclasses
import os

import pytest
import torch

import megatrain
from tests.ranks import run_on_ranks
from tests.released.archive import unpack_runs
from tests.released.runs import FSDP, STOPPED, figures, weights
from tests.released.user_code import Regression

NAMES = """
    args batch build build_model cfg check close config content data data_loader dataloader dataset defaults
    device dtype encoder engine eval_step evaluate export finish forward generate identify identity init
    load load_state_dict loader log logger measure mesh metrics model_config models module name optimizer
    policy precision predict prepare rank reference run runtime save score seed settings setup size stage
    start state state_dict step teacher tokenizer train train_step training_step update validate weights
    world _config _device _model _runtime _setup _tokenizer
"""


def plain(used):
    return Regression()


def with_attributes(used):
    class Own(Regression):
        def __init__(self):
            self.dropout = 0.0
            vars(self).update({name: f"my {name}" for name in NAMES.split()})

    return Own()


def with_methods(used):
    methods = {name: lambda *_, name=name, **__: used.append(name) for name in NAMES.split()}
    return type("Own", (Regression,), methods)()


def with_properties(used):
    properties = {name: property(lambda _, name=name: used.append(name)) for name in NAMES.split()}
    return type("Own", (Regression,), properties)()


def frozen(used):
    @dataclasses.dataclass(frozen=True)
    class Own(Regression):
        dropout: float = 0.0
        name: str = "mine"

    return Own()


KINDS = [with_attributes, with_methods, with_properties, frozen]


def train_each(folder):
    os.chdir(folder)
    found = {}
    for kind in (plain, *KINDS):
        task = kind(used := [])
        before = dict(vars(task))
        for stop in (2, None):
            changes = {"output_dir": kind.__name__, "train.max_steps": 3, "train.stop_after": stop}
            outcome = megatrain.train(task, STOPPED["custom"].settings | FSDP, changes)
        assert (outcome.finished, outcome.step, str(outcome.final)) == (True, 3, f"{kind.__name__}/final")
        found[kind.__name__] = used + [name for name in before if vars(task)[name] is not before[name]]
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = unpack_runs(tmp_path_factory.mktemp("names"))
    return folder, run_on_ranks(1, train_each, folder)[0]


@pytest.mark.parametrize("kind", [kind.__name__ for kind in KINDS])
def test_a_task_with_its_own_init_and_ordinary_names_trains_as_one_without(trained, kind):
    folder, used_or_replaced = trained
    assert used_or_replaced[kind] == []
    assert figures(folder / kind) == figures(folder / "plain")
    torch.testing.assert_close(
        weights(folder / kind / "final"), weights(folder / "plain/final"), rtol=0, atol=0
    )
