"""SFT, DPO and reward models against plain references, with full weights and with LoRA."""

import copy
import json
import math
from functools import partial

import numpy as np
import peft
import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from megatrain.checkpoint.export import export_checkpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.errors import UserError
from tests.architectures import load_plainly
from tests.data.chat.templates import CHATML
from tests.reference import global_batches, next_token_loss, train_plainly
from tests.runs import (
    FSDP,
    ZERO,
    column,
    config_for,
    metrics,
    relative_error,
    settings_for,
    status,
    tensors,
    train,
)

LORA = {"lora.rank": 2}
# Adam would amplify the rounding noise in gradients that cancel exactly, such as a reward model's last norm.
STEADY = {"optim.eps": 1e-6}


def answer_log_prob(model, row):
    ids = torch.tensor(row.input_ids)
    log_probs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return log_probs[torch.tensor(row.loss_mask[1:])].sum()


def dpo_loss(model, pairs, reference):
    total = 0
    for pair in pairs:
        chosen, rejected = (
            answer_log_prob(model, r) - answer_log_prob(reference, r).detach() for r in pair.token_rows()
        )
        total += -F.logsigmoid(0.1 * (chosen - rejected))
    return total / len(pairs)


def conversation_score(model, tokenizer, prompt, answer):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits[0, 0]


def reward_loss(model, records, tokenizer):
    """From the records themselves, scored the way that users will score them."""
    score = partial(conversation_score, model, tokenizer)
    margins = [score(r["prompt"], r["chosen"]) - score(r["prompt"], r["rejected"]) for r in records]
    return -F.logsigmoid(torch.stack(margins)).mean()


def plain_run(stage, settings, start_folder):
    """From the run's own step 0, which holds its new head and adapters."""
    config = config_for(stage, settings)
    kind = {"kind": AutoModelForSequenceClassification} if stage == "reward" else {}
    export_checkpoint(Checkpoint.open(start_folder), start_folder / "plain")
    model = load_plainly(start_folder / "plain", **kind)
    batches = global_batches(stage, config, config.train.max_steps)
    loss_of = partial(dpo_loss, reference=copy.deepcopy(model)) if stage == "dpo" else next_token_loss
    if stage == "reward":
        records = [json.loads(line) for line in open(settings["data.train"])]  # noqa: SIM115
        batches = [records[5 * step :][:5] for step in range(4)]
        loss_of = partial(reward_loss, tokenizer=AutoTokenizer.from_pretrained(start_folder / "plain"))
    if config.lora.rank:
        linear = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
        targets = settings.get("lora.targets", linear)
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=4, target_modules=targets), model)
        assert not model.load_state_dict(tensors(start_folder), strict=False).unexpected_keys
        if stage == "reward":
            model.score.requires_grad_(True)
    return train_plainly(model, batches, loss_of, config.optim)


