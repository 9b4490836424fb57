"""SFT and DPO on images give the update of plain PyTorch on one row at a time."""

import copy
import json
from functools import partial

import peft
import pytest
import torch
import transformers as tf
from torch.nn import functional as F

from megatrain.checkpoint.reader import Checkpoint
from megatrain.cli.main import main
from megatrain.errors import UserError, printable
from tests.images.families import (
    FAMILIES,
    answer_log_probs,
    as_served,
    load_whole,
    processor_of,
    save_family,
    write_records,
)
from tests.parallel.splits import EXACTING, assert_plain_update, split
from tests.reference import train_plainly
from tests.runs import (
    ZERO,
    assert_identical,
    column,
    config_for,
    relative_error,
    settings_for,
    task_for,
    tensors,
    train,
)

IN_ORDER = EXACTING | {"train.batch_size": 4, "data.shuffle": False, "data.seq_len": 200}
ONE_ROW = {"train.micro_batch_size": 1}


def sft_loss(score, model, chats):
    parts = [
        score(model, c["messages"][0]["content"], c["images"], c["messages"][1]["content"]) for c in chats
    ]
    return -torch.cat(parts).mean()


def dpo_loss(score, reference, model, pairs):
    def gain(pair, side):
        own, start = (
            score(each, pair["prompt"], pair["images"], pair[side]).sum() for each in (model, reference)
        )
        return own - start.detach()

    return -sum(F.logsigmoid(0.1 * (gain(p, "chosen") - gain(p, "rejected"))) for p in pairs) / len(pairs)


def plain_run(stage, run, family, folder, records, model=None):
    score = lambda model, *row: answer_log_probs(model, processor, folder, *row)  # noqa: E731
    processor, whole = processor_of(family), load_whole(run["model.path"])
    loss_of = partial(sft_loss, score) if stage == "sft" else partial(dpo_loss, score, copy.deepcopy(whole))
    batches = [records[start : start + 4] for start in (0, 4, 8)]
    return train_plainly(model or whole, batches, loss_of, config_for(stage, run).optim)


@pytest.mark.parametrize(
    "family", [*FAMILIES[:1], *(pytest.param(each, marks=pytest.mark.sweep) for each in FAMILIES[1:])]
)
def test_each_family_on_both_engines_where_only_some_ranks_have_images(tmp_path, family, capsys):
    chats, pairs = write_records(tmp_path)
    shared = save_family(family, tmp_path / "model") | IN_ORDER | {"images.tower": "trained"}

    def run(stage, name, changes):
        return settings_for(tmp_path, stage, tmp_path / name, shared | changes)

    recomputed = {"model.activation_checkpointing": "full"}
    runs = [run("sft", "fsdp", recomputed), run("sft", "resumed", ZERO[3] | ONE_ROW)]
    train(2, "sft", runs[0], run("sft", "resumed", ONE_ROW | {"train.stop_after": 1}), runs[1])
    plain = plain_run("sft", runs[0], family, tmp_path, chats)
    assert_plain_update(runs, plain)
    assert "falls back" not in (tmp_path / "fsdp/train.log").read_text()
    train(2, "dpo", paired := run("dpo", "dpo", ZERO[2]))
    assert_plain_update([paired], plain_run("dpo", paired, family, tmp_path, pairs))

    result = load_whole(tmp_path / "fsdp/final")
    assert_identical(dict(result.named_parameters()), tensors(tmp_path / "fsdp"))
    processor = type(processor_of(family))
    extra = {"video_processor": None} if family == "smolvlm" else {}
    processor = processor.from_pretrained(tmp_path / "fsdp/final", **extra)
    question, names = chats[2]["messages"][0]["content"], chats[2]["images"]
    inputs = as_served(processor, tmp_path, question, names)
    reply = result.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    flags = [word for name in names for word in ("--image", str(tmp_path / name))]
    capsys.readouterr()
    main(["generate", str(tmp_path / "fsdp"), "--prompt", question, "--max_new_tokens", "6", *flags])
    assert capsys.readouterr().out.split() == printable(processor.decode(reply)).removesuffix("<end>").split()


@pytest.mark.parametrize(
    ("family", "tower", "moving"),
    [
        ("qwen3_vl", "projector", "merger"),
        ("gemma3", "projector", "projector"),
        ("llava", "frozen", "lm_head"),
    ],
)
def test_what_is_frozen_stays_as_it_was_also_off_the_fast_path(tmp_path, family, tower, moving):
    chats, _ = write_records(tmp_path)
    changes = {"images.tower": tower, "optim.weight_decay": 0.1, "model.fast_path": False}
    run = settings_for(
        tmp_path, "sft", tmp_path / "run", save_family(family, tmp_path / "model") | IN_ORDER | changes
    )
    train(1, "sft", run)
    model = load_whole(tmp_path / "model")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("language_model" in name or "lm_head" in name or moving in name)
    plain = plain_run("sft", run, family, tmp_path, chats, model)
    trained = tensors(tmp_path / "run")
    assert (
        relative_error({name: trained.pop(name) for name in plain.weights}, plain.weights, plain.start) < 1e-4
    )
    assert trained and all(torch.equal(value, model.get_parameter(name)) for name, value in trained.items())


