"""Users' own language-model losses, written as the manual shows them."""

import json
import re
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import megatrain
from megatrain.cli.main import main
from megatrain.errors import UserError
from megatrain.tasks import load_task
from tests.architectures import load_plainly
from tests.ranks import run_on_ranks
from tests.reference import documents, global_batches, train_plainly
from tests.runs import FSDP, ZERO, as_flags, column, config_for, relative_error, settings_for, tensors, train

PAGE = Path(__file__).parents[2] / "docs/custom-tasks.md"


def from_the_manual(name, folder, teacher=""):
    (code,) = re.findall(rf"```python\n# {name}.py\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (folder / f"{name}.py").write_text(code.replace("runs/large", str(teacher)))
    return f"{folder / name}.py:{name.title()}"


def target_logits(model, rows):
    sequences = [document for row in rows for document in documents(row)]
    return torch.cat([model(ids[None]).logits[0, :-1][mask[1:]] for ids, mask in sequences])


def focal_loss(model, rows):
    targets = torch.cat([torch.tensor(row.input_ids[row.loss_mask]) for row in rows])
    losses = F.cross_entropy(target_logits(model, rows), targets, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def distillation_loss(model, rows, teacher):
    taught, own = target_logits(teacher, rows).detach().log_softmax(-1), target_logits(model, rows)
    return (taught.exp() * (taught - own.log_softmax(-1))).sum(-1).mean()


def plain_run(assets, settings, loss_of):
    config = config_for("sft", settings)
    return train_plainly(
        load_plainly(assets / "llama"), global_batches("sft", config, 4), loss_of, config.optim
    )


def score(*words):
    with redirect_stdout(StringIO()) as printed:
        main(["eval", *words])
    return json.loads(printed.getvalue())


def test_a_loss_alone_gives_the_plain_update_and_can_score_its_run(assets, tmp_path):
    task, run = from_the_manual("focal", tmp_path), tmp_path / "run"
    settings = settings_for(
        assets, "sft", run, {"data.train_on_eval": True, "data.eval": str(assets / "chats.jsonl")}
    )
    train(1, task, settings)
    plain = plain_run(assets, settings, focal_loss)
    assert relative_error(tensors(run), plain.weights, plain.start) < 1e-4
    assert column(run, "loss") == pytest.approx(plain.losses, rel=1e-4)
    (figures,) = run_on_ranks(1, score, task, str(run), *as_flags({"device": "cpu", "precision": "fp32"}))
    assert [figures["eval_loss"]] == pytest.approx(column(run, "eval_loss"), rel=1e-5)


def test_a_teacher_gives_the_plain_update_and_stays_out_of_checkpoints_and_the_result(assets, tmp_path):
    task, run = from_the_manual("student", tmp_path, teacher=assets / "qwen3"), tmp_path / "run"
    settings = settings_for(assets, "sft", run, {"train.micro_batch_size": 1})
    train(2, task, settings | ZERO[3] | {"train.stop_after": 2}, settings | FSDP)
    plain = plain_run(assets, settings, partial(distillation_loss, teacher=load_plainly(assets / "qwen3")))
    assert column(run, "loss") == pytest.approx(plain.losses, rel=1e-4)
    assert relative_error(tensors(run), plain.weights, plain.start) < 1e-4
    assert relative_error(load_file(run / "final/model.safetensors"), plain.weights, plain.start) < 1e-4
    stored = sum(tensor.numel() for tensor in tensors(run, "").values() if tensor.is_floating_point())
    assert stored // load_plainly(run / "final").num_parameters() == 3, "the weights and Adam's two moments"


def test_a_teacher_that_is_missing_is_named_before_anything_trains(assets, tmp_path):
    task = load_task(from_the_manual("student", tmp_path, teacher=tmp_path / "gone"))
    with pytest.raises(UserError, match="^teacher: .*gone"):
        task.configure_run(config_for(task.describe_stage(), settings_for(assets, "sft", tmp_path)))


def test_a_plan_counts_the_teacher(assets, tmp_path, capsys):
    def plan(task):
        main(["plan", task, "--model.path", str(assets / "llama"), "--data.seq_len", "64", "--gpus", "2"])
        return capsys.readouterr().out

    assert "frozen" in plan(from_the_manual("student", tmp_path, teacher=assets / "qwen3")).lower()
    assert "frozen" not in plan(from_the_manual("focal", tmp_path)).lower()


class ReferenceLoss(megatrain.LanguageTask):
    uses_reference = True

    def collate(self, rows):
        packed = super().collate(rows)
        return packed, self.reference.log_probs(packed)

    def loss(self, model, batch, step):
        return {"loss": -model.log_probs(batch[0]), "reference": -batch[1]}


def test_the_reference_has_no_dropout_even_where_it_is_the_policy_without_its_adapters(assets, tmp_path):
    noisy = {"model.path": str(assets / "gpt2"), "model.overrides.resid_pdrop": 0.5, "train.max_steps": 2}
    full = settings_for(assets, "sft", tmp_path / "full", noisy)
    train(1, ReferenceLoss(), full, settings_for(assets, "sft", tmp_path / "lora", noisy | {"lora.rank": 2}))
    expected = column(tmp_path / "full", "reference")
    assert column(tmp_path / "lora", "reference") == pytest.approx(expected, rel=1e-6)
    assert column(tmp_path / "lora", "loss")[0] != pytest.approx(expected[0], rel=1e-4)
