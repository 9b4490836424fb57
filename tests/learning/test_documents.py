"""Each document's loss and origin, against `transformers` on one document at a time."""

import json

import pytest
import torch
from torch.nn import functional as F

import megatrain
from megatrain.learning.documents import worst_documents
from megatrain.tasks.pretrain import Pretrain
from megatrain.tasks.sft import Sft
from tests.architectures import load_plainly
from tests.parallel.splits import split
from tests.ranks import run_on_ranks
from tests.reference import documents, global_batches
from tests.runs import ZERO, config_for, settings_for, task_for


def worst_of_first_step(runs):
    found = []
    for kind, settings in runs:

        class Watching(kind):
            def build_learners(self, runtime):
                learner = (learners := super().build_learners(runtime))[""]
                train = learner.train
                learner.train = lambda batch, *rest: (
                    found.append(worst_documents(learner, batch, 100)) or train(batch, *rest)
                )
                return learners

        megatrain.train(Watching(), settings)
    return found


def plain_losses(assets, stage, settings):
    model, config = load_plainly(assets / "llama"), config_for(stage, settings)
    found = []
    for index, row in enumerate(global_batches(stage, config, 1)[0]):
        for number, (ids, mask) in enumerate(documents(row)):
            if mask.any():
                with torch.no_grad():
                    loss = F.cross_entropy(model(ids[None]).logits[0, :-1][mask[1:]], ids[1:][mask[1:]])
                found.append((float(loss), index, number, int(mask.sum()), ids))
    return sorted(found, key=lambda each: -each[0])


def test_every_layout_names_the_same_documents_with_their_plain_losses(assets, tmp_path):
    layouts = [ZERO[3], split(tensor=2), split(pipeline=2)]
    stages = [(stage, kind) for stage, kind in (("pretrain", Pretrain), ("sft", Sft)) for _ in layouts]
    runs = [
        (kind, settings_for(assets, stage, tmp_path / str(at), layouts[at % 3] | {"train.max_steps": 1}))
        for at, (stage, kind) in enumerate(stages)
    ]
    first, second = run_on_ranks(2, worst_of_first_step, runs)
    assert first == second
    texts = [json.loads(line)["text"] for line in (assets / "text.jsonl").read_text().splitlines()]
    for (stage, _), found in zip(stages, first, strict=True):
        settings = settings_for(assets, stage, tmp_path)
        expected = plain_losses(assets, stage, settings)
        assert [(each.row, each.number, each.weight) for _, each in found] == [each[1:4] for each in expected]
        assert [each.loss for _, each in found] == pytest.approx([each[0] for each in expected], rel=1e-5)
        tokenizer = task_for(stage, config_for(stage, settings)).tokenizer
        for (origin, _), (*_, ids) in zip(found, expected if stage == "pretrain" else (), strict=False):
            text = tokenizer.decode(ids, skip_special_tokens=True)
            assert text.strip() in texts[int(origin.rpartition("text.jsonl:")[2]) - 1]