@pytest.mark.parametrize("adapters", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("stage", ["sft", "dpo", "reward"])
def test_each_stage_gives_the_plain_update_and_resumes_on_the_other_engine(assets, tmp_path, stage, adapters):
    def run(name, changes):
        return settings_for(
            assets, stage, tmp_path / name, adapters | STEADY | {"data.shuffle": False} | changes
        )

    halfway = {"train.stop_after": 2}
    one_row, two_rows = ({"train.micro_batch_size": rows} for rows in (1, 2))
    # Each run's first half on one rank, and its second on two.
    halves = {"to_zero3": (FSDP, ZERO[3] | two_rows), "to_fsdp": (ZERO[1] | two_rows, FSDP | one_row)}
    halves |= {"to_zero2": (ZERO[3], ZERO[2])}
    start = run("start", {"train.stop_after": 0})
    train(1, stage, start, *(run(name, first | halfway) for name, (first, _) in halves.items()))
    train(2, stage, *(run(name, second) for name, (_, second) in halves.items()))

    plain = plain_run(stage, start, tmp_path / "start")
    for name in halves:
        folder = tmp_path / name
        assert relative_error(tensors(folder), plain.weights, plain.start) < 1e-4, name
        assert relative_error(tensors(folder, "optimizer/exp_avg/"), plain.first_moments) < 1e-4, name
        assert column(folder, "loss") == pytest.approx(plain.losses, rel=1e-4), name
        assert column(folder, "batch_hash") == column(tmp_path / "to_fsdp", "batch_hash")
    if adapters:
        assert all(".lora_" in name or name == "score.weight" for name in tensors(tmp_path / "to_zero3"))
    if stage == "dpo":
        assert column(tmp_path / "to_zero3", "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
        assert {"margin", "accuracy"} <= metrics(tmp_path / "to_zero3")[0].keys()


def test_dpo_starts_at_ln_2_in_bf16_and_with_dropout(assets, tmp_path):
    noisy = {"model.path": str(assets / "gpt2"), "model.overrides.resid_pdrop": 0.5, "precision": "amp_bf16"}
    runs = [
        settings_for(assets, "dpo", tmp_path / str(i), noisy | each)
        for i, each in enumerate([FSDP, ZERO[3], LORA])
    ]
    train(2, "dpo", *runs)
    for run in runs:
        assert column(run["output_dir"], "loss")[0] == pytest.approx(math.log(2), abs=1e-6)


def test_dpo_keeps_its_reference_when_the_run_that_it_came_from_is_gone(assets, tmp_path):
    train(1, "sft", settings_for(assets, "sft", tmp_path / "sft"))
    run = partial(settings_for, assets, "dpo", changes={"model.path": str(tmp_path / "sft")})
    train(1, "dpo", run(tmp_path / "unbroken"), run(tmp_path / "broken") | {"train.stop_after": 2})
    (tmp_path / "sft").rename(tmp_path / "gone")
    train(1, "dpo", run(tmp_path / "broken"))
    assert column(tmp_path / "broken", "loss") == column(tmp_path / "unbroken", "loss")


def test_a_changed_frozen_model_is_refused_on_resume(assets, tmp_path):
    load_plainly(assets / "llama").save_pretrained(tmp_path / "base")
    base = {"model.path": str(tmp_path / "base"), "model.tokenizer": str(assets / "llama")}
    run = settings_for(assets, "dpo", tmp_path / "run", base)
    train(1, "dpo", run | {"train.stop_after": 1})
    other = load_plainly(assets / "llama")
    other.model.norm.weight.data += 1
    other.save_pretrained(tmp_path / "base")
    with pytest.raises(AssertionError, match="its weights have changed since"):
        train(1, "dpo", run)


def test_one_long_and_one_short_answer_are_cut_alone_and_stay_finite(assets, tmp_path):
    (tmp_path / "pairs.jsonl").write_text(
        json.dumps({"prompt": "a cat", "chosen": "the dog " * 99, "rejected": "a"})
    )
    short = {"data.train": str(tmp_path / "pairs.jsonl"), "data.seq_len": 40, "train.batch_size": 1}
    train(2, "dpo", settings_for(assets, "dpo", tmp_path / "run", short))
    last = metrics(tmp_path / "run")[-1]
    assert last["data/truncated"] == 4
    assert all(math.isfinite(last[key]) for key in ("loss", "margin", "chosen_reward", "rejected_reward"))


def test_each_conversation_is_seen_exactly_epochs_times(assets, tmp_path):
    run = settings_for(
        assets, "sft", tmp_path, {"train.max_steps": None, "train.epochs": 2, "optim.schedule": "linear"}
    )
    train(3, "sft", run)
    once = [row for rows in global_batches("sft", config_for("sft", run), 9, epochs=1) for row in rows]
    progress = Checkpoint.open(tmp_path).state["progress"]
    assert (len(once), progress["samples"], progress["epoch"]) == (23, 46, 2)
    assert progress["tokens"] == 2 * sum(len(row.input_ids) for row in once)
    rates = column(tmp_path, "lr")
    assert rates[0] == 1e-3 and 0 < rates[-1] < 2e-4 and (np.diff(rates) < 0).all()


def test_a_run_without_any_target_stops_and_says_why(assets, tmp_path):
    with pytest.raises(AssertionError, match="no row has a target.*data.seq_len"):
        train(1, "sft", settings_for(assets, "sft", tmp_path, {"data.seq_len": 3, "data.max_left_out": 1}))


def test_an_evaluation_record_that_the_template_would_cut_stops_the_run_untrained(assets, tmp_path):
    (tmp_path / "plain.jinja").write_text(CHATML)
    reply = {"role": "assistant", "content": "a", "reasoning_content": "why"}
    (tmp_path / "eval.jsonl").write_text(json.dumps({"prompt": "q", "completion": [reply]}))
    changes = {"chat.template": str(tmp_path / "plain.jinja"), "data.eval": str(tmp_path / "eval.jsonl")}
    with pytest.raises(AssertionError, match=r"eval.jsonl:1: .*allow_dropped: \[reasoning\]"):
        train(1, "sft", settings_for(assets, "sft", tmp_path / "run", changes))
    assert status(tmp_path / "run")["step"] == 0


@pytest.mark.parametrize("adapters", [{}, LORA], ids=["full", "lora"])
def test_a_base_model_gets_the_template_its_tokens_and_a_stop_token(assets, tmp_path, adapters):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    from tests.architectures import tiny_config

    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(["the cat"], vocab_size=260, special_tokens=["<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<end>")
    tokenizer.save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_config(tiny_config("llama", vocab_size=len(tokenizer)))
    base.save_pretrained(tmp_path / "base")
    changes = adapters | ZERO[3] | {"model.path": str(tmp_path / "base"), "data.seq_len": 200}
    train(2, "sft", settings_for(assets, "sft", tmp_path / "run", changes))

    tuned, saved = load_plainly(tmp_path / "run/final"), AutoTokenizer.from_pretrained(tmp_path / "run/final")
    embeddings, before = tuned.get_input_embeddings().weight, base.get_input_embeddings().weight
    assert len(embeddings) == len(saved) == len(tokenizer) + 2
    assert saved.convert_tokens_to_ids("<|im_end|>") in tuned.generation_config.eos_token_id
    assert 0 < (embeddings[-1] - before.mean(0)).abs().max() < 0.01, "new rows start at the mean, and train"
    assert "<|im_start|>user" in saved.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
def test_a_merged_lora_model_has_the_loss_that_the_run_evaluated(assets, tmp_path, architecture):
    changes = LORA | {
        "model.path": str(assets / architecture),
        "data.train_on_eval": True,
        "data.eval": str(assets / "chats.jsonl"),
        "optim.lr": 0.01,
    }
    run = settings_for(assets, "sft", tmp_path, changes | ZERO[3])
    train(2, "sft", run)
    rows = [row for rows in global_batches("sft", config_for("sft", run), 9, epochs=1) for row in rows]
    merged, base = (
        next_token_loss(load_plainly(each), rows).item()
        for each in (tmp_path / "final", assets / architecture)
    )
    assert column(tmp_path, "eval_loss") == [pytest.approx(merged, rel=1e-5)]
    assert merged < base - 0.01


def test_options_that_would_do_nothing_are_refused(assets):
    with pytest.raises(UserError, match="train.z_loss doesn't apply to dpo"):
        config_for("dpo", settings_for(assets, "dpo", "unused", {"train.z_loss": 0.1}))
    with pytest.raises(UserError, match="lora.rank is not set"):
        config_for("sft", settings_for(assets, "sft", "unused", {"lora.alpha": 8}))
