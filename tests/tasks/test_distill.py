"""Distillation against plain PyTorch on whole logits."""

import json
import shutil
from functools import partial

import numpy as np
import peft
import pytest
from torch.nn import functional as F
from transformers import AutoTokenizer

from megatrain.cli.main import main
from megatrain.data.chat.rows import single_document
from megatrain.data.tokenizer.training import train_tokenizer
from megatrain.errors import UserError
from megatrain.tasks.scoring import score_model
from tests.architectures import VOCABULARY, load_plainly
from tests.health.incidents import attempt, log_of
from tests.parallel.splits import saved_model
from tests.ranks import run_on_ranks
from tests.reference import divergence, documents, global_batches, train_plainly
from tests.runs import (
    ZERO,
    column,
    config_for,
    metrics,
    relative_error,
    settings_for,
    task_for,
    tensors,
    train,
    train_here,
)
from tests.workflows.pipelines import run as run_pipeline


@pytest.fixture
def settings(assets, tmp_path):
    def of(name, *changes):
        own = {"distill.teacher": str(assets / "gemma2"), "optim.eps": 1e-6, "train.max_steps": 3}
        return settings_for(assets, "distill", tmp_path / name, own) | {
            key: value for each in changes for key, value in each.items()
        }

    return of


def plain_loss(model, rows, config):
    rule, teacher, total = config.distill, load_plainly(config.distill.teacher), 0
    shared = min(model.config.vocab_size, teacher.config.vocab_size)
    for ids, mask in (document for row in rows for document in documents(row)):
        ours, theirs = (each(ids[None]).logits[0, :-1, :shared][mask[1:]] for each in (model, teacher))
        total += divergence(ours, theirs.detach(), rule.divergence, rule.temperature)
        total += rule.sft_weight * F.cross_entropy(ours, ids[1:][mask[1:]], reduction="sum")
    return total / sum(row.loss_mask.sum() for row in rows)


def assert_plain_update(run, start=None):
    config = config_for("distill", run)
    model, folder = load_plainly(config.model.path), config.output_dir
    if config.lora.rank:
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=2, lora_alpha=4, target_modules=config.lora.targets), model
        )
        assert not model.load_state_dict(start, strict=False).unexpected_keys
    batches = global_batches("distill", config, config.train.max_steps)
    plain = train_plainly(model, batches, partial(plain_loss, config=config), config.optim)
    assert relative_error(tensors(folder), plain.weights, plain.start) < 1e-4, folder
    assert relative_error(tensors(folder, "optimizer/exp_avg/"), plain.first_moments) < 1e-4, folder
    assert column(folder, "loss") == pytest.approx(plain.losses, rel=1e-4), folder


def test_each_divergence_gives_the_plain_update_across_engines_and_splits(assets, tmp_path, settings):
    sizes = {"vocab_size": VOCABULARY + 16, "hidden_size": 48}
    padded = saved_model(assets, tmp_path / "padded", "qwen3", **sizes)["model.path"]
    text = {"data.train": str(assets / "text.jsonl"), "data.seq_len": 32}
    adapters = {"lora.rank": 2, "lora.targets": ["q_proj", "lm_head"], "model.path": str(assets / "qwen3")}
    runs = [
        settings(
            "forward", {"distill.sft_weight": 0.5, "distill.temperature": 2.0, "distill.teacher": padded}
        ),
        settings("reverse", text, {"distill.divergence": "reverse_kl", "model.path": padded}),
        settings("jsd", adapters, {"distill.divergence": "jsd"}),
        settings("slow", text, {"model.fast_path": False, "data.isolate_documents": False}),
    ]
    start = runs[2] | {"output_dir": str(tmp_path / "start"), "train.stop_after": 0}
    splits = [{"parallel.tensor": 2}, {"parallel.context": 2}, {"parallel.pipeline": 2}, {}]
    first = [run | {"train.stop_after": 1, "train.micro_batch_size": 2} for run in runs]
    first += [run | split | {"train.stop_after": 2} for run, split in zip(runs, splits, strict=True)]
    second = [run | ZERO[stage] for run, stage in zip(runs, (3, 3, 3, 2), strict=True)]
    train(2, "distill", start, *first, *second)
    for run in runs:
        assert_plain_update(run, tensors(tmp_path / "start"))
    assert (
        tensors(tmp_path / "forward").keys() == dict(load_plainly(assets / "llama").named_parameters()).keys()
    )


