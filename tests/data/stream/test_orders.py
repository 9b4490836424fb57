"""Each order's batches are pinned, and the newest keeps the lanes level and a rank's work small."""

import gzip
import hashlib
import io
import random
from collections import Counter

import pyarrow.parquet
import pytest

from megatrain.config.data import DataConfig
from megatrain.data import catalog
from megatrain.data.batch import Encoded, LoaderPlan
from megatrain.data.formats import text_file
from megatrain.data.formats.json_file import JsonFile
from megatrain.data.loaders import eval_sets, open_packed_loader, open_record_loader
from megatrain.data.records.documents import DocumentEncoder
from megatrain.data.stream import layout
from tests.data.reading import END, byte_tokenizer, jsonl, make_texts, plain_rows, rows_of, run, write
from tests.data.writers import source_of


def digest_of_batches(folder, **how):
    write(folder / "web/a.jsonl", jsonl(make_texts(300, 1)))
    write(folder / "web/b.jsonl", jsonl(make_texts(4, 2, longest=400)))
    write(folder / "book.txt", "\n".join(make_texts(99, 3)))
    for number in range(6):
        write(folder / f"many/{number}.jsonl", jsonl(make_texts(3, number)))
    web, book, many = (str(folder / name) for name in ("web", "book.txt", "many"))
    mixes = [web, [web, book, many], [{"path": web, "weight": 3}, {"path": book, "weight": {2: 1}}]]
    digest = hashlib.sha256()
    for mix, shuffle in [*((mix, True) for mix in mixes), (mixes[1], False)]:
        data = DataConfig(train=mix, seq_len=128, shuffle=shuffle)
        for steps in (
            run(data, batch=12, ranks=1, epochs=2, **how),
            run(data, batch=50, encode=lambda record: Encoded(record["text"]), **how),
        ):
            rows = rows_of(steps) if isinstance(steps[0].rows[0], str) else plain_rows(steps)
            digest.update(repr([rows, [(step.consumed, step.epoch) for step in steps]]).encode())
    return digest.hexdigest()[:16]


@pytest.mark.parametrize(
    ("order", "digest"), [(1, "300793b76fef91ef"), (2, "16cb6af84c2cdb9c"), (3, "9fbe51c63dfc7373")]
)
def test_an_order_never_changes(tmp_path, small_windows, order, digest):
    assert digest_of_batches(tmp_path, order=order) == digest


