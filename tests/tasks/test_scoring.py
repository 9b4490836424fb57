"""Evaluation during a run and by `megatrain eval`."""

import json

import pytest

from megatrain.config.loading import nest
from megatrain.data.batch import LoaderPlan
from megatrain.data.loaders import eval_sets
from megatrain.errors import UserError
from megatrain.tasks.scoring import score_model
from tests.architectures import load_plainly
from tests.ranks import run_on_ranks
from tests.reference import next_token_loss
from tests.runs import ZERO, config_for, metrics, settings_for, task_for, train, train_here


def plain_score(settings, model, name="", batches=99):
    config = config_for("pretrain", settings)
    loader = task_for("pretrain", config).open_data_loader(
        eval_sets(config.data)[name], LoaderPlan(0, lambda _: 5, epochs=1)
    )
    rows = [row for _ in range(batches) for row in next(loader).rows]
    loader.close()
    return next_token_loss(load_plainly(model), rows).item(), sum(row.loss_mask.sum() for row in rows)


def test_sets_of_any_size_give_the_single_process_figure_without_auxiliary_terms(assets, tmp_path):
    (tmp_path / "one.jsonl").write_text(json.dumps({"text": "the cat sees a dog"}))
    sets = {"many": str(assets / "text_eval.jsonl"), "one": str(tmp_path / "one.jsonl")}
    changes = ZERO[3] | {"data.eval": sets, "train.z_loss": 0.1, "eval.every": 2}
    run = settings_for(assets, "pretrain", tmp_path / "run", changes)
    train(3, "pretrain", run)
    lines = metrics(tmp_path / "run", "eval_loss")
    (many, many_tokens), (one, one_tokens) = (plain_score(run, tmp_path / "run/final", name) for name in sets)
    assert [line["step"] for line in lines] == [2, 4]
    assert (lines[-1]["eval_loss/many"], lines[-1]["eval_loss/one"]) == pytest.approx((many, one), rel=1e-5)
    assert lines[-1]["eval_tokens"] == many_tokens + one_tokens
    assert lines[-1]["eval_loss"] == pytest.approx(
        (many * many_tokens + one * one_tokens) / (many_tokens + one_tokens)
    )

    scored, silent = run_on_ranks(2, score_model, None, str(tmp_path / "run"), {"precision": "fp32"})
    assert silent is None and scored["eval_loss"] == pytest.approx(lines[-1]["eval_loss"], rel=1e-5)


def test_max_batches_bounds_the_scoring_of_a_hugging_face_folder(assets):
    given = {
        "data.eval": str(assets / "text.jsonl"),
        "data.seq_len": 32,
        "eval.max_batches": 2,
        "train.batch_size": 5,
    }
    (scored,) = run_on_ranks(1, score_model, None, str(assets / "llama"), nest(given | {"precision": "fp32"}))
    loss, tokens = plain_score(settings_for(assets, "pretrain", "unused", given), assets / "llama", batches=2)
    assert (scored["eval_loss"], scored["eval_tokens"]) == (pytest.approx(loss, rel=1e-5), tokens)


def test_scoring_without_data_or_a_reference_is_refused(assets):
    with pytest.raises(UserError, match="data.eval is not set"):
        score_model(None, str(assets / "llama"), {})
    with pytest.raises(UserError, match="reference model"):
        score_model("dpo", str(assets / "llama"), {"data": {"eval": str(assets / "pairs.jsonl")}})


@pytest.mark.parametrize(
    ("stage", "changes"),
    [
        ("sft", {"lora.rank": 2, "lora.targets": ["q_proj", "embed_tokens"], "precision": "amp_bf16"}),
        ("dpo", {}),
        ("dpo", {"lora.rank": 2, "chat.plain_text": True}),
    ],
)
def test_a_run_folder_scores_as_its_run_logged(assets, tmp_path, stage, changes):
    run = settings_for(assets, stage, tmp_path, changes | {"eval.max_batches": 2, "train.max_steps": 2})
    scored = run_on_ranks(
        1,
        _train_and_score,
        stage,
        run | {"data.train_on_eval": True, "data.eval": run["data.train"], "optim.lr": 0.02},
    )
    logged = metrics(tmp_path, "eval_loss")[-1]
    assert scored[0] == {key: logged[key] for key in logged if key.startswith("eval_")}


def _train_and_score(stage, run):
    train_here(stage, run)
    return score_model(None, run["output_dir"], {})
