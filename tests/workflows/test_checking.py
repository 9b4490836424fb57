from pathlib import Path

import pytest

from megatrain.errors import UserError
from megatrain.workflows.checking import config_of
from megatrain.workflows.definition import TOKENIZER, read_pipeline
from tests.workflows.pipelines import run, whole_pipeline, write_pipeline

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("rl", {"optim.lrr": 1}, "unknown key optim.lrr; did you mean optim.lr"),
        ("rl", {"rank": 2}, "unknown key rank; did you mean ranks"),
        ("rl", {"stage": "ppo"}, "unknown kind 'ppo'"),
        ("rl", {"ranks": 0}, "ranks: Input should be greater than 0"),
        ("rl", {"rl.reward": "absent.py:score"}, "rl.reward: there is no file"),
        ("rl", {"rl.reward": {"model": "stage:sft"}}, "rl.reward: .* is not a sequence classifier"),
        ("rl", {"model.path": "stage:reward"}, "model.path names a reward model"),
        ("rl", {"launcher": "no-such-launcher -m"}, "launcher: there is no command"),
        ("sft", {"model.path": "stage:dpo"}, "stage:dpo names no earlier stage"),
        ("sft", {"resume": "never"}, "resume: never would start it afresh at every launch"),
        ("sft", {"output_dir": "elsewhere"}, "output_dir is the pipeline's"),
        ("sft", {"model": "text"}, "model holds `key: value` settings"),
        ("sft", {"optim.lr_scales": {"embed": 0.1}}, "optim.lr_scales: 'embed' matches no"),
        ("sft", {"model.overrides.dtype": "float16"}, "model.overrides: dtype has no effect"),
        ("dpo", {"lora": {"rank": 2, "targets": ["fc9"]}}, "lora.targets: nothing that trains"),
        ("dpo", {"ds_config": "absent.json"}, ".*absent.json"),
        ("dpo", {"data.eval": "absent.jsonl"}, ".*absent.jsonl"),
        ("pretrain", {"model.path": None}, "model.path is not set"),
        ("tokenizer", {"vocab": 1}, "unknown key vocab; did you mean vocab_size"),
        ("tokenizer", {"data.train": "absent.txt"}, ".*absent.txt"),
    ],
)
def test_a_mistake_in_any_stage_is_found_before_the_first_starts(assets, tmp_path, name, changes, message):
    entries = whole_pipeline(assets)
    entries[name] |= changes
    with pytest.raises(UserError, match=f"^stage {name}: {message}"):
        run(tmp_path, entries)
    assert not list(tmp_path.glob("out/*/"))


def test_a_bad_line_in_a_late_stages_data_is_found_before_there_is_a_tokenizer(assets, tmp_path):
    entries = whole_pipeline(assets)
    (tmp_path / "pairs.jsonl").write_text(
        (assets / "pairs.jsonl").read_text() + '{"prompt": "a", "chosen": "b"}\n'
    )
    entries["reward"] = {"data.train": str(tmp_path / "pairs.jsonl"), "train.max_steps": 100}
    with pytest.raises(UserError, match=r"^stage reward: .*pairs.jsonl:24: .*rejected"):
        run(tmp_path, entries)
    assert not list(tmp_path.glob("out/*/"))


def test_data_without_a_target_is_found(assets, tmp_path):
    entry = {
        "model.path": str(assets / "llama"),
        "data.train": str(assets / "chats.jsonl"),
        "data.seq_len": 3,
    }
    with pytest.raises(UserError, match=r"^stage sft: data.train: no row has a target"):
        run(tmp_path, {"sft": entry}, only_check=True)


@pytest.mark.parametrize(
    ("names", "top", "message"),
    [
        (["../up"], {}, "use only letters"),
        (["same", "SAME"], {}, "an earlier stage has this name"),
        ([], {}, "stages: List should have at least 1 item"),
        (["one"], {"stage": []}, "unknown key stage; did you mean stages"),
        (["one"], {"shared": {"model.path": "a/b"}}, "give it to the first stage alone"),
    ],
)
def test_mistakes_in_the_files_outline_are_named(tmp_path, names, top, message):
    entries = {name: {"stage": "sft", "model.path": "a/b"} for name in names}
    with pytest.raises(UserError, match=message):
        read_pipeline(write_pipeline(tmp_path, entries, **top))


def test_a_stages_own_keys_beat_its_file_which_beats_the_shared_ones(tmp_path):
    (tmp_path / "alone.yaml").write_text(
        "output_dir: runs/alone\nmodel: {path: a/b, revision: v1}\ndata.train: x\nseed: 1\noptim.lr: 3e-4\n"
    )
    entries = {
        "sft": {"extends": "alone.yaml"},
        "dpo": {"extends": "alone.yaml", "seed": 2, "engine": "fsdp"},
    }
    pipeline = read_pipeline(write_pipeline(tmp_path, entries, shared={"seed": 9, "ds_config": "zero2.json"}))
    sft, dpo = (config_of(stage, pipeline.results) for stage in pipeline.stages)
    assert (sft.seed, sft.engine, sft.model.path, sft.optim.lr) == (1, "deepspeed", "a/b", 3e-4)
    assert (dpo.seed, dpo.engine, dpo.model.path, dpo.model.revision) == (2, "fsdp", sft.output_dir, None)
    assert dpo.output_dir == str(tmp_path / "out/dpo")


def test_the_shipped_pipeline_has_every_kind_of_stage_both_engines_and_two_ranks():
    pipeline = read_pipeline(CONFIGS / "pipeline.yaml")
    assert [stage.kind for stage in pipeline.stages] == [TOKENIZER, "pretrain", "sft", "dpo", "reward", "rl"]
    assert {config_of(stage, pipeline.results).engine for stage in pipeline.stages[1:]} == {
        "fsdp",
        "deepspeed",
    }
    assert max(stage.ranks or 1 for stage in pipeline.stages) == 2