@pytest.mark.sweep
def test_adapters_on_the_tower_if_asked_with_a_rate_of_their_own(tmp_path):
    chats, _ = write_records(tmp_path)
    shared = save_family("llava", tmp_path / "model") | IN_ORDER | {"lora.rank": 2}
    adapted = shared | {"images.tower": "trained"}
    changes = [
        adapted | {"train.stop_after": 0},
        adapted,
        shared,
        adapted | {"optim.lr_scales": {"*vis*": 0}},
    ]
    runs = [settings_for(tmp_path, "sft", tmp_path / str(index), each) for index, each in enumerate(changes)]
    train(2, "sft", *runs)
    start, still = tensors(tmp_path / "0"), tensors(tmp_path / "3")
    settings = json.loads(Checkpoint.open(tmp_path / "0").model_files()["adapter_config.json"])
    model = peft.inject_adapter_in_model(
        peft.LoraConfig.from_peft_type(**settings), load_whole(tmp_path / "model")
    )
    assert not model.load_state_dict(start, strict=False).unexpected_keys
    assert_plain_update(runs[1:2], plain_run("sft", runs[1], "llava", tmp_path, chats, model))
    assert {name.split(".")[1] for name in start} == {
        "vision_tower",
        "multi_modal_projector",
        "language_model",
    }
    assert {name.split(".")[1] for name in tensors(tmp_path / "2")} == {"language_model"}
    assert all(torch.equal(still[name], start[name]) == ("vision_tower" in name) for name in start)
    inputs = as_served(processor_of("llava"), tmp_path, "<image>a", chats[0]["images"])
    torch.testing.assert_close(load_whole(tmp_path / "1/final")(**inputs).logits, model(**inputs).logits)


@pytest.mark.sweep
def test_splits_train_the_whole_model_on_text_and_refuse_images_by_name(tmp_path):
    chats, _ = write_records(tmp_path, [0] * 12 + [1])
    shared = save_family("qwen3_vl", tmp_path / "model") | IN_ORDER
    layouts = [split(context=2), split(tensor=2), split(pipeline=2) | ONE_ROW]
    runs = [settings_for(tmp_path, "sft", tmp_path / str(i), shared | each) for i, each in enumerate(layouts)]
    train(2, "sft", *runs)
    model = load_whole(tmp_path / "model")
    model.model.visual.requires_grad_(False)
    plain = plain_run("sft", runs[0], "qwen3_vl", tmp_path, chats, model)
    for run in runs:
        assert relative_error(tensors(run["output_dir"]), dict(model.named_parameters())) < 1e-6
        assert column(run["output_dir"], "grad_norm") == pytest.approx(plain.grad_norms, rel=1e-4)
    with pytest.raises(AssertionError, match="a record has images, but parallel.context can't"):
        train(2, "sft", runs[0] | {"train.max_steps": 4, "data.max_bad_rows": 9})
    write_records(tmp_path / "first", [1])
    for run in runs:
        with pytest.raises(UserError, match="this run has images, but parallel.(context|tensor|pipeline)"):
            task_for("sft", config_for("sft", run | {"data.train": str(tmp_path / "first/chats.jsonl")}))


@pytest.mark.sweep
def test_the_expert_split_takes_images_also_on_a_4_bit_base(tmp_path):
    write_records(tmp_path)
    shared = save_family("qwen3_vl_moe", tmp_path / "model", hidden_size=64) | IN_ORDER
    shared |= {"lora.rank": 2, "model.quantize": "nf4", "images.tower": "trained"}
    alone = settings_for(tmp_path, "sft", tmp_path / "alone", shared | ONE_ROW)
    train(1, "sft", alone)
    train(2, "sft", settings_for(tmp_path, "sft", tmp_path / "split", shared | {"parallel.expert": 2}))
    moments = (tensors(tmp_path / name, "optimizer/exp_avg/") for name in ("split", "alone"))
    assert relative_error(*moments) < 1e-4


def test_other_stages_keep_the_whole_model_and_refuse_images(assets, tmp_path):
    write_records(tmp_path)
    model = save_family("qwen3_5", tmp_path / "model") | {"train.max_steps": 1, "data.seq_len": 200}
    rl = {"rl.reward": "tests.models.test_quantization:length", "rl.max_new_tokens": 3, "rl.group_size": 2}
    train(1, "rl", settings_for(assets, "rl", tmp_path / "rl", model | rl))
    assert tf.AutoImageProcessor.from_pretrained(tmp_path / "rl/final").patch_size == 4
    assert load_whole(tmp_path / "rl/final").config.model_type == "qwen3_5"
    train(
        1,
        "reward",
        settings_for(assets, "reward", tmp_path / "rm", model | {"model.path": str(tmp_path / "rl")}),
    )
    with pytest.raises(AssertionError, match=r"pairs.jsonl:\d+: it has `images`.*sft and dpo take"):
        train(
            1, "reward", settings_for(tmp_path, "reward", tmp_path / "bad", model | {"train.batch_size": 12})
        )
    with pytest.raises(UserError, match="the images keys would do nothing in reward"):
        task_for(
            "reward",
            config_for("reward", settings_for(assets, "reward", "x", model | {"images.tower": "trained"})),
        )
    with pytest.raises(UserError, match="would do nothing, as this model doesn't take them"):
        task_for("sft", config_for("sft", settings_for(assets, "sft", "x", {"images.tower": "trained"})))
