"""The fast path passes by no module: not an adapter on the output layer, and not a task's own change."""

import pytest
import torch

import megatrain
from tests.architectures import load_plainly
from tests.ranks import run_on_ranks
from tests.reference import global_batches, next_token_loss, train_plainly
from tests.runs import FSDP, ZERO, config_for, relative_error, settings_for, tensors, train, train_here
from tests.tasks.test_tuning import STEADY, plain_run


def squash_logits(model):
    model.lm_head.register_forward_hook(lambda _, inputs, logits: torch.tanh(logits))
    return model


class Squashed(megatrain.LanguageTask):
    def model(self):
        return squash_logits(super().model())

    def loss(self, model, batch, step):
        return -model.log_probs(batch).sum()


@pytest.mark.parametrize("stage", ["sft", pytest.param("dpo", marks=pytest.mark.sweep)])
def test_an_adapter_on_the_output_layer_trains_as_in_peft(assets, tmp_path, stage):
    changes = STEADY | {
        "model.path": str(assets / "qwen3"),
        "lora.rank": 2,
        "lora.targets": ["q_proj", "lm_head"],
    }
    start, *runs = (
        settings_for(assets, stage, tmp_path / name, changes | more)
        for name, more in {"start": {"train.stop_after": 0}, "fsdp": FSDP, "zero": ZERO[3]}.items()
    )
    train(2, stage, start, *runs)
    expected = plain_run(stage, start, tmp_path / "start")
    for run in runs:
        actual = tensors(run["output_dir"])
        assert actual["lm_head.lora_B.default.weight"].abs().max() > 1e-3
        assert relative_error(actual, expected.weights, expected.start) < 1e-4


def test_a_change_that_the_fused_loss_would_pass_by_has_its_effect(assets, tmp_path):
    run = settings_for(assets, "sft", tmp_path, STEADY)
    run_on_ranks(1, train_here, Squashed(), run)
    config = config_for("sft", run)
    model = squash_logits(load_plainly(assets / "llama"))
    expected = train_plainly(model, global_batches("sft", config, 4), next_token_loss, config.optim)
    assert relative_error(tensors(tmp_path), expected.weights, expected.start) < 1e-4
    assert "falls back to its own output layer" in (tmp_path / "train.log").read_text()


def test_parameters_that_no_gradient_reaches_are_named(assets, tmp_path):
    unused = {"model.path": str(assets / "gpt2"), "model.overrides": {"add_cross_attention": True}}
    runs = {"unused": unused, "experts": {"model.path": str(assets / "mixtral")}}
    brief = {"model.from_scratch": True, "train.max_steps": 1}
    train(
        1, "pretrain", *(settings_for(assets, "pretrain", tmp_path / k, v | brief) for k, v in runs.items())
    )
    logs = {name: (tmp_path / name / "train.log").read_text() for name in runs}
    assert "No gradient reaches transformer.h.0.crossattention" in logs["unused"]
    assert "No gradient" not in logs["experts"]
