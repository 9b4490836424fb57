"""DPO's losses against TRL's trainer, and against values worked out from the formulas."""

import json
import math

import pytest
import torch
from transformers import AutoTokenizer

from megatrain.config.schema import DpoConfig
from megatrain.tasks.dpo import preference_loss
from tests.architectures import load_plainly
from tests.runs import column, relative_error, settings_for, tensors, train

POLICY, REFERENCE = torch.tensor([[-4.0, -9.0]]), torch.tensor([[-6.0, -6.0]])
LENGTHS = torch.tensor([[2, 3]])


def softplus(x):
    return math.log1p(math.exp(x))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, softplus(-0.5)),
        ({"label_smoothing": 0.2}, 0.8 * softplus(-0.5) + 0.2 * softplus(0.5)),
        ({"sft_weight": 0.5}, softplus(-0.5) + 0.5 * 2),
        ({"loss": "ipo"}, (2 - 5) ** 2),
        ({"loss": "ipo", "label_smoothing": 0.25}, 0.75 * 9 + 0.25 * 49),
        ({"loss": "simpo", "beta": 2, "simpo_gamma": 0.5}, softplus(-(2 * (-2 + 3) - 0.5))),
    ],
)
def test_losses_follow_their_formulas(settings, expected):
    config = DpoConfig(**settings)
    loss = preference_loss(POLICY, None if config.loss == "simpo" else REFERENCE, LENGTHS, config)
    assert loss["loss"].item() == pytest.approx(expected, rel=1e-6)
    assert loss["accuracy"] == 1


@pytest.mark.parametrize("loss", ["sigmoid", "ipo"])
def test_four_updates_equal_trls(assets, tmp_path, loss):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    ours = {"dpo.loss": loss, "chat.plain_text": True, "data.shuffle": False, "optim.eps": 1e-6}
    train(2, "dpo", settings_for(assets, "dpo", tmp_path / "ours", ours))

    arguments = trl.DPOConfig(
        output_dir=tmp_path / "trl",
        loss_type=[loss],
        use_cpu=True,
        bf16=False,
        max_steps=4,
        per_device_train_batch_size=5,
        train_sampling_strategy="sequential",
        learning_rate=1e-3,
        adam_epsilon=1e-6,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    records = [json.loads(line) for line in (assets / "pairs.jsonl").read_text().splitlines()]
    model, start = load_plainly(assets / "llama"), load_plainly(assets / "llama")
    tokenizer, data = AutoTokenizer.from_pretrained(assets / "llama"), datasets.Dataset.from_list(records)
    trainer = trl.DPOTrainer(model, start, args=arguments, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    weights, before = ({name: p.detach() for name, p in each.named_parameters()} for each in (model, start))
    assert relative_error(tensors(tmp_path / "ours"), weights, before) < 1e-4
    for key in ("loss", "grad_norm"):
        theirs = [line[key] for line in trainer.state.log_history if key in line]
        assert column(tmp_path / "ours", key) == pytest.approx(theirs, rel=1e-4)
