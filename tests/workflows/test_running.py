import json
import math
import re
import shutil
from types import SimpleNamespace

import pytest
import yaml

from megatrain.checkpoint.reader import Checkpoint
from megatrain.errors import UserError
from megatrain.workflows.definition import read_pipeline
from megatrain.workflows.ledger import decide
from megatrain.workflows.running import run_pipeline
from tests.runs import assert_identical, column, status, tensors
from tests.workflows.pipelines import run, whole_pipeline, write_pipeline


def test_every_stage_starts_from_the_one_before_and_a_second_run_goes_on(assets, tmp_path, capsys):
    entries, out = whole_pipeline(assets), tmp_path / "out"
    entries["rl"]["optim.lr"] = entries["dpo"]["optim.lr"] = 0.0
    assert run(tmp_path, entries | {"sft": entries["sft"] | {"train.stop_after": 1}}) == ["pretrain", "sft"]
    said = capsys.readouterr().out
    assert re.search(r"sft +stopped +fsdp +1 ", said) and re.search("dpo +not started", said)
    assert "Stopped in sft" in said and not (out / "dpo").exists()

    assert run(tmp_path, entries) == ["sft", "dpo", "reward", "rl"]
    assert "Resuming from" in (out / "sft/train.log").read_text() and column(out / "sft", "step") == [1, 2]
    layout = Checkpoint.open(out / "pretrain").state["layout"]
    assert (layout["engine"], layout["ranks"]) == ("DeepSpeed ZeRO-3", 2)
    # At a rate of zero, a stage ends with the weights that it started from.
    assert_identical(tensors(out / "rl"), tensors(out / "sft"))
    assert tensors(out / "rl")["model.embed_tokens.weight"].shape[0] == 320
    assert column(out / "dpo", "loss")[0] == pytest.approx(math.log(2))
    assert yaml.safe_load((out / "rl/config.yaml").read_text())["model"]["path"] == str(out / "dpo")
    assert column(out / "rl", "reward/reward") == column(out / "rl", "reward")
    assert re.search(r"rl +finished +fsdp +2 +reward ", capsys.readouterr().out)
    assert "reward/reward" in (out / "report.html").read_text()

    assert run(tmp_path, entries) == []


def two_stages(assets):
    first = {"stage": "sft", "model.path": str(assets / "llama"), "data.train": str(assets / "chats.jsonl")}
    return {
        "first": first,
        "second": {"stage": "pretrain", "data.train": str(assets / "text.jsonl"), "optim.lr": 0.0},
    }


def test_a_result_is_made_again_when_its_start_changes_and_nothing_is_lost(assets, tmp_path, capsys):
    entries, out = two_stages(assets), tmp_path / "out"
    run(tmp_path, entries)
    entries["first"]["seed"] = 1
    earlier = tensors(out / "second")
    assert run(tmp_path, entries) == ["sft", "pretrain"]
    assert "its inputs have changed:\n  seed: 0 -> 1" in capsys.readouterr().out
    assert_identical(tensors(out / "earlier.runs/second_1"), earlier)
    assert_identical(tensors(out / "second"), tensors(out / "first"))

    entries["first"]["train.max_steps"] = 3
    assert run(tmp_path, entries) == ["sft", "pretrain"]
    assert column(out / "first", "step") == [1, 2, 3] and not (out / "earlier.runs/first_2").exists()
    assert_identical(tensors(out / "second"), tensors(out / "first"))
    assert run(tmp_path, entries) == []
    assert run(tmp_path, entries, redo=["second"]) == ["pretrain"]

    def action(changes):
        pipeline = read_pipeline(write_pipeline(tmp_path, entries | {"first": entries["first"] | changes}))
        return decide(pipeline.stages[0], pipeline).action

    assert action({"optim.clip": None}) == "redo"
    longer = entries | {"first": entries["first"] | {"train.max_steps": 5, "train.stop_after": 4}}
    # A launcher that only queues the job returns at once.
    queuing = SimpleNamespace(signal=None, run=lambda *_: 0)
    run_pipeline(read_pipeline(write_pipeline(tmp_path, longer)), queuing)
    said = capsys.readouterr().out.rpartition("== first")[2]
    assert "Stopped in first" in said and re.search("first +outdated.*\nsecond +outdated", said)
    assert run(tmp_path, longer) == ["sft"]
    assert action({}) == "redo"  # Its checkpoint is now past the length that it has again.