def test_a_dense_student_learns_from_a_teacher_whose_experts_are_shared_out(assets, settings):
    changes = {"distill.teacher": str(assets / "mixtral"), "parallel.expert": 2, "train.max_steps": 2}
    runs = [settings("fsdp", changes), settings("zero", changes, ZERO[3])]
    train(2, "distill", *runs)
    for run in runs:
        assert_plain_update(run)


def test_a_greedy_students_own_replies_are_what_it_trains_on(assets, tmp_path, settings):
    tokenizer = AutoTokenizer.from_pretrained(assets / "llama")
    teacher = saved_model(assets, tmp_path / "unpadded", "llama", vocab_size=len(tokenizer))["model.path"]
    chats = [json.loads(line)["messages"] for line in (assets / "chats.jsonl").read_text().splitlines()[:5]]
    records = [{"messages": chat if index % 2 else chat[:-1]} for index, chat in enumerate(chats)]
    (tmp_path / "mixed.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    own = {"distill.on_policy": 1.0, "rl.top_k": 1, "rl.max_new_tokens": 6, "train.max_steps": 1}
    run = settings("run", own, {"distill.teacher": teacher, "data.train": str(tmp_path / "mixed.jsonl")})
    train(2, "distill", run)

    config, model, rows = config_for("distill", run), load_plainly(assets / "llama"), []
    stops = task_for("distill", config).start.stop_token_ids
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, return_tensors="pt")
        padding = list(range(len(tokenizer), VOCABULARY))
        ids = model.generate(**prompt, max_new_tokens=6, eos_token_id=stops, suppress_tokens=padding)[
            0
        ].numpy()
        rows.append(single_document(ids, np.arange(len(ids)) >= prompt["input_ids"].shape[1]))
    plain = train_plainly(model, [rows], partial(plain_loss, config=config), config.optim)
    assert relative_error(tensors(tmp_path / "run", "optimizer/exp_avg/"), plain.first_moments) < 1e-4
    (line,) = metrics(tmp_path / "run")
    assert (line["loss"], line["on_policy"]) == (pytest.approx(plain.losses[0], rel=1e-4), 1)
    assert line["tokens"] == sum(len(row.input_ids) for row in rows)


def _train_and_score(run):
    train_here("distill", run)
    return score_model(None, run["output_dir"], {})


@pytest.mark.sweep
def test_a_share_of_own_replies_is_the_same_on_every_layout(assets, tmp_path, settings):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a cat"}\n{"prompt": "the dog", "completion": "a"}\n')
    own = {"distill.on_policy": 0.4, "rl.max_new_tokens": 5, "data.eval": str(tmp_path / "prompts.jsonl")}
    (scored,) = run_on_ranks(1, _train_and_score, settings("unbroken", own))
    moved = settings("moved", own)
    split = moved | {"train.stop_after": 2, "parallel.pipeline": 3}
    train(3, "distill", moved | {"train.stop_after": 1}, split, moved | ZERO[3] | {"rl.sampler": "sharded"})
    start = {name: each.detach() for name, each in load_plainly(assets / "llama").named_parameters()}
    assert relative_error(tensors(tmp_path / "moved"), tensors(tmp_path / "unbroken"), start) < 1e-4
    assert column(tmp_path / "moved", "on_policy") == [0.4] * 3
    assert column(tmp_path / "moved", "eval_loss") == [pytest.approx(scored["eval_loss"], rel=1e-4)]
    assert scored["eval_tokens"] > 5


