"""A model with everything that sharding finds awkward, against a plain loop."""

import json

import pytest
import torch
from safetensors.torch import load_model
from torch import nn

import megatrain
from tests.learning.custom_runs import EXACT, assert_matches, train_plainly, train_task
from tests.runs import FSDP, ZERO, column, relative_error, tensors

WIDTH = 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.usual, self.rare = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, hidden, is_rare):
        assert self.gain.shape == ()
        change = self.usual(self.norm(hidden))
        if is_rare.any():
            change = change + self.rare(hidden) * is_rare[:, None]
        return hidden + self.gain * change.tanh()


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Sequential(nn.Linear(3, WIDTH), nn.BatchNorm1d(WIDTH)).requires_grad_(False).eval()
        self.tower, self.unused = nn.GRU(2, WIDTH), nn.Linear(2, 2)
        self.blocks = nn.ModuleList([Block(), Block(), Block(), Block().requires_grad_(False), Block()])
        self.head = nn.Linear(WIDTH, WIDTH)
        self.head.weight = self.blocks[4].usual.weight
        nn.init.orthogonal_(self.head.weight)
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, batch, step):
        hidden, is_rare = self.frozen(batch["features"]), batch["is_rare"]
        extras = [self.tower(some[0])[0][-1] if some else torch.zeros(WIDTH) for some in batch["sounds"]]
        hidden = hidden + torch.stack(extras) + 0.1 * step.normal("noise", [WIDTH])
        looped, sometimes, by_keyword, frozen, tied = self.blocks
        before = hidden
        with torch.no_grad():
            for _ in range(step.number % 3):
                hidden = looped(hidden, is_rare)
        for _ in range((2, 1, 0, 3)[step.number % 4]):
            hidden = looped(hidden, is_rare)
        hidden = hidden + before
        if step.number % 2:
            hidden = sometimes(hidden, is_rare)
        hidden = tied(frozen(by_keyword(is_rare=is_rare, hidden=hidden), is_rare), is_rare)
        return self.scale * self.head(hidden)


class Regression(megatrain.Task):
    def __init__(self):
        self.samples, self.steps, self.epochs = [], [], []

    def model(self):
        return Awkward()

    def encode(self, record):
        number, random = record["number"], torch.Generator().manual_seed(record["number"])
        if number == 4:
            raise OSError("unreadable")
        return {
            "features": torch.randn(3, generator=random),
            "is_rare": number % 7 == 0,
            "sounds": [torch.randn(number, 2, generator=random)] * (number % 5 == 1),
            "targets": {"values": torch.ones(1 + number % WIDTH), "mask": torch.ones(1 + number % WIDTH)},
        }

    def weight(self, row):
        return len(row["targets"]["mask"])

    def loss(self, model, batch, step):
        values, mask = batch["targets"]["values"], batch["targets"]["mask"]
        errors = (model(batch, step)[:, : mask.shape[1]] - values).square() * mask
        rare = {"rare": errors[batch["is_rare"]]} if batch["is_rare"].any() else {}
        return {"loss": errors, "noise": step.normal("noise", [WIDTH]), **rare}

    def on_step_end(self, event):
        self.steps.append((event.step, event.metrics["loss"], event.weights()))

    def on_epoch_end(self, event):
        self.epochs.append((event.step, event.epoch))

    def sample(self, model, event):
        assert not model.training and not torch.is_grad_enabled()
        noise = torch.randn(2, WIDTH)
        self.samples.append((event.step, noise, model.blocks[1](noise, torch.ones(2).bool())))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")
    for name, numbers in (("train", range(11)), ("eval", (20, 21))):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"number": n}) + "\n" for n in numbers))
    data = {"train": folder / "train.jsonl", "eval": folder / "eval.jsonl", "max_bad_rows": 1}
    return [
        EXACT,
        {"data": data, "train": {"batch_size": 4, "max_steps": 6}, "eval.every": 3, "log.sample_every": 3},
    ]


@pytest.fixture(scope="module")
def plain(shared):
    return train_plainly(Regression(), *shared)


def test_every_layout_gives_the_plain_update_and_calls_the_hooks(shared, plain, tmp_path):
    """Three ranks share three or four rows, so they use different modules and some run fillers."""
    recomputed = {"model.activation_checkpointing": "full"}
    layouts = [FSDP, FSDP | recomputed, ZERO[0], ZERO[2], ZERO[3] | recomputed, ZERO[3]]
    folders = [tmp_path / str(index) for index in range(len(layouts))]
    runs = [
        [*shared, layout, {"output_dir": folder, "train.micro_batch_size": 1}]
        for layout, folder in zip(layouts, folders, strict=True)
    ]
    tasks = train_task(3, Regression(), *runs)
    for folder in folders:
        assert_matches(folder, plain)
        assert column(folder, "batch_hash") == column(folders[0], "batch_hash")
        assert column(folder, "eval_loss") == pytest.approx(column(folders[0], "eval_loss"), rel=1e-4)
        assert len(set(column(folder, "eval_noise"))) == 1 and len(set(column(folder, "noise"))) == 6

    model = Awkward()
    load_model(model, folders[5] / "final" / "model.safetensors")
    assert (
        relative_error({n: p.detach() for n, p in model.named_parameters()}, plain.weights, plain.start)
        < 2e-4
    )
    for task in tasks:
        assert task.epochs == [(3, 1), (6, 2)] * len(runs)
        assert [loss for _, loss, _ in task.steps[:6]] == column(folders[0], "loss")
        assert [step for step, *_ in task.samples] == [3, 6] * len(runs)
        for _, _, weights in task.steps[5::6]:
            assert relative_error(weights, plain.weights, plain.start) < 2e-4
        for _, noise, sample in task.samples[1::2]:
            assert torch.equal(noise, tasks[0].samples[0][1])
            torch.testing.assert_close(sample, model.blocks[1](noise, torch.ones(2).bool()))


def test_a_resume_on_another_engine_and_rank_count_keeps_the_frozen_weights(shared, plain, tmp_path):
    for ranks, layout, step in ((2, ZERO[3], 2), (1, FSDP, 3), (2, ZERO[2], None)):
        train_task(ranks, Regression(), [*shared, layout, {"output_dir": tmp_path, "train.stop_after": step}])
    assert_matches(tmp_path, plain)


def test_code_written_for_fp32_runs_in_bf16(shared, plain, tmp_path):
    layouts = {"fsdp": FSDP, "zero2": ZERO[2], "zero3": ZERO[3]}
    runs = [
        [*shared, each, {"output_dir": tmp_path / key, "precision": "amp_bf16"}]
        for key, each in layouts.items()
    ]
    train_task(2, Regression(), *runs)
    trained = [name for name, parameter in Awkward().named_parameters() if parameter.requires_grad]
    for key in layouts:
        actual, expected = (
            {name: each[name] for name in trained} for each in (tensors(tmp_path / key), plain.weights)
        )
        assert relative_error(actual, expected, plain.start) < 0.1
        assert column(tmp_path / key, "loss") == pytest.approx(
            [each["loss"] for each in plain.logged], rel=0.03
        )
