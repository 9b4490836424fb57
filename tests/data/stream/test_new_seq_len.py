"""A run keeps its place when `data.seq_len` changes. No two tokens of the corpus are the same."""

import functools
import gzip
import json
import random
from collections import Counter

import numpy as np
import pytest

from megatrain.config.data import DataConfig
from megatrain.data.batch import Encoded
from megatrain.data.catalog import Catalog, Cataloguer
from megatrain.data.evaluation_sets import eval_sets
from megatrain.data.revision import Past, revise
from megatrain.data.sources.source import open_sources
from megatrain.data.stream import layout
from tests.data.reading import byte_tokenizer, jsonl, rows_of, run, write

TOKENS, FIRST = 20_000, 0x4E00
END = TOKENS + 1


@functools.cache
def tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE({chr(FIRST + each): each for each in range(TOKENS)} | {"\n": TOKENS}, []))
    backend.add_special_tokens(["</s>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def text(ids):
    return "".join(chr(FIRST + each) for each in ids)


def documents(ids, seed):
    generator, found = random.Random(seed), []
    while ids:
        length = generator.choice([3, 9, 20, 50, 700])
        found.append(text(ids[:length]))
        ids = ids[length:]
    return found


def corpus(folder):
    """Five sources, and the number of their documents' ends."""
    parts = [range(start, start + TOKENS // 5) for start in range(0, TOKENS, TOKENS // 5)]
    lines, archived = documents(parts[0], 0), documents(parts[1], 1)
    np.save(folder / "ids.npy", np.array(parts[2], np.uint16))
    given = [{"input_ids": [ord(each) - FIRST for each in one]} for one in documents(parts[4], 2)]
    paths = [
        write(folder / "lines.jsonl", jsonl(lines)),
        write(folder / "archived.jsonl.gz", gzip.compress(jsonl(archived))),
        str(folder / "ids.npy"),
        write(folder / "book.txt", text(parts[3])),
        write(folder / "given.jsonl", jsonl(given)),
    ]
    return paths, len(lines) + len(archived) + 1 + len(given)


class Stream:
    def __init__(self, order, seq_len, how=None, **settings):
        self.first = self.data = DataConfig(seq_len=seq_len, **settings)
        self.order, self.steps, self.how = order, [], how or {"tokenizer": tokenizer()}
        self.catalog = self.cataloguer().catalog()

    def cataloguer(self):
        return Cataloguer(self.first, open_sources(self.first, packed=True), self.order)

    def read(self, steps=None, **plan):
        position = self.steps[-1].position if self.steps else None
        plan |= {"position": position, "first_step": len(self.steps) + 1, "catalog": self.catalog}
        self.steps += (new := run(self.data, steps=steps, **self.how, **plan))
        return rows_of(new)

    def change(self, seq_len, **settings):
        self.first, last = self.first.model_copy(update=settings), self.steps[-1]
        past = Past(last.position, len(self.steps), last.consumed, 0)
        revision = revise(self.catalog, past, self.cataloguer(), (self.data.seq_len, seq_len))
        assert not revision.costs and revision.catalog.is_revised == bool(settings)
        self.catalog = Catalog.from_json(json.loads(json.dumps(revision.catalog.as_json())))
        self.data = self.first.model_copy(update={"seq_len": seq_len})


def counted(rows):
    return Counter(np.concatenate([row.input_ids for row in rows]).tolist())


@pytest.mark.parametrize(
    ("order", "lengths", "settings", "has_many_windows"),
    [
        (3, (8, 64, 16), {}, True),
        (3, (64, 8, 128), {}, False),
        (3, (32, 5, 100), {"lanes": 64}, True),
        (3, (8, 128, 4), {"shuffle": False}, True),
        (3, (8, 64, 256), {"weighted": True}, True),
        (2, (8, 64, 16), {}, True),
        (1, (16, 128, 8), {}, True),
    ],
)
def test_every_token_is_read_once_an_epoch(tmp_path, request, order, lengths, settings, has_many_windows):
    if has_many_windows:
        request.getfixturevalue("small_windows")
    (paths, ends), settings = corpus(tmp_path), dict(settings)
    if settings.pop("weighted", False):
        paths = [{"path": path, "weight": 1 + index} for index, path in enumerate(paths)]
    stream = Stream(order, lengths[0], train=paths, **settings)
    stream.read(4000 // lengths[0] // 4, ranks=2, epochs=2)
    for seq_len, ranks, batch in zip(lengths[1:], (3, 1), (2, 5), strict=True):
        stream.change(seq_len)
        rows = stream.read(4000 // seq_len // batch, ranks=ranks, batch=batch, epochs=2)
        assert {len(row.input_ids) for row in rows} == {seq_len}
    stream.read(ranks=2, batch=16, epochs=2)
    assert counted(rows_of(stream.steps)) == dict.fromkeys(range(TOKENS), 2) | {END: 2 * ends}
    assert stream.steps[-1].consumed == pytest.approx(2 * 10**12, rel=1e-9)


def test_a_source_may_join_as_the_length_changes(tmp_path, small_windows):
    paths, ends = corpus(tmp_path)
    stream = Stream(3, 8, train=paths[:2])
    stream.read(60)
    stream.change(64, train=paths)
    stream.read(ranks=2)
    assert counted(rows_of(stream.steps)) == dict.fromkeys(range(TOKENS), 1) | {END: ends}


@pytest.mark.parametrize("name", ["book.jsonl", "book.txt", "book.npy"])
def test_long_documents_fill_the_longer_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(layout, "UNSHUFFLED_WINDOW_BYTES", 16 << 10)
    np.save(tmp_path / "book.npy", np.arange(TOKENS, dtype=np.uint16))
    write(tmp_path / "book.txt", text(range(TOKENS)))
    write(tmp_path / "book.jsonl", jsonl([text(range(TOKENS))]))
    stream = Stream(3, 8, train=str(tmp_path / name))
    stream.read(2, epochs=2)
    stream.change(1024)
    rows = stream.read(epochs=2)
    later = rows[len(rows) * 2 // 3 :]
    starts = sum(int((np.diff(row.input_ids) != 1).sum()) for row in later)
    assert starts <= len(later), "rows that are cut for the first length have a start every few tokens"


def ascii_book(folder, name):
    """Numbered lines of 8 bytes, or the same bytes as ids."""
    book = "".join(f"{each:07}\n" for each in range(1 << 15)).encode()
    np.save(folder / "book.npy", np.frombuffer(book, np.uint8).astype(np.uint16))
    write(folder / "book.txt", book)
    write(folder / "book.txt.gz", gzip.compress(book))
    return str(folder / name)


@pytest.mark.parametrize("name", ["book.txt", "book.txt.gz", "book.npy"])
def test_a_large_file_with_held_out_pieces_gives_long_unbroken_documents(tmp_path, monkeypatch, name):
    monkeypatch.setattr(layout, "WINDOW_BYTES", 128 << 10)
    monkeypatch.setattr(layout, "UNIT_BYTES", 32 << 10)
    stream = Stream(3, 64, {"tokenizer": byte_tokenizer()}, train=ascii_book(tmp_path, name), held_out=0.05)
    assert stream.catalog.file_sets[0].entries[0].is_copied == name.endswith("gz")
    stream.read(2, epochs=2)
    stream.change(4096)
    rows = stream.read(ranks=2, epochs=2)
    found = [
        each.astype(np.uint8).tobytes()
        for row in rows
        for each in np.split(row.input_ids, np.flatnonzero(row.position_ids == 0)[1:])
    ]
    book = (tmp_path / "book.txt").read_bytes()
    assert all(each[:-1] in book for each in found), "a document goes on across a held-out piece"
    assert sum(len(each) for each in found if len(each) > 1100) > len(book) / 2


def test_copies_of_evaluation_data_stay_out(tmp_path):
    book, longer = (write(tmp_path / f"{count}.txt", text(range(count))) for count in (4000, 8000))
    stream = Stream(3, 8, train=[book, longer], eval=book)
    before = stream.read(1, epochs=2)
    stream.change(1024)
    found = counted(before + stream.read(epochs=2))
    assert min(found) > 3000 and found[4000] == 2


def test_the_same_pieces_stay_held_out(tmp_path, small_windows):
    stream = Stream(3, 8, train=corpus(tmp_path)[0], held_out=0.2)
    stream.read(50)
    stream.change(128)
    stream.read()
    held_out = eval_sets(stream.data)[""].model_copy(update={"first_seq_len": stream.catalog.first_seq_len})
    evaluated = counted(rows_of(run(held_out, tokenizer=tokenizer())))
    both = counted(rows_of(stream.steps)) + evaluated
    assert len(evaluated) > 1000 and {both[each] for each in range(TOKENS)} == {1}


def test_whole_records_come_in_the_order_that_they_would_have_had(tmp_path, small_windows):
    changed, unbroken = (
        Stream(3, 8, {"encode": lambda record: Encoded(record["text"])}, train=corpus(tmp_path)[0][:2])
        for _ in range(2)
    )
    rows = changed.read(3)
    changed.change(64)
    assert rows + changed.read(ranks=3) == unbroken.read()