def test_a_finished_stage_stands_only_while_all_that_decides_its_model_does(assets, tmp_path):
    shutil.copytree(assets / "llama", tmp_path / "model")
    shutil.copytree(assets / "tokenizer", tmp_path / "tokenizer")
    files = {
        "text.jsonl": (assets / "text.jsonl").read_text(),
        "prompts.jsonl": '{"prompt": "the cat"}\n',
        "eval.jsonl": '{"prompt": "a dog"}\n',
        "shape.py": "def keep(record):\n    return record\n",
        "reward.py": "def score(completions):\n    return [len(each) for each in completions]\n",
        "ds.json": '{"zero_optimization": {"stage": 1}, "gradient_clipping": 0.5}',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    rl = {"model.path": f"{tmp_path}/model", "model.tokenizer": f"{tmp_path}/tokenizer"}
    rl |= {"data.train": f"{tmp_path}/prompts.jsonl", "data.eval": f"{tmp_path}/eval.jsonl"}
    rl |= {"data.transform": f"{tmp_path}/shape.py:keep", "ds_config": f"{tmp_path}/ds.json"}
    rl |= {"rl": {"reward": f"{tmp_path}/reward.py:score", "group_size": 2, "max_new_tokens": 1}}
    entries = {"rl": rl, "tokenizer": {"data.train": f"{tmp_path}/text.jsonl", "vocab_size": 320}}
    run(tmp_path, entries)

    def actions(**changes):
        pipeline = read_pipeline(write_pipeline(tmp_path, entries | {"rl": rl | changes}))
        return [decide(stage, pipeline).action for stage in pipeline.stages]

    edits = [
        ("text.jsonl", b"cat", b"act"),
        ("prompts.jsonl", b"cat", b"act"),
        ("eval.jsonl", b"dog", b"god"),
        ("shape.py", b"return record", b"return dict(record)"),
        ("reward.py", b"len(each)", b"-len(each)"),
        ("ds.json", b"0.5", b"0.7"),
        ("tokenizer/tokenizer_config.json", b"\n", b" \n"),
        ("model/model.safetensors", (tmp_path / "model/model.safetensors").read_bytes()[-8:], bytes(8)),
    ]
    for name, old, new in edits:
        content = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(content.replace(old, new))
        assert actions() == (["skip", "redo"] if name == "text.jsonl" else ["redo", "skip"]), name
        (tmp_path / name).write_bytes(content)
    expected = {"optim.lr": "redo", "train.max_steps": "redo", "log.every": "skip", "checkpoint.keep": "skip"}
    assert {key: actions(**{key: 1})[0] for key in expected} == expected
    assert actions(**{"train.max_steps": 3}) == ["run", "skip"]
    assert actions(**{"seed": 0, "train.max_tokens": None})[0] == "skip"  # These are the defaults.
    assert actions(**{"model.overrides": {"sliding_window": None}})[0] == "redo"

    record = json.loads((path := tmp_path / "out/rl/stage.json").read_text())
    path.write_text(json.dumps({key: each for key, each in record.items() if key != "contents"}))
    assert run(tmp_path, entries) == ["rl"] and json.loads(path.read_text()) == record
    for name in ("text.jsonl", "prompts.jsonl"):
        (tmp_path / name).unlink()
    assert actions() == ["skip", "skip"]


def test_a_stage_that_fails_ends_the_pipeline_with_its_name(assets, tmp_path, capsys):
    entries = two_stages(assets)
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "the cat"}) + "\n")
    (tmp_path / "broken.py").write_text("def score(completions):\n    raise KeyError('answer')\n")
    rl = {"reward": f"{tmp_path}/broken.py:score", "group_size": 2, "max_new_tokens": 1}
    entries["first"] |= {"stage": "rl", "rl": rl, "data.train": str(tmp_path / "prompts.jsonl")}
    with pytest.raises(UserError, match="stage first: it ended with status 2"):
        run(tmp_path, entries)
    assert "KeyError" in status(tmp_path / "out/first")["reason"] and not (tmp_path / "out/second").exists()
    assert re.search("first +failed", capsys.readouterr().out)
