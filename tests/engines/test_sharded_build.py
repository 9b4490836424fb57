"""Models built straight into shards."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatrain.building import weights
from megatrain.distributed.mesh import join_mesh
from megatrain.kernels.packing import pack_rows
from megatrain.learning.runtime import Runtime
from megatrain.models.hf.architecture import build_model, initial_weights
from tests.architectures import tiny_config
from tests.ranks import run_on_ranks
from tests.runs import (
    FSDP,
    ZERO,
    assert_identical,
    config_for,
    settings_for,
    task_for,
    tensors,
    train,
    train_here,
)

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "mixtral", "mamba"])
def test_initial_weights_and_buffers_are_those_of_a_plain_build(name):
    torch.manual_seed(0)
    plain, meta_model = AutoModelForCausalLM.from_config(tiny_config(name)), build_model(tiny_config(name))
    expected = dict(plain.named_parameters())
    assert all(parameter.is_meta for parameter in meta_model.parameters())
    assert_identical(dict(meta_model.named_buffers()), dict(plain.named_buffers()))
    drawn = dict(initial_weights(meta_model, expected, 0, CPU))
    assert drawn.keys() == expected.keys(), "ties are as in the plain build"
    for key, value in drawn.items():
        spread, error = expected[key].std().item(), 5 / value.numel() ** 0.5
        assert value.std().item() == pytest.approx(spread, rel=error), key
        assert value.mean().item() == pytest.approx(expected[key].mean().item(), abs=error * spread + 1e-7), (
            key
        )


def test_a_parameters_value_depends_on_the_seed_and_its_name_alone():
    names = [f"model.layers.{index}.mlp.up_proj.weight" for index in (0, 1)]
    both = dict(initial_weights(build_model(tiny_config("llama")), names, 0, CPU))
    deeper = build_model(tiny_config("llama", num_hidden_layers=3))
    assert torch.equal(dict(initial_weights(deeper, names[1:], 0, CPU))[names[1]], both[names[1]])
    assert not torch.equal(dict(initial_weights(deeper, names[1:], 1, CPU))[names[1]], both[names[1]])
    assert not torch.equal(*both.values())


def start_in_small_broadcasts(*runs):
    weights._BROADCAST_ELEMENTS = 1000
    train_here("pretrain", *runs)


def test_every_layout_starts_from_the_same_fp32_weights(assets, tmp_path):
    def run(name, changes):
        return settings_for(
            assets, "pretrain", tmp_path / name, {"model.from_scratch": True, "train.stop_after": 0} | changes
        )

    train(1, "pretrain", run("alone", {}))
    layouts = {"fsdp": FSDP, "zero0": ZERO[0], "zero2": ZERO[2], "zero3": ZERO[3]}
    runs = [run(name, layout | {"precision": "amp_bf16"}) for name, layout in layouts.items()]
    run_on_ranks(3, start_in_small_broadcasts, *runs)
    for name in layouts:
        assert_identical(tensors(tmp_path / name), tensors(tmp_path / "alone"))


def weights_held_after_forward(settings):
    """The share of the blocks' weights that is whole between forward and backward, and the rotary buffer."""
    config = config_for("pretrain", settings)
    task = task_for("pretrain", config)
    learner = Runtime.of(config, join_mesh("cpu")).learner(task)
    engine, gathered = learner.engine, []

    def note(layer, _):
        gathered.append(torch.multiprocessing.reductions.StorageWeakRef(layer.weight.untyped_storage()))

    for block in engine.module.model.layers:
        block.mlp.up_proj.register_forward_pre_hook(note)

    def loss():
        total = learner.model.next_token_loss(pack_rows([task.filler_row()], CPU))["loss"]
        gc.collect()
        storages = [torch.UntypedStorage._new_with_weak_ptr(reference.cdata) for reference in gathered]
        gathered[:] = [storage is not None and storage.nbytes() > 0 for storage in storages]
        return total

    engine.accumulate(loss, last=True)
    return gathered, engine.module.model.rotary_emb.inv_freq


@pytest.mark.parametrize("layout", [FSDP, ZERO[3]], ids=["fsdp", "zero3"])
def test_gathered_weights_are_freed_after_each_block_and_rotary_buffers_stay_fp32(assets, layout):
    changes = layout | {"precision": "amp_bf16", "model.from_scratch": True}
    for held, frequencies in run_on_ranks(
        2, weights_held_after_forward, settings_for(assets, "pretrain", "unused", changes)
    ):
        assert held == [False, False]
        assert torch.equal(frequencies, build_model(tiny_config("llama")).model.rotary_emb.inv_freq)
