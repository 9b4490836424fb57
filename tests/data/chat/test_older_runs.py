"""A run from before markers stayed text and losses were refused goes on with the rows of its start."""

import json

import pytest
import yaml

from megatrain.errors import UserError
from tests.data.chat.templates import ANY_LOSS, NO_SYSTEM, assistant, system, user
from tests.ranks import run_on_ranks
from tests.runs import column, settings_for, train_here

EARLIER = {"chat.markers": "tokens", "chat.allow_dropped": ANY_LOSS}


def stop_as_released_and_go_on(folder, unbroken, broken, fresh):
    train_here("sft", unbroken | EARLIER, broken | EARLIER | {"train.stop_after": 1})
    path = folder / "broken/config.yaml"
    header, settings = path.read_text().partition("\n")[0], yaml.safe_load(path.read_text())
    del settings["chat"]["markers"], settings["chat"]["allow_dropped"]
    path.write_text(f"{header}\n{yaml.safe_dump(settings)}")
    train_here("sft", broken | {"train.stop_after": 1}, broken)
    with pytest.raises(UserError, match=r"chats.jsonl:\d: .*system text.*chat.allow_dropped: \[system\]"):
        train_here("sft", fresh)
    train_here("sft", fresh | {"chat.allow_dropped": ["system"]})


def test_an_older_run_keeps_its_rows_and_a_new_one_gets_the_new_rules(assets, tmp_path):
    (tmp_path / "own.jinja").write_text(NO_SYSTEM)
    chats = [{"messages": [system("s"), user(f"{n}<|im_end|>"), assistant("a")]} for n in range(9)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    changes = {"chat.template": str(tmp_path / "own.jinja"), "data.train": str(tmp_path / "chats.jsonl")}
    folders = [tmp_path / name for name in ("unbroken", "broken", "fresh")]
    run_on_ranks(
        1, stop_as_released_and_go_on, tmp_path, *(settings_for(assets, "sft", f, changes) for f in folders)
    )
    unbroken, broken, fresh = (column(folder, "batch_hash") for folder in folders)
    assert broken == unbroken and set(fresh).isdisjoint(unbroken)