def test_a_teacher_with_other_tokens_or_other_weights_is_refused(assets, tmp_path, settings):
    other, teacher = (
        saved_model(assets, tmp_path / name, "llama")["model.path"] for name in ("other", "teacher")
    )
    train_tokenizer(["other words entirely " * 9], tmp_path / "words", 280)
    shutil.copytree(tmp_path / "words", other, dirs_exist_ok=True)
    shutil.copytree(assets / "llama", tmp_path / "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    stopped = settings("stopped", {"distill.teacher": teacher, "train.stop_after": 1})
    errors = attempt(
        1,
        settings("a", {"distill.teacher": other}),
        settings("b", {"distill.teacher": other, "model.tokenizer": str(assets / "llama")}),
        settings("c", {"distill.teacher": str(tmp_path / "empty")}),
        *(stopped, stopped | {"distill.teacher": str(assets / "llama"), "train.stop_after": 2}),
        stage="distill",
    )
    assert "another vocabulary" in errors[0] and "another vocabulary" in errors[1]
    assert "has no weights" in errors[2] and errors[3] is None and "distill.teacher: " in errors[4]


def test_a_student_without_a_template_takes_its_teachers(assets, tmp_path, settings):
    teacher, student = (
        saved_model(assets, tmp_path / name, "llama")["model.path"] for name in ("teacher", "student")
    )
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<turn>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer.save_pretrained(teacher)
    (tmp_path / "student/chat_template.jinja").unlink()
    experts = {"model.path": str(assets / "mixtral"), "train.max_steps": 1}
    run = settings("run", {"distill.teacher": teacher, "model.path": student, "train.max_steps": 1})
    train(1, "distill", run, settings("experts", experts))
    assert AutoTokenizer.from_pretrained(tmp_path / "run/final").chat_template == tokenizer.chat_template
    assert "leaves out the experts' balancing loss" in log_of(tmp_path / "experts")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"distill.teacher": None}, "distill.teacher is not set"),
        ({"distill.teacher": "./nowhere"}, "distill.teacher: there is no folder"),
        ({"distill.on_policy": 0.5, "distill.rows": "text"}, "needs prompts"),
        ({"distill.on_policy": 0.5, "distill.sft_weight": 1}, "its own replies"),
        ({"distill.on_policy": 0.5, "chat.train_on": "all"}, "chat.train_on"),
        ({"rl.top_k": 4}, "only with distill.on_policy"),
        ({"distill.on_policy": 1, "rl.kl": 0.1}, "rl.kl doesn't apply"),
        ({"distill.rows": "text", "chat.plain_text": True}, "chat keys"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings, changes, cause):
    with pytest.raises(UserError, match=cause):
        task_for("distill", config_for("distill", settings("run", changes)))


@pytest.mark.parametrize("user", [{"distill.on_policy": 1}, {"eval.benchmarks": "any"}])
def test_the_sampler_may_decode_fewer_sequences_than_rl_has_in_a_group(settings, user):
    few = user | {"rl.max_sequences": 2}
    assert task_for("distill", config_for("distill", settings("run", few))).config.rl.max_sequences == 2


def test_a_teacher_is_refused_by_other_stages_and_must_hold_the_sampled_positions(assets, settings):
    with pytest.raises(UserError, match="would do nothing in sft"):
        config_for("sft", settings("run"))
    changes = {"distill.teacher": str(assets / "gpt2"), "distill.on_policy": 1}
    with pytest.raises(UserError, match="the teacher has only 128 positions"):
        task_for("distill", config_for("distill", settings("run", changes)))


def test_in_a_pipeline_the_stage_before_teaches(assets, tmp_path):
    chats = {"data.train": str(assets / "chats.jsonl")}
    entries = {
        "sft": chats | {"model.path": str(assets / "qwen3")},
        "distill": chats | {"model.overrides.num_hidden_layers": 1},
    }
    assert run_pipeline(tmp_path, entries) == ["sft", "distill"]
    assert load_plainly(tmp_path / "out/distill/final").config.num_hidden_layers == 1
    assert f"teacher: {tmp_path}/out/sft" in (tmp_path / "out/distill/config.yaml").read_text()


def test_a_plan_counts_the_teacher_and_the_sampler(assets, capsys):
    models = ["--model.path", str(assets / "llama"), "--distill.teacher", str(assets / "qwen3")]
    main(["plan", "distill", *models, "--gpus", "2", "--distill.on_policy", "0.5"])
    plan = capsys.readouterr().out
    assert " frozen " in plan and " sampler " in plan and "rough formula" not in plan
