import random
import threading
import time
from collections import Counter

import numpy as np
import pytest

from megatrain.config.data import DataConfig
from megatrain.config.durations import EPOCH
from megatrain.data.batch import Encoded, LoaderPlan
from megatrain.data.loaders import open_record_loader
from megatrain.data.records.documents import DocumentEncoder
from megatrain.data.stream import layout
from megatrain.io.storage import File
from tests.data.reading import END, jsonl, lane_documents, make_texts, plain_rows, rows_of, run, write
from tests.data.writers import WRITERS, source_of


def random_corpus(folder, generator, name):
    sizes = [generator.choice([1, 3, 30, 150]) for _ in range(generator.randint(1, 5))]
    files = [make_texts(size, generator.random(), tag=f"f{number}-") for number, size in enumerate(sizes)]
    return source_of(folder, name, *files), [text for file in files for text in file]


def run_in_pieces(settings, generator, **plan):
    """Stops at random, and goes on with other ranks, workers and queue."""
    steps = []
    while not (steps and steps[-1].last):
        data = DataConfig(**settings, workers=generator.randint(1, 3), queue_size=generator.randint(1, 5))
        where = {"position": steps[-1].position if steps else None, "first_step": len(steps) + 1}
        steps += run(data, ranks=generator.randint(1, 5), steps=generator.randint(1, 40), **where, **plan)
    return steps


def summary(steps):
    return [
        (step.indices, step.position, step.consumed, step.epoch, step.counts, step.fates) for step in steps
    ]


@pytest.mark.parametrize("case", range(2 * len(WRITERS)))
def test_every_token_appears_once_an_epoch_at_any_ranks_and_resume_points(tmp_path, small_windows, case):
    generator = random.Random(case)
    source, documents = random_corpus(tmp_path, generator, list(WRITERS)[case % len(WRITERS)])
    settings = {"train": source, "seq_len": generator.choice([50, 200]), "shuffle": generator.random() < 0.8}
    plan = {"batch": generator.choice([1, 3, 4, 8]), "epochs": generator.randint(1, 2), "seed": case}

    unbroken = run(DataConfig(**settings), **plan)
    broken = run_in_pieces(settings, generator, **plan)

    assert Counter(lane_documents(unbroken, plan["batch"])) == Counter(documents * plan["epochs"])
    assert sum((step.fates for step in unbroken), Counter()) == {"trained": len(documents) * plan["epochs"]}
    assert plain_rows(broken) == plain_rows(unbroken)
    assert summary(broken) == summary(unbroken)
    consumed = [step.consumed for step in unbroken]
    assert consumed == sorted(consumed) and consumed[-1] == plan["epochs"] * EPOCH
    assert unbroken[-1].rows and unbroken[-1].epoch == plan["epochs"]


@pytest.mark.parametrize("case", range(12))
def test_every_record_is_dealt_once_an_epoch_at_any_ranks_and_resume_points(tmp_path, small_windows, case):
    generator = random.Random(case)
    names = generator.sample([name for name in WRITERS if name != "ids.jsonl"], 2)
    (first, some), (second, others) = (random_corpus(tmp_path / n, generator, n) for n in names)
    settings = {"train": [first | {"repeat": 2}, second | {"weight": 3 if case % 2 else None}]}
    plan = {"batch": 7, "epochs": 2, "encode": lambda record: Encoded(record["text"], {"seen": 1})}

    unbroken = run(DataConfig(**settings), **plan)
    broken = run_in_pieces(settings, generator, **plan)

    assert Counter(rows_of(unbroken)) == Counter(4 * some + 2 * others)
    assert rows_of(broken) == rows_of(unbroken) and summary(broken) == summary(unbroken)
    assert sum((step.fates for step in unbroken), Counter()) == {"trained": len(rows_of(unbroken))}
    assert {len(step.rows) for step in unbroken[:-1]} <= {7}
    assert unbroken[-1].rows and unbroken[-1].consumed == 2 * EPOCH


