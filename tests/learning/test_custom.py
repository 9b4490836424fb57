"""The public interface: rows, starting weights, settings and mistakes."""

import json
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import megatrain
from megatrain.cli.generate import generate
from megatrain.data.collate import collate, digest
from megatrain.distributed.seeds import seed_generators
from megatrain.errors import UserError
from megatrain.models import plain as building
from tests.learning.custom_runs import EXACT, train_here, train_task
from tests.ranks import run_on_ranks
from tests.runs import FSDP, ZERO, assert_identical, column, settings_for, tensors, train

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray
    caption: str


class Line(megatrain.Task):
    """The least that a task can be."""

    def model(self):
        return nn.Linear(1, 1)

    def loss(self, model, batch, step):
        return (model(batch["x"][:, None])[:, 0] - batch["y"]).square()


@pytest.fixture
def settings(tmp_path):
    records = [{"x": index / 4, "y": index / 2 - 1} for index in range(8)]
    (tmp_path / "points.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    run = {"data.train": tmp_path / "points.jsonl", "output_dir": tmp_path / "run", "train.batch_size": 2}
    return [EXACT, run]


def test_importing_the_package_loads_nothing_and_every_public_name_exists():
    check = "import sys, megatrain; print([m for m in sys.modules if m.startswith(('megatrain.', 'torch'))])"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "[]"
    assert [getattr(megatrain, name).__name__ for name in megatrain.__all__] == megatrain.__all__


def test_a_mapping_a_file_and_words_configure_a_task_with_later_ones_winning(settings, tmp_path):
    (tmp_path / "run.yaml").write_text(
        "optim: {name: sgd, eps: 1e-8, lr: 9, clip: null}\ntrain: {max_steps: 80}"
    )
    words = ["--local_rank=0", "--optim.lr", "0.2", "--train.batch_size", "8"]
    [([outcome], _)] = run_on_ranks(1, train_here, Line(), [[*settings, tmp_path / "run.yaml", words]])
    assert (outcome.finished, outcome.step, outcome.final) == (True, 80, tmp_path / "run" / "final")
    line = {name: value.item() for name, value in tensors(tmp_path / "run").items()}
    assert line == pytest.approx({"weight": 2, "bias": -1}, abs=0.01)
    with pytest.raises(UserError, match="a task of your own, not a Hugging Face model"):
        generate([str(tmp_path / "run"), "--prompt", "a"])


def test_a_built_in_stage_runs_by_name(assets, tmp_path):
    by_name, by_command = (settings_for(assets, "sft", tmp_path / name) for name in "ab")
    train_task(1, "sft", [by_name])
    train(1, "sft", by_command)
    assert_identical(tensors(tmp_path / "a"), tensors(tmp_path / "b"))


def test_a_mistake_raises_from_a_mapping_and_ends_the_program_from_words(settings, capsys):
    with pytest.raises(megatrain.UserError, match=r"lora\.rank doesn't apply to a task of your own"):
        megatrain.train(Line(), *settings, {"lora.rank": 4})
    with pytest.raises(megatrain.UserError, match="must be an instance"):
        megatrain.train(Line, *settings)
    with pytest.raises(SystemExit, match="2"):
        megatrain.train(Line(), *settings, ["--optim.lrr", "1"])
    assert "did you mean optim.lr?" in capsys.readouterr().err


class Experts(Line):
    def model(self):
        return nn.ModuleDict({"layers": nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])})

    def loss(self, model, batch, step):
        return model.layers[torch.distributed.get_rank()](batch["x"][:, None])


@pytest.mark.parametrize("layout", [FSDP, ZERO[3]], ids=["fsdp", "zero3"])
def test_ranks_that_call_different_blocks_get_an_error_and_not_wrong_weights(settings, layout):
    for [message], _ in run_on_ranks(2, train_here, Experts(), [[*settings, layout]]):
        assert message.startswith("rank 0 calls layers.0 while rank 1 calls layers.1")


class Changed(Line):
    def __init__(self, **methods):
        vars(self).update(methods)


