"""A run accounts for every record that it reads."""

import json
import re

from tests.data.reading import jsonl, write
from tests.ranks import run_on_ranks
from tests.runs import FSDP, errors_of, settings_for, train


def chat(number, question="q", answer="a"):
    return {"prompt": f"{question} {number}", "completion": answer}


def last_table(run):
    text = (run / "train.log").read_text().rpartition("Records up to step")[2]
    return {name: int(count) for name, count in re.findall(r"(?m)^ +(\S.*?) +(\d+) +[\d.]+%$", text)}


def test_the_table_adds_up_and_is_the_same_on_any_layout_and_across_a_resume(assets, tmp_path):
    long = "many words " * 200
    records = [chat(n) for n in range(30)] + [
        chat(30, answer=long),
        chat(31, long),
        chat(32) | {"label": False},
    ]
    write(tmp_path / "data/a.jsonl", jsonl(records) + b"{oops\n")
    changes = {
        "data.train": str(tmp_path / "data"),
        "data.eval": write(tmp_path / "data/b.jsonl", jsonl(records[:2])),
        "data.max_bad_rows": 1,
        "train.max_steps": None,
        "train.epochs": 1,
        "train.batch_size": 8,
    }
    whole, broken = (settings_for(assets, "sft", tmp_path / f"data/{name}", changes) for name in "12")
    train(1, "sft", whole)
    train(2, "sft", broken | FSDP | {"train.stop_after": 2})
    train(1, "sft", broken)
    assert last_table(tmp_path / "data/1") == last_table(tmp_path / "data/2")
    assert last_table(tmp_path / "data/1") == {
        "read": 34,
        "trained on whole": 28,
        "cut at data.seq_len": 1,
        "held out": 0,
        "left out": 5,
        "no target within data.seq_len": 1,
        "label is false": 1,
        "copy of an evaluation record": 2,
        "bad row": 1,
    }


def test_a_run_that_would_leave_out_many_records_stops_unless_the_loss_is_accepted(assets, tmp_path):
    records = [chat(n, "many words " * 200 if n % 4 else "q") for n in range(40)]
    changes = {"data.train": write(tmp_path / "a.jsonl", jsonl(records)), "train.batch_size": 16}
    run = settings_for(assets, "sft", tmp_path / "run", changes)
    [[refused]] = run_on_ranks(1, errors_of, [("sft", run)])
    assert re.search(r"(?s)of the first 16 records.*raise data.seq_len.*data.max_left_out", refused)
    train(1, "sft", run | {"data.max_left_out": 1})


def test_a_skipped_step_names_each_of_its_documents_and_counts_none_as_trained(assets, tmp_path):
    changes = {
        "data.train": write(tmp_path / "a.jsonl", jsonl(f"a cat {n}" for n in range(999))),
        "data.shuffle": False,
        "data.lanes": 1,
        "train.max_steps": 2,
        "train.skip_batches": [[1, 1]],
    }
    train(1, "pretrain", settings_for(assets, "pretrain", tmp_path / "run", changes))
    rows = json.loads((tmp_path / "run/skipped.jsonl").read_text())["rows"]
    lines = {int(line) for row in rows for line in re.findall(r"a\.jsonl:(\d+)", row)}
    skipped = last_table(tmp_path / "run")["in a step without an update"]
    assert lines == set(range(1, skipped + 1)) and skipped > 2 * len(rows)