def words(generator, size):
    return generator.randbytes(size // 3).hex(" ")


@pytest.mark.parametrize("name", ["equal books", "two books", "archives", "token ids"])
def test_long_documents_leave_no_lane_idle_and_lose_no_token(tmp_path, monkeypatch, name):
    monkeypatch.setattr(layout, "WINDOW_BYTES", 1 << 17)
    monkeypatch.setattr(layout, "BYTES_PER_TOKEN", 1)
    generator = random.Random(0)
    sizes = [3000] * 100 if name == "equal books" else [60] * 3000 + [50_000] * 2
    texts = [words(generator, size) for size in generator.sample(sizes, len(sizes))]
    if name == "archives":
        for number in range(20):
            write(tmp_path / f"{number}.jsonl.gz", gzip.compress(jsonl(texts[number::20]), 0))
    else:
        records = [{"input_ids": list(text.encode())} for text in texts] if name == "token ids" else texts
        write(tmp_path / "a.jsonl", jsonl(records))
    data = DataConfig(train=str(tmp_path), seq_len=128)
    steps = run(data, batch=32)
    resumed = run(data, batch=32, ranks=5, position=steps[20].position, first_step=22)
    expected = Counter(token for text in texts for token in [*text.encode(), END])
    assert Counter(token for ids, _ in plain_rows(steps) for token in ids) == expected
    assert len(steps) <= 1.1 * expected.total() / (32 * 128) and len(
        run(data, batch=32, order=1)
    ) > 1.2 * len(steps)
    assert plain_rows(resumed) == plain_rows(steps[21:])


def test_a_lone_lane_gets_a_huge_record_whole_but_tokenizes_it_in_pieces(tmp_path, monkeypatch):
    text, lengths, real = "\n".join(make_texts(9000)), [], DocumentEncoder._encode_texts
    monkeypatch.setattr(
        DocumentEncoder, "_encode_texts", lambda self, t: lengths.extend(map(len, t)) or real(self, t)
    )
    data = DataConfig(train=write(tmp_path / "a.jsonl", jsonl([text])), seq_len=5000, shuffle=False)
    rows = plain_rows(run(data, batch=1))
    assert [token for ids, _ in rows for token in ids] == [*text.encode(), END] and max(lengths) < len(
        text
    ) / 2
    assert all(positions == list(range(len(positions))) for _, positions in rows)


def test_a_record_that_is_long_for_its_other_fields_stays_whole_and_is_counted_once(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl([{"text": "short", "page": "x" * 9000}, {"other": "y" * 9000}]))
    steps = run(DataConfig(train=path, seq_len=20, max_bad_rows=1))
    assert [ids for ids, _ in plain_rows(steps)] == [[*b"short", END]]
    assert (
        sum(len(step.bad_rows) for step in steps)
        == sum(step.counts["note/unused/page"] for step in steps)
        == 1
    )


def first_batches(loader, count):
    try:
        return [next(loader) for _ in range(count)]
    finally:
        loader.close()


@pytest.mark.parametrize("ranks", [64, 63])
def test_a_rank_of_a_large_cluster_opens_few_of_the_shards(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(layout, "WINDOW_BYTES", 1 << 16)
    for number in range(32):
        write(tmp_path / f"{number}.jsonl.gz", gzip.compress(jsonl(make_texts(400, number))))
    data, opened, real = DataConfig(train=str(tmp_path), seq_len=8, queue_size=1), set(), JsonFile.read
    loader = open_packed_loader(data, byte_tokenizer(), LoaderPlan(0, lambda _: 1024, 17, ranks))
    monkeypatch.setattr(JsonFile, "read", lambda self, *given: opened.add(self.name) or real(self, *given))
    assert [len(batch.rows) for batch in first_batches(loader, 2)] == [16, 16] and len(opened) <= 5


def test_a_rank_parses_only_its_own_records(tmp_path, monkeypatch):
    data, parsed, real = (
        DataConfig(train=write(tmp_path / "a.jsonl", jsonl(make_texts(64)))),
        [],
        JsonFile.parse,
    )
    monkeypatch.setattr(JsonFile, "parse", lambda self, item: parsed.append(item) or real(self, item))
    (batch,) = first_batches(
        open_record_loader(data, Encoded, LoaderPlan(0, lambda _: 64, 3, 16, epochs=1)), 1
    )
    assert len(parsed) == len(batch.rows) < 8


def test_a_rank_tokenizes_its_share_of_a_large_evaluation_set(tmp_path, monkeypatch):
    texts, lengths, real = make_texts(2000), [], DocumentEncoder._encode_texts
    data = eval_sets(DataConfig(eval=write(tmp_path / "a.jsonl", jsonl(texts)), seq_len=16))[""]
    rows = [sorted(plain_rows(run(data, batch=batch, ranks=ranks))) for batch, ranks in ((500, 1), (64, 3))]
    assert rows[0] == rows[1] and sum(len(ids) for ids, _ in rows[0]) == sum(
        len(t.encode()) + 1 for t in texts
    )
    monkeypatch.setattr(
        DocumentEncoder, "_encode_texts", lambda self, t: lengths.extend(map(len, t)) or real(self, t)
    )
    loader = open_packed_loader(data, byte_tokenizer(), LoaderPlan(0, lambda _: 10**5, 1, 16, epochs=1))
    assert first_batches(loader, 1)[0].last and sum(lengths) < sum(map(len, texts)) / 10


def test_a_skipped_row_deep_in_a_file_is_named_by_its_byte_rather_than_by_reading_again(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(layout, "WINDOW_BYTES", 1 << 20)
    good = jsonl(["x" * 2000]) * 3000
    data = DataConfig(train=write(tmp_path / "a.jsonl", good + b"{oops\n"), max_bad_rows=1)
    steps = run(data, batch=4000, encode=Encoded)
    assert [bad.origin for step in steps for bad in step.bad_rows] == [f"{data.train} at byte {len(good)}"]


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.json.gz", "a.jsonl.zst", "a.csv", "array.json", "one.parquet"]
)
@pytest.mark.parametrize("how", [{}, {"encode": lambda record: Encoded(record["text"])}])
def test_one_large_sorted_file_is_shuffled_from_the_first_batch_on(tmp_path, monkeypatch, name, how):
    monkeypatch.setattr(layout, "WINDOW_BYTES", 1 << 15)
    monkeypatch.setattr(layout, "UNIT_BYTES", 1 << 7)
    documents = [topic * 63 for topic in "abcd" for _ in range(1000)]
    if name == "one.parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": documents}), source := str(tmp_path / name))
    else:
        source = source_of(tmp_path, name, documents)
    rows = rows_of(run(DataConfig(train=source, seq_len=64), batch=4, steps=50, **how))
    topics = Counter(row[0] if how else row.input_ids[0] for row in rows)
    assert len(topics) == 4 and min(topics.values()) > 25


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_sorted_file_of_records_so_short_that_they_outlast_the_buffer_is_shuffled(
    tmp_path, monkeypatch, name
):
    monkeypatch.setattr(layout, "WINDOW_BYTES", 1 << 16)
    monkeypatch.setattr(layout, "UNIT_BYTES", 1 << 8)
    source = source_of(tmp_path, name, [topic * 2 for topic in "abcd" for _ in range(500)])
    [step] = run(DataConfig(train=source), batch=200, steps=1, encode=lambda record: Encoded(record["text"]))
    assert min(step.rows.count(topic * 2) for topic in "abcd") > 25


def test_an_archive_too_large_to_copy_is_warned_of(tmp_path, small_windows, monkeypatch, caplog):
    monkeypatch.setattr(catalog, "MOST_COPIED_BYTES", 99)
    run(DataConfig(train=source_of(tmp_path, "a.json.gz", make_texts(400))), steps=1)
    assert "too large to copy" in caplog.text


def test_a_mix_of_archives_does_not_follow_how_far_python_reads_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "WINDOW_BYTES", 1 << 17)
    monkeypatch.setattr(catalog, "MOST_COPIED_BYTES", 0)
    generator = random.Random(0)
    texts = [[words(generator, 900) for _ in range(count)] for count in (300, 500)]
    data = DataConfig(train=[source_of(tmp_path / str(i), "a.json.gz", t) for i, t in enumerate(texts)])

    def orders():
        return [rows_of(run(data, batch=400, encode=Encoded, order=order)) for order in (2, 3)]

    before = orders()
    monkeypatch.setattr(io, "DEFAULT_BUFFER_SIZE", 1 << 16)  # What gzip reads at once, up to Python 3.11.
    monkeypatch.setattr(gzip, "READ_BUFFER_SIZE", 1 << 16, raising=False)
    assert [old == new for old, new in zip(before, orders(), strict=True)] == [False, True]


def test_a_text_file_over_the_limit_for_a_record_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_RECORD_BYTES", 1000)
    data = DataConfig(train=write(tmp_path / "corpus.txt", "\n".join(make_texts(99))), seq_len=16)
    assert len(rows_of(run(data, steps=2))) == 8
