import json
import math
import re

import pytest
import yaml

from megatrain.checkpoint.reader import Checkpoint
from megatrain.errors import UserError
from tests.runs import assert_identical, column, status, tensors
from tests.workflows.pipelines import run, whole_pipeline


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
    assert run(tmp_path, entries) == []
    assert "--redo first applies them:\n  seed: absent -> 1" in capsys.readouterr().out
    earlier = tensors(out / "second")

    assert run(tmp_path, entries, redo=["first"]) == ["sft", "pretrain"]
    assert_identical(tensors(out / "earlier.runs/second_1"), earlier)
    assert_identical(tensors(out / "second"), tensors(out / "first"))

    entries["first"]["train.max_steps"] = 3
    assert run(tmp_path, entries) == ["sft", "pretrain"]
    assert column(out / "first", "step") == [1, 2, 3] and not (out / "earlier.runs/first_2").exists()
    assert_identical(tensors(out / "second"), tensors(out / "first"))
    assert run(tmp_path, entries) == []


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
