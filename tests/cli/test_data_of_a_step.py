"""`megatrain data show RUN --step N`, against what the run logged and what the files say."""

import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import megatrain
from megatrain.cli.main import main
from megatrain.data.tokenizer.loading import load_tokenizer
from megatrain.errors import UserError
from megatrain.monitor.records import read_records
from megatrain.tasks.pretrain import Pretrain
from megatrain.training.intake import batch_digest
from tests.architectures import load_plainly
from tests.data.reading import jsonl, write
from tests.health.faults import Damaged, incidents
from tests.learning.test_layers import Sequences
from tests.released.archive import unpack_runs
from tests.released.runs import RELEASES
from tests.runs import column, settings_for, train, train_here

QUIET = {"guard.spikes": False, "checkpoint.keep": 1}


@pytest.fixture
def show(capsys, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.chdir(Path.cwd())  # The command enters the run's working folder.

    def call(run, step, *flags):
        capsys.readouterr()
        main(["data", "show", run["output_dir"], "--step", str(step), *flags])
        out = capsys.readouterr().out
        return [json.loads(line) for line in out.splitlines()] if "--json" in flags else out

    return call


@pytest.fixture
def refusal(show, capsys):
    def call(*arguments):
        with pytest.raises(SystemExit):
            show(*arguments)
        return capsys.readouterr().err

    return call


def hash_of(rows):
    digests = [np.array(row["input_ids"], np.int64).tobytes() for row in rows]
    return f"{batch_digest([row['row'] - 1 for row in rows], digests):016x}"


def texts(name, count):
    return [{"text": f"{name} {number} " + "the cat sees " * (number % 9)} for number in range(count)]


def test_steps_are_found_after_resumes_that_changed_the_layout_the_batch_and_the_data(
    assets, tmp_path, show, refusal, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    tokenizer, files = load_tokenizer(str(assets / "llama")), {}
    files |= {"web/a.jsonl": texts("a", 50), "b.jsonl.gz": texts("b", 50), "c.parquet": texts("c", 50)}
    write(tmp_path / "web/a.jsonl", jsonl(files["web/a.jsonl"]))
    Path("b.jsonl.gz").write_bytes(gzip.compress(jsonl(files["b.jsonl.gz"])))
    pq.write_table(pa.Table.from_pylist(files["c.parquet"]), "c.parquet", row_group_size=7)
    tokens = np.array([each for n in range(99) for each in [*[9 + n] * (n % 20), tokenizer.eos_token_id]])
    np.save("d.npy", tokens.astype(np.uint16))
    weights = {"web": {1: 3, 5: 1}, "b.jsonl.gz": 1, "c.parquet": 1, "d.npy": 1}
    sources = [{"path": path, "weight": weight} for path, weight in weights.items()]
    changes = QUIET | {"data.train": sources, "train.max_steps": 20, "train.skip_batches": [[3, 3]]}
    run = settings_for(assets, "pretrain", tmp_path / "run", changes)
    train_here("pretrain", run | {"train.stop_after": 2})
    train(2, "pretrain", run | {"train.stop_after": 14, "train.batch_size": 7})
    files["web/a.jsonl"] += texts("more", 9)
    files["web/0.jsonl"] = texts("new", 40)
    for name in ("web/a.jsonl", "web/0.jsonl"):
        write(tmp_path / name, jsonl(files[name]))
    train_here("pretrain", run | {"new_data": "continue"})

    monkeypatch.chdir(assets)
    hashes, seen = column(run["output_dir"], "batch_hash"), set()
    for step in (1, 2, 3, 6, 13, 14, 15, 20):
        rows = show(run, step, "--json")
        assert hash_of(rows) == hashes[step - 1], step
        for row in rows:
            parts = np.split(row["input_ids"], [each["start"] for each in row["documents"][1:]])
            for document, ids in zip(row["documents"], parts, strict=True):
                origin = document["origin"].removeprefix(f"{tmp_path}/")
                name, _, place = origin.replace(" at token ", ":").partition(":")
                seen.add(name)
                if name == "d.npy":
                    assert tokens[int(place) :][: len(ids)].tolist() == ids.tolist()
                    assert tokenizer.eos_token_id not in ids[:-1]
                else:
                    text = tokenizer.decode(ids, skip_special_tokens=True).strip()
                    assert text in files[name][int(place) - 1]["text"]
    assert seen == {*files, "d.npy"}
    assert "It made no update: it is in train.skip_batches" in show(run, 3)
    assert "has logged steps 1 to 20" in refusal(run, 21)
    write(tmp_path / "web/a.jsonl", jsonl(texts("z", 59)))
    assert "a.jsonl of web has changed since that step" in refusal(run, 6)


def test_junk_ranks_first_under_the_weights_before_the_step_and_its_escape_codes_stay_text(
    assets, tmp_path, show, refusal
):
    records = [{"text": "the cat sees the dog"}] * 60
    records[45] = {"text": "\x1b[2Jzq\x9b7x"}
    data = {"data.train": write(tmp_path / "a\x1b.jsonl", jsonl(records)), "data.shuffle": False}
    changes = {"train.batch_size": 1, "train.max_steps": 14, "optim.lr": 0.02, "checkpoint.every": 5}
    run = settings_for(assets, "pretrain", tmp_path / "run", QUIET | data | changes | {"checkpoint.keep": 9})
    train_here("pretrain", run)
    step, rows = next((n, rows) for n in range(1, 15) if ":46" in str(rows := show(run, n, "--json")))
    weights = f"{run['output_dir']}/checkpoints/step_{(step - 1) // 5 * 5:06d}"
    ranked, text = show(run, step, "--loss", "--json"), show(run, step, "--loss")
    assert ranked[0]["origin"].endswith(".jsonl:46") and len(ranked) > 1
    assert f"under the weights of {weights}" in text and "[2Jzq\\x9b" in text
    assert all(each.isprintable() or each == "\n" for each in text + show(run, step))

    main(["export", weights, str(tmp_path / "then")])
    ends = [each["start"] for each in rows[0]["documents"][1:]]
    documents = zip(rows[0]["documents"], np.split(rows[0]["input_ids"], ends), strict=True)
    ids = torch.tensor(next(ids for each, ids in documents if each["origin"].endswith(":46")))[None]
    assert ranked[0]["loss"] == pytest.approx(
        load_plainly(tmp_path / "then")(ids, labels=ids).loss.item(), 1e-4
    )

    branch = run | {
        "output_dir": str(tmp_path / "branch"),
        "resume": f"{tmp_path}/run/checkpoints/step_000010",
    }
    train_here("pretrain", branch)
    assert show(branch, 12, "--json") == show(run, 12, "--json")
    assert "it branched from" in refusal(branch, 10)
    Path(run["output_dir"], "data_positions.jsonl").write_text('{"step": 1, "mine": true}\n')
    assert show(run, step, "--json") == rows
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert "has no record of that step's data" in refusal(run, 3)


def test_a_document_s_line_is_the_one_that_an_editor_shows(assets, tmp_path, show):
    """Each line of each file says which it is."""

    def lines(start, count, form):
        return "".join(form.format(f"<{n}> the cat sees") for n in range(start, start + count))

    def csv_rows(start):
        return "".join(f'"<{n}> the cat\r\n\r\nsees",x\r\n\r\n' for n in range(start, 200, 4))

    record = '{{"text": "{}"}}\r\n'
    files = {
        "a.jsonl": "\ufeff\r\n" + lines(2, 5, record) + "{broken\r\n \r\n" + lines(9, 90, record),
        "b.json": "[\n" + ",\n\n".join(f'{{"text":\n "<{n}> the"}}' for n in range(2, 200, 3)) + "]",
        "c.csv": "\ufefftext,id\r\n\r\n" + csv_rows(3),
        "d.txt": "".join(f"\r\n<{n}> the\r\ncat\r\n<end>\r\n" for n in range(2, 200, 4)),
        "e.txt": "\ufeff" + lines(1, 150, "{}\r\n"),
        "f.txt.gz": lines(1, 150, "{}\n"),
    }
    for name, text in files.items():
        write(tmp_path / name, (gzip.compress if name.endswith(".gz") else bytes)(text.encode()))
    sources = [{"path": str(tmp_path / name), "weight": 1} for name in files]
    sources[3]["separator"] = "<end>"
    changes = {"data.train": sources, "data.max_bad_rows": 1, "train.skip_batches": [[2, 12]]}
    run = settings_for(assets, "pretrain", tmp_path / "run", changes | {"train.max_steps": 12})
    train_here("pretrain", run | {"train.batch_size": 12})
    tokenizer, seen = load_tokenizer(str(assets / "llama")), set()
    for row in (row for step in (1, 6, 12) for row in show(run, step, "--json")):
        parts = np.split(row["input_ids"], [each["start"] for each in row["documents"][1:]])
        for document, ids in zip(row["documents"], parts, strict=True):
            name, line = Path(document["origin"]).name.split(":")
            text = tokenizer.decode(ids, skip_special_tokens=True).lstrip()
            if found := re.search(r"<(\d+)>", text):
                assert int(line) + text.count("\n", 0, found.start()) == int(found[1]), (name, text)
                seen.add(name)
    assert seen == set(files)
    shown = {each["origin"] for row in show(run, 12, "--json") for each in row["documents"]}
    assert set() < {each["origin"] for each in show(run, 12, "--loss", "--json")} <= shown


class Crashing(Pretrain):
    def train_global_batch(self, *_):
        raise UserError("a crash")


def test_steps_are_found_after_a_rollback_a_new_length_a_crash_and_a_move(
    assets, tmp_path, show, monkeypatch
):
    shutil.copytree(assets / "llama", tmp_path / "old/model")
    shutil.copy(assets / "text.jsonl", tmp_path / "old")
    monkeypatch.chdir(tmp_path / "old")
    changes = {"model.path": "model", "data.train": "text.jsonl", "train.max_steps": 18, "optim.lr": 0.01}
    run = settings_for(assets, "pretrain", "runs/a", changes | {"checkpoint.every": 6, "log.layers_every": 1})
    longer = run | {"new_data": "continue", "data.seq_len": 50, "train.stop_after": 16}
    crashing = longer | {"train.batch_size": 2, "train.stop_after": 17}
    megatrain.train(Damaged({12}), run | {"train.stop_after": 14})
    train_here("pretrain", longer)
    with pytest.raises(UserError, match="a crash"):
        megatrain.train(Crashing(), crashing)
    assert incidents(Path("runs/a"), "rollback") and not list(Path("runs/a").glob("kept_*"))
    assert [each["step"] for each in read_records(Path("runs/a/layers.jsonl"))] == list(range(1, 17))
    hashes = column("runs/a", "batch_hash")

    shutil.copytree("runs/a", tmp_path / "copy")
    monkeypatch.chdir(assets)  # It has a text.jsonl too.
    assert hash_of(show({"output_dir": str(tmp_path / "copy")}, 7, "--json")) == hashes[6]
    monkeypatch.chdir(tmp_path)
    Path("old").rename("new")
    moved = {"output_dir": str(tmp_path / "new/runs/a")}
    for step in (6, 13, 16):
        monkeypatch.chdir(tmp_path)
        assert hash_of(show(moved, step, "--json")) == hashes[step - 1]
    shutil.rmtree(tmp_path / "new/model")
    assert [len(row["input_ids"]) for row in show(moved, 17, "--json")] == [50, 50]


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_run_s_steps_are_found_from_its_checkpoint_or_from_the_start(tmp_path, show, release):
    folder = unpack_runs(tmp_path, release)
    for name in ("mix", "sft_lora"):
        run, hashes = folder / "runs" / name, column(folder / "unbroken" / name, "batch_hash")
        assert hash_of(show({"output_dir": str(run)}, 2, "--json")) == hashes[1]
        for file in ("metrics.jsonl", "status.json"):  # As if it had been killed just before its last save.
            shutil.copy(folder / "unbroken" / name / file, run)
        assert hash_of(show({"output_dir": str(run)}, 6, "--json")) == hashes[5]


def test_pairs_are_ranked_by_their_stage_s_loss_and_another_template_is_refused(
    assets, tmp_path, show, refusal
):
    shutil.copytree(assets / "llama", tmp_path / "model")
    changes = {"model.path": str(tmp_path / "model"), "lora.rank": 2, "checkpoint.every": 2, "optim.lr": 0.02}
    run = settings_for(assets, "dpo", tmp_path / "run", changes | {"train.max_steps": 3})
    train_here("dpo", run)
    losses = [each["loss"] for each in show(run, 3, "--loss", "--json")]
    assert losses == sorted(losses, reverse=True) and len(set(losses)) == 5
    assert np.mean(losses) == pytest.approx(column(run["output_dir"], "loss")[2], rel=1e-4)
    assert show(run, 3).count("--- rejected") == 5
    assert "no longer those that the run had" in refusal(run, 3, "--data.seq_len", "8")


COUNTING = """
from tests.learning.test_layers import Sequences

class Counting(Sequences):
    def encode(self, record):
        print("encoded")
        return super().encode(record)
"""


def test_a_late_step_of_a_custom_task_takes_no_more_records_than_an_early_one(
    tmp_path, show, refusal, capsys
):
    run = {"output_dir": str(tmp_path / "run"), "data.train": write(tmp_path / "a.jsonl", jsonl(["a"] * 500))}
    run |= {
        "data.shuffle": False,
        "train.batch_size": 2,
        "train.max_steps": 95,
        "train.skip_batches": [[2, 95]],
    }
    megatrain.train(Sequences(), run | {"device": "cpu", "log.tensorboard": False})
    assert "name it with --stage" in refusal(run, 1)
    stage = write(tmp_path / "counting.py", COUNTING) + ":Counting"
    for step in (4, 94):
        main(["data", "show", run["output_dir"], "--step", str(step), "--stage", stage])
        printed = capsys.readouterr()
        assert f"a.jsonl:{2 * step}\ntensor([97])" in printed.out
        assert 2 * 4 <= printed.err.count("encoded") <= 2 * 7
