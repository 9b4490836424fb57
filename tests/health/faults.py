"""Pretraining to which something happens in chosen steps."""

import json
import math
import random
from collections import Counter

import torch

import megatrain
from megatrain.errors import UserError
from megatrain.tasks.pretrain import Pretrain
from tests.health.incidents import records


class Damaged(Pretrain):
    """The updates of these steps also multiply a matrix, so the loss rises only in the step after."""

    def __init__(self, steps, name="model.layers.1.mlp.down_proj.weight", factor=1e4):
        self.steps, self.name, self.factor = steps, name, factor

    def train_global_batch(self, learner, batch, lr, skip_reason):
        result = super().train_global_batch(learner, batch, lr, skip_reason)
        if batch.step in self.steps and not result.skipped:
            for name, factor in ((self.name, self.factor), ("model.norm.weight", 30)):
                shard = learner.engine.shards[name]
                shard.within(shard.holder).mul_(factor)
            learner.engine.refresh()
        return result


class OnFaultyDevice(Pretrain):
    """`faults` has, by step, the world's rank, what it gets wrong, and in which of the step's runs."""

    def __init__(self, faults):
        self.faults, self.runs, self.now = faults, Counter(), None

    def build_learners(self, runtime):
        learners = super().build_learners(runtime)
        for name, module in learners[""].engine.module.named_modules():
            if name.endswith(("self_attn.v_proj", "self_attn.kv_b_proj", "attn.c_attn")):
                module.register_forward_hook(self.spoil)
        return learners

    def train_global_batch(self, learner, batch, lr, skip_reason):
        self.runs[batch.step] += 1
        rank, kind, runs = self.faults.get(batch.step, (None, None, ()))
        self.now = kind if rank == self.runtime.mesh.world.rank and self.runs[batch.step] in runs else None
        return super().train_global_batch(learner, batch, lr, skip_reason)

    def spoil(self, module, inputs, output):
        if not (self.now and torch.is_grad_enabled()):
            return None
        where, factor = self.now
        if where == "forward":
            return output * factor
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * factor)
        return None


FORWARD, BACKWARD = ("forward", 300.0), ("backward", 1e4)
FORWARD_NAN, BACKWARD_NAN = ("forward", math.nan), ("backward", math.nan)
ALWAYS = range(1000)


def outcomes(*runs):
    """On each rank: for each pair of a task and its settings, the `UserError` or None."""
    errors = []
    for task, settings in runs:
        try:
            megatrain.train(task, settings)
            errors.append(None)
        except UserError as error:
            errors.append(str(error))
    return errors


def incidents(folder, event):
    found = records(folder, "incidents.jsonl") if (folder / "incidents.jsonl").exists() else []
    return [each for each in found if each["event"] == event]


def skipped(folder):
    found = records(folder, "skipped.jsonl") if (folder / "skipped.jsonl").exists() else []
    return {each["step"]: each for each in found}


def corpus(assets, path, count, others):
    """The usual text in random order, with other documents at some lines."""
    texts = [json.loads(line)["text"] for line in (assets / "text.jsonl").read_text().splitlines()]
    drawn = dict(enumerate(random.Random(0).choices(texts, k=count), 1)) | others
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in drawn.values()))
    return {"data.train": str(path), "data.shuffle": False, "data.lanes": 1}
