"""What a model keeps in fp32 stays so under a 16-bit precision."""

import pytest
import torch

import megatrain
from megatrain.checkpoint.export import export_checkpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.models.hf.experts import find_mixtures
from megatrain.tasks.sft import Sft
from tests.parallel.splits import saved_model, split
from tests.ranks import run_on_ranks
from tests.runs import ZERO, assert_identical, settings_for, tensors
from tools.round_trip import tensors_in

ROUTER = "model.layers.1.mlp.gate.weight"


class Watched(Sft):
    def model(self):
        model, self.seen = super().model(), []
        router = find_mixtures(model)[-1].router
        getattr(router, "base_layer", router).register_forward_pre_hook(
            lambda router, _: self.seen.append(router.weight.detach().clone())
        )
        return model


def last_router_of(runs):
    """For each run, the weight that the router last computed with."""
    seen = []
    for settings in runs:
        megatrain.train(task := Watched(), settings)
        seen.append(task.seen[-1])
    return seen


def test_routers_compute_with_their_fp32_weights_on_every_engine_and_are_exported_so(assets, tmp_path):
    shared = saved_model(assets, tmp_path / "base", "deepseek_v3") | {"precision": "amp_bf16"}
    shared |= {"train.max_steps": 2, "checkpoint.every": 1, "optim.name": "sgd", "optim.lr": 1.0}
    pure = {"precision": "pure_bf16"}
    layouts = {
        "fsdp": {},
        "zero1": ZERO[1],
        "zero3": ZERO[3],
        "tensor": split(tensor=2),
        "pure": pure | ZERO[2],
    }
    layouts |= {"still": pure | {"optim.lr": 0}, "lora": {"lora.rank": 2, "optim.lr": 0}}
    runs = {name: settings_for(assets, "sft", tmp_path / name, shared | own) for name, own in layouts.items()}
    runs["plain"] = runs["fsdp"] | {"output_dir": str(tmp_path / "plain"), "precision": "fp32"}
    seen = dict(
        zip(runs, run_on_ranks(2, last_router_of, list(runs.values()), timeout_s=600)[1], strict=True)
    )
    start, plain = tensors_in(tmp_path / "base")[ROUTER], tensors(tmp_path / "plain")[ROUTER]
    for name in layouts:
        export_checkpoint(Checkpoint.open(tmp_path / name), tmp_path / name / "small", "bf16")
        exported = tensors_in(tmp_path / name / "small")
        assert (exported[ROUTER].dtype, exported["model.norm.weight"].dtype) == (
            torch.float32,
            torch.bfloat16,
        )
        if name in ("still", "lora"):
            assert torch.equal(seen[name], start) and torch.equal(exported[ROUTER], start), name
            continue
        assert torch.equal(seen[name], tensors(tmp_path / name / "checkpoints/step_000001")[ROUTER]), name
        assert torch.equal(exported[ROUTER], tensors(tmp_path / name)[ROUTER]), name
        # Some tokens take other experts in bf16.
        assert (exported[ROUTER] - plain).norm() < 0.5 * (plain - start).norm(), name


def test_a_routing_bias_that_is_a_parameter_moves_in_fp32_and_a_resume_repeats_it(assets, tmp_path):
    shared = saved_model(assets, tmp_path / "base", "ernie4_5_moe") | {"precision": "pure_bf16"}
    shared |= {"moe.balance": "bias", "train.max_steps": 2}
    whole, broken = (settings_for(assets, "sft", tmp_path / name, shared) for name in ("whole", "broken"))
    run_on_ranks(1, last_router_of, [whole, broken | {"train.stop_after": 1}, broken])
    assert_identical(tensors(tmp_path / "broken"), tensors(tmp_path / "whole"))
    before, after = tensors_in(tmp_path / "base"), tensors_in(tmp_path / "whole/final")
    (key,) = (key for key in before if key.endswith("e_score_correction_bias"))
    moves = ((after[key] - before[key]).flatten() / 0.001).tolist()
    assert any(moves) and moves == pytest.approx([round(move) for move in moves], abs=1e-4)
