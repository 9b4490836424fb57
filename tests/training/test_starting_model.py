"""What a run takes over from its model's folder, and what it changes there."""

import json
import shutil

import torch
import transformers as tf

from megatrain.checkpoint.reader import Checkpoint
from megatrain.data.chat.encoder import prepare_chat_tokenizer
from megatrain.data.tokenizer.loading import load_tokenizer
from tests.architectures import load_plainly, tiny_config
from tests.health.incidents import attempt, log_of
from tests.reference import global_batches, next_token_loss
from tests.runs import (
    ZERO,
    assert_identical,
    column,
    config_for,
    relative_error,
    settings_for,
    tensors,
    train,
)


def exported(folder, name="config.json"):
    return json.loads((folder / "final" / name).read_text())


def chat_model(assets, folder, **changes):
    """An untied model whose tokenizer has a template and all its tokens; and the id that ends a turn."""
    tokenizer = load_tokenizer(str(assets / "llama"))
    end = prepare_chat_tokenizer(tokenizer, config_for("sft", {"data.train": "x"}).chat).stop_token_ids[0]
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = tiny_config("llama", tie_word_embeddings=False, **changes)
    return tf.AutoModelForCausalLM.from_config(config), tokenizer, end


def test_lora_learns_to_stop_only_by_training_a_head_that_never_learnt_the_end_token(assets, tmp_path):
    model, tokenizer, end = chat_model(assets, tmp_path / "reserved")
    shutil.copytree(tmp_path / "reserved", tmp_path / "trained")
    model.save_pretrained(tmp_path / "trained")
    with torch.no_grad():
        model.lm_head.weight[-7:] = model.lm_head.weight[end] + 1e-4 * torch.randn(7, 32)
    model.save_pretrained(tmp_path / "reserved")
    chat = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a dog"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    changes = {"lora.rank": 4, "data.train": str(tmp_path / "chat.jsonl"), "train.batch_size": 1}
    changes |= {"optim.lr": 0.02, "train.max_steps": 30, "log.every": 100}
    reserved, trained = (
        settings_for(assets, "sft", tmp_path / f"{name}_run", changes | {"model.path": str(tmp_path / name)})
        for name in ("reserved", "trained")
    )
    train(1, "sft", reserved | {"train.stop_after": 5}, reserved, trained | {"train.max_steps": 1})
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    ids = ids[: len(ids) - 1 - ids[::-1].index(end)]
    logits = load_plainly(tmp_path / "reserved_run/final")(torch.tensor([ids])).logits[0, -1]
    assert logits.softmax(-1)[end] > 0.95
    assert "never been trained to write" in log_of(tmp_path / "reserved_run")
    assert all("lora_" in name for name in tensors(tmp_path / "trained_run"))


def past_a_stop(completion_ids, stop, **_):
    return [float(stop in ids[:-1]) for ids in completion_ids]


def ends_in_a_stop(completion_ids, stop, **_):
    return [float(stop == ids[-1]) for ids in completion_ids]


def test_the_folders_stop_ids_are_kept_and_obeyed(assets, tmp_path):
    model, tokenizer, end = chat_model(assets, tmp_path / "model")
    stop = tokenizer.convert_tokens_to_ids("a")
    model.generation_config.eos_token_id = [end, stop]
    model.save_pretrained(tmp_path / "model")
    rewards = [
        {"function": f"{__name__}:{name}", "options": {"stop": stop}}
        for name in ("past_a_stop", "ends_in_a_stop")
    ]
    changes = {"model.path": str(tmp_path / "model"), "train.max_steps": 1}
    train(1, "sft", settings_for(assets, "sft", tmp_path / "sft", changes))
    changes |= {"model.path": str(tmp_path / "sft"), "rl.reward": rewards, "rl.max_new_tokens": 60}
    train(1, "rl", settings_for(assets, "rl", tmp_path / "rl", changes))
    for run in ("sft", "rl"):
        assert exported(tmp_path / run, "generation_config.json")["eos_token_id"][:2] == [end, stop]
    assert column(tmp_path / "rl", "reward/past_a_stop") == [0]
    assert column(tmp_path / "rl", "reward/ends_in_a_stop")[0] > 0


def test_training_past_the_stated_positions_raises_them_and_says_so(assets, tmp_path):
    shutil.copytree(assets / "llama", tmp_path / "model")
    tiny_config("llama", max_position_embeddings=24).save_pretrained(tmp_path / "model")
    past = settings_for(assets, "pretrain", tmp_path / "past", {"model.path": str(tmp_path / "model")})
    within = past | {"output_dir": str(tmp_path / "within"), "data.seq_len": 16, "train.max_steps": 1}
    train(1, "pretrain", past | {"train.stop_after": 2}, past, within)
    assert [exported(tmp_path / run)["max_position_embeddings"] for run in ("past", "within")] == [32, 24]
    assert "The saved model will state 32" in log_of(tmp_path / "past")
    assert "will state" not in log_of(tmp_path / "within")


def test_context_extension_goes_on_with_the_optimizers_state(assets, tmp_path):
    short = settings_for(assets, "pretrain", tmp_path / "short", {"train.max_steps": 2, "optim.clip": None})
    short |= {"model.overrides": {"max_position_embeddings": 32}, "optim.weight_decay": 0, "optim.eps": 1e-6}
    scaling = {"type": "yarn", "factor": 2.0}  # The original length is the checkpoint's.
    long = short | {"output_dir": str(tmp_path / "long"), "resume": str(tmp_path / "short")}
    long |= {"model.overrides": {"rope_theta": 5e4, "rope_scaling": scaling, "max_position_embeddings": 64}}
    long |= ZERO[3] | {"data.seq_len": 64, "new_data": True, "train.max_steps": 4}
    errors = attempt(
        2,
        *(short, long | {"new_data": False}, long | {"train.stop_after": 3}),
        *(long | {"model.overrides": {}}, long, long | {"output_dir": str(tmp_path / "unbroken")}),
    )
    assert [errors[index] for index in (0, 2, 4, 5)] == [None] * 4
    assert "--new_data" in errors[1] and "other rotary positions" in errors[3]
    assert "go on under other rotary positions" in log_of(tmp_path / "long")
    assert_identical(tensors(tmp_path / "long", ""), tensors(tmp_path / "unbroken", ""))

    rotary = {"rope_theta": 5e4, "rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
    saved = exported(tmp_path / "long")
    assert (saved["rope_parameters"], saved["max_position_embeddings"]) == (rotary, 64)
    model = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "short/final", rope_parameters=rotary, max_position_embeddings=64
    )
    config, named = config_for("pretrain", long), dict(model.named_parameters())
    optimizer = torch.optim.Adam(named.values(), 1e-3, config.optim.betas, 1e-6)
    for key in ("exp_avg", "exp_avg_sq"):
        for name, moment in tensors(tmp_path / "short", f"optimizer/{key}/").items():
            optimizer.state[named[name]] |= {key: moment.clone(), "step": torch.tensor(2.0)}
    for rows in global_batches("pretrain", config, 2):
        optimizer.zero_grad()
        next_token_loss(model, rows).backward()
        optimizer.step()
    expected = {name: parameter.detach() for name, parameter in named.items()}
    assert relative_error(tensors(tmp_path / "long"), expected, tensors(tmp_path / "short")) < 1e-4
    assert Checkpoint.open(tmp_path / "long").state["guard"]["since"] == 2