@pytest.mark.parametrize("case", range(6))
def test_a_long_text_loses_no_byte_at_its_cuts(tmp_path, small_windows, case):
    generator = random.Random(case)
    text = ["\n", " ", ""][case % 3].join(t.replace("\n", "").replace(" ", "") for t in make_texts(400, case))
    line_end = "\r\n" if case == 3 else "\n"
    settings = {"train": write(tmp_path / "book.txt", text.replace("\n", line_end)), "seq_len": 60}

    unbroken = run(DataConfig(**settings), batch=4)
    broken = run_in_pieces(settings, generator, batch=4)

    assert Counter(t for ids, _ in plain_rows(unbroken) for t in ids) == Counter([*text.encode(), END])
    assert plain_rows(broken) == plain_rows(unbroken)


def test_changing_the_batch_size_neither_repeats_nor_drops_rows(tmp_path, small_windows):
    data = DataConfig(train=write(tmp_path / "a.jsonl", jsonl(make_texts(200))), seq_len=40)
    steady = run(data, batch=4, epochs=None, steps=30)
    ramp = run(data, batch=lambda step: [4, 1, 9, 6][step - 1], ranks=3, epochs=None, steps=4)
    resumed = run(data, batch=10, ranks=6, epochs=None, steps=10, position=ramp[-1].position, first_step=5)
    assert plain_rows(ramp + resumed) == plain_rows(steady)


def test_ranks_beyond_the_lanes_get_rows_too(tmp_path):
    data = DataConfig(train=write(tmp_path / "a.jsonl", jsonl(make_texts(50))), seq_len=20, lanes=2)
    [step] = run(data, batch=8, ranks=4, steps=1)
    assert [len(share.rows) for share in step.shares] == [2, 2, 2, 2]


@pytest.mark.parametrize("shuffle", [True, False])
def test_fewer_documents_than_lanes_still_fill_every_batch_of_an_endless_run(tmp_path, shuffle):
    data = DataConfig(train=write(tmp_path / "a.jsonl", jsonl(["one", "two"])), seq_len=16, shuffle=shuffle)
    steps = run(data, batch=7, ranks=2, epochs=None, steps=4)
    assert [len(row.input_ids) for row in rows_of(steps)] == [16] * 28