def mistakes(settings, folder):
    tasks = {
        "BatchNorm (1) mixes the rows": Changed(
            model=lambda: nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2))
        ),
        "gives no values to weight": Changed(model=lambda: nn.LazyLinear(1)),
        "must return a tensor": Changed(loss=lambda *_: {"total": torch.zeros(())}),
        "a part called 'lr'": Changed(loss=lambda *_: {"loss": torch.zeros(()), "lr": torch.zeros(())}),
        "a whole number from 0 up, not 0.5": Changed(weight=lambda _: 0.5),
        "encode() raised KeyError: 'z'": Changed(encode=lambda record: record["z"]),
        "gives no row": Changed(encode=lambda _: None),
        "must be a submodule": Changed(blocks=lambda _: [nn.Linear(1, 1)]),
    }
    return {
        expected: train_here(task, [[*settings, {"output_dir": folder / str(index)}]])[0][0]
        for index, (expected, task) in enumerate(tasks.items())
    }


def test_mistakes_in_a_task_are_named(settings, tmp_path):
    [messages] = run_on_ranks(1, mistakes, settings, tmp_path)
    for expected, message in messages.items():
        assert expected in message


class Counting(Line):
    def model(self):
        model = super().model()
        model.register_buffer("seen", torch.zeros(()))
        return model

    def loss(self, model, batch, step):
        model.seen += len(batch["x"])
        return super().loss(model, batch, step)


def test_a_buffer_that_training_changes_is_warned_of_and_another_model_is_not_resumed(settings, tmp_path):
    train_task(1, Counting(), settings)
    assert (tmp_path / "run" / "train.log").read_text().count("Training changes the buffers seen") == 1
    assert column(tmp_path / "run", "epoch") == [0, 0, 0, 1]
    [([message], _)] = run_on_ranks(1, train_here, Experts(), [[*settings, {"train.epochs": 2}]])
    assert "made with another model" in message and "layers.0.weight" in message


@pytest.mark.parametrize("most_bytes", [2**30, 0], ids=["in memory", "in files"])
def test_starting_weights_are_the_constructors_own(monkeypatch, most_bytes):
    def construct():
        model = nn.Sequential(nn.Embedding(600, 512), nn.Linear(512, 512), nn.Linear(512, 600))
        model[2].weight = model[0].weight
        model[1].weight.data.mul_(model[0].weight.data.std())
        return model

    monkeypatch.setattr(building, "MOST_BYTES_IN_MEMORY", most_bytes)
    spec = building.construct_spec(construct, list, 3, torch.float32)
    seed_generators(3, "model")
    expected = dict(construct().named_parameters())
    actual = dict(spec.weights(list(expected)))
    assert_identical(actual, expected)
    assert actual["1.weight"].untyped_storage().resizable() == bool(most_bytes)  # A mapped file's is not.
    assert all(parameter.is_meta for parameter in spec.module.parameters())
    assert spec.module[2].weight is spec.module[0].weight
    assert spec.blocks == [spec.module[1]]


def test_nested_rows_are_stacked_padded_and_listed():
    rows = [
        {"pair": Pair(1, torch.ones(1, 2)), "picture": Picture(np.ones(2), "a"), "extra": []},
        {"pair": Pair(2, torch.ones(2, 1)), "picture": Picture(np.zeros(2), "b"), "extra": [None]},
    ]
    batch = collate(rows)
    assert batch["pair"].left.tolist() == [1, 2]
    assert batch["pair"].right.tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert batch["picture"].pixels.dtype == torch.float32 and batch["picture"].caption == ["a", "b"]
    assert batch["extra"] == [[], [None]]
    with pytest.raises(megatrain.UserError, match=r"row\['image'\] is numeric in one row and text"):
        collate([{"image": torch.ones(1)}, {"image": None}])


def test_a_digest_follows_the_content_and_not_the_object():
    def row(value=1.0, text="a"):
        return {"a": [torch.tensor(value).bfloat16(), object()], "b": Picture(np.full(2, 1), text)}

    assert digest(row()) == digest(dict(reversed(row().items())))
    assert len({digest(row()), digest(row(value=2.0)), digest(row(text="\ud800"))}) == 3


def test_a_rows_draws_depend_on_its_key_and_their_name_but_not_on_its_neighbours_or_padding():
    def step(*keys):
        return megatrain.Step(number=1, training=True, device=torch.device("cpu"), _row_keys=keys)

    both, alone = step((0, 1, 0), (0, 1, 1)), step((0, 1, 1))
    noise = both.normal("noise", (4000, 2))
    assert torch.equal(noise[1:, :3], alone.normal("noise", (3, 2)))
    assert abs(noise.mean()) < 0.05 and abs(noise.std() - 1) < 0.05
    assert len({*both.uniform("time").tolist(), *both.uniform("dropout").tolist()}) == 4
