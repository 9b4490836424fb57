"""Every stage under every split, with full weights and with LoRA."""

import pytest
import torch

import megatrain
from tests.architectures import load_plainly
from tests.parallel.splits import EXACTING, assert_plain_update, assert_same_run, saved_model, split
from tests.ranks import run_on_ranks
from tests.reference import documents, global_batches, train_plainly
from tests.runs import ZERO, column, config_for, settings_for, train, train_here
from tests.tasks import test_distill
from tests.tasks.test_tuning import plain_run

SPLITS = [split(context=2), split(tensor=2), split(pipeline=2) | {"train.micro_batch_size": 2}]


def runs_of(assets, folder, stage, shared, layouts):
    return [
        settings_for(assets, stage, folder / str(index), EXACTING | shared | layout)
        for index, layout in enumerate(layouts)
    ]


@pytest.mark.parametrize("adapters", [{}, {"lora.rank": 2}], ids=["full", "lora"])
@pytest.mark.parametrize("stage", ["sft", "dpo", pytest.param("reward", marks=pytest.mark.sweep)])
def test_tuning_gives_the_plain_update(assets, tmp_path, some, stage, adapters):
    shared = adapters | {"data.shuffle": False, "train.max_steps": 4}
    layouts = some([*SPLITS, split(tensor=2) | ZERO[3]], bool(adapters) + (stage == "dpo"))
    start, *runs = runs_of(assets, tmp_path, stage, shared, [{"train.stop_after": 0}, *layouts])
    train(2, stage, start, *runs)
    assert_plain_update(runs, plain_run(stage, start, tmp_path / "0"))


@pytest.mark.sweep
def test_adapters_on_the_embeddings_and_the_output_layer(assets, tmp_path):
    shared = {"model.path": str(assets / "qwen3"), "lora.rank": 2}
    shared["lora.targets"] = ["embed_tokens", "k_proj", "lm_head"]
    start, *runs = runs_of(assets, tmp_path, "sft", shared, [{"train.stop_after": 0}, *SPLITS])
    train(2, "sft", start, *runs)
    assert_plain_update(runs, plain_run("sft", start, tmp_path / "0"))


@pytest.mark.sweep
def test_distillation_gives_the_plain_update(assets, tmp_path):
    teacher = saved_model(assets, tmp_path / "teacher", "qwen3", vocab_size=385)["model.path"]
    runs = runs_of(assets, tmp_path, "distill", {"distill.teacher": teacher}, SPLITS)
    train(2, "distill", *runs)
    for run in runs:
        test_distill.assert_plain_update(run)


def test_a_students_own_replies_are_those_of_the_unsplit_run(assets, tmp_path):
    shared = {"distill.teacher": str(assets / "qwen3"), "distill.on_policy": 0.5, "rl.max_new_tokens": 5}
    whole, run = runs_of(assets, tmp_path, "distill", shared, [{}, split(tensor=2)])
    train(2, "distill", whole, run)
    assert_same_run(run, whole, "length")


class SeveralPasses(megatrain.LanguageTask):
    """It runs the model twice, and reads every kind of result."""

    def loss(self, model, batch, step):
        scores = model.score(batch, temperature=2.0, entropy=True)
        spread = model.logits(batch).var(-1).sum()
        return {"loss": spread - scores.log_probs_N.sum(), "entropy": scores.entropies_N.sum()}


def several_passes_loss(model, rows):
    total = 0
    for ids, mask in (document for row in rows for document in documents(row)):
        logits = model(ids[None]).logits[0, :-1][mask[1:]]
        total += logits.var(-1).sum() + torch.nn.functional.cross_entropy(
            logits / 2, ids[1:][mask[1:]], reduction="sum"
        )
    return total / sum(row.loss_mask.sum() for row in rows)


def test_a_language_task_of_the_users_own(assets, tmp_path):
    runs = runs_of(assets, tmp_path, "sft", {}, [{}, *SPLITS])
    run_on_ranks(2, train_here, SeveralPasses(), *runs)
    config = config_for("sft", runs[0])
    batches = global_batches("sft", config, config.train.max_steps)
    assert_plain_update(
        runs, train_plainly(load_plainly(assets / "llama"), batches, several_passes_loss, config.optim)
    )
    for run in runs:
        assert column(run["output_dir"], "entropy") == pytest.approx(
            column(tmp_path / "0", "entropy"), rel=1e-5
        )


def test_evaluation_samples_and_utilisation_count_a_row_once(assets, tmp_path):
    shared = {
        "data.eval": str(assets / "text_eval.jsonl"),
        "log.prompts": ["the cat"],
        "log.sample_tokens": 6,
    }
    whole, *runs = runs_of(assets, tmp_path, "pretrain", shared | {"train.z_loss": 0.01}, [{}, *SPLITS])
    train(2, "pretrain", whole, *runs)
    for index, run in enumerate(runs, 1):
        assert_same_run(
            run, whole, "eval_loss", "eval_tokens", "eval_bits_per_byte", "bits_per_byte", "z_loss"
        )
        assert (tmp_path / f"{index}/samples.jsonl").read_text() == (tmp_path / "0/samples.jsonl").read_text()
        flops, whole_flops = (
            [
                work / rate
                for work, rate in zip(column(each, "tflops"), column(each, "tokens_per_s"), strict=True)
            ]
            for each in (run["output_dir"], whole["output_dir"])
        )
        assert flops == pytest.approx(whole_flops, rel=1e-3)