def test_a_finished_run_can_be_extended_by_an_epoch(tmp_path):
    documents = make_texts(40)
    data = DataConfig(train=write(tmp_path / "a.jsonl", jsonl(documents)), seq_len=30)
    more = run(data, epochs=2, position=run(data, epochs=1)[-1].position)
    assert sorted(lane_documents(more, 4)) == sorted(documents) and more[-1].consumed == 2 * EPOCH


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "a.jsonl.zst", "a.parquet", "a.csv", "array.json"])
def test_consumed_follows_the_share_of_tokens(tmp_path, monkeypatch, name):
    monkeypatch.setattr(layout, "WINDOW_BYTES", 1 << 18)
    generator = random.Random(0)
    documents = [generator.randbytes(150).hex() for _ in range(4000)]
    steps = run(DataConfig(train=source_of(tmp_path, name, documents), seq_len=4000), batch=8)
    tokens = np.cumsum([sum(len(row.input_ids) for row in step.rows) for step in steps])
    assert np.abs(np.array([step.consumed for step in steps]) / EPOCH - tokens / tokens[-1]).max() < 0.12


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "array.json", "a.parquet", "marked.txt", "book.txt"])
def test_resuming_late_neither_reads_nor_tokenizes_what_is_behind(tmp_path, monkeypatch, name):
    monkeypatch.setattr(layout, "WINDOW_BYTES", 1 << 16)
    monkeypatch.setattr(layout, "UNIT_BYTES", 1 << 15)
    generator = random.Random(0)
    documents = [generator.randbytes(2000).hex() for _ in range(2500)]
    if name == "book.txt":
        source = write(tmp_path / name, "\n".join(documents))
    else:
        source = source_of(tmp_path, name, documents)
    data = DataConfig(train=source, seq_len=1000, queue_size=1, workers=1)
    tokenized, read = [], []
    monkeypatch.setattr(
        DocumentEncoder,
        "_encode_texts",
        lambda _, texts: [tokenized.append(len(t)) or [1] * (len(t) // 50) for t in texts],
    )
    late = run(data, batch=2, steps=80)[-1]
    assert late.consumed > 0.7 * EPOCH
    real_read = File.read
    monkeypatch.setattr(File, "read", lambda *given: read.append(len(got := real_read(*given))) or got)

    def cost(position):
        tokenized.clear(), read.clear()
        run(data, batch=2, steps=1, position=position)
        return sum(tokenized), sum(read)

    (_, read_at_start), (tokenized_late, read_late) = cost(None), cost(late.position)
    assert tokenized_late < 1e6 and read_late < read_at_start + 3e6  # over 7 MB are behind


def test_each_epoch_and_seed_has_its_own_order(tmp_path):
    data = DataConfig(train=write(tmp_path / "a.jsonl", jsonl(make_texts(50))))
    orders = [rows_of(run(data, epochs=2, seed=seed, encode=lambda r: Encoded(r["text"]))) for seed in (0, 1)]
    assert len({tuple(order[start : start + 50]) for order in orders for start in (0, 50)}) == 4


@pytest.mark.parametrize("files", [1, 8])
def test_the_shuffle_breaks_up_a_corpus_sorted_by_topic(tmp_path, monkeypatch, files):
    monkeypatch.setattr(layout, "WINDOW_BYTES", 1 << 15)
    monkeypatch.setattr(layout, "UNIT_BYTES", 1 << 7)
    documents = [f"{topic}" * 40 for topic in range(8) for _ in range(1000)]
    size, name = len(documents) // files, "a.jsonl" if files == 1 else "a.json.gz"
    source = source_of(tmp_path, name, *(documents[i : i + size] for i in range(0, len(documents), size)))
    steps = run(DataConfig(train=source), batch=100, encode=lambda record: Encoded(record["text"][0]))
    assert max(Counter(step.rows).most_common(1)[0][1] for step in steps) <= 35


def test_ranks_get_about_equal_lengths_and_encode_only_their_share(tmp_path):
    data = DataConfig(train=write(tmp_path / "a.jsonl", jsonl(make_texts(64, longest=80))))
    encoded = []
    [step] = run(
        data, batch=64, ranks=4, encode=lambda r: Encoded(encoded.append(r) or len(r["text"].encode()))
    )
    loads = [sum(share.rows) for share in step.shares]
    assert max(loads) < 1.05 * min(loads) and len(encoded) == 64


def test_the_queue_is_bounded_and_closing_ends_the_threads(tmp_path):
    data = DataConfig(train=write(tmp_path / "a.jsonl", jsonl(make_texts(100))), queue_size=3)
    before, encoded = set(threading.enumerate()), threading.Semaphore(0)
    loader = open_record_loader(
        data, lambda record: Encoded(encoded.release()), LoaderPlan(0, lambda step: 1)
    )
    assert all(encoded.acquire(timeout=30) for _ in range(4))  # three queued and one in hand
    time.sleep(0.1)
    assert not encoded.acquire(blocking=False)
    started = set(threading.enumerate()) - before
    loader.close()
    for thread in started:
        thread.join(30)
    assert not any(thread.is_alive() for thread in started)


def test_batches_past_the_end_are_empty_and_last(tmp_path):
    data = DataConfig(train=write(tmp_path / "a.jsonl", jsonl(["a", "b"])))
    loader = open_record_loader(data, Encoded, LoaderPlan(0, lambda step: 2, epochs=1))
    assert [(len(batch.rows), batch.last) for batch in (next(loader), next(loader))] == [(2, True), (0, True)]
    loader.close()
