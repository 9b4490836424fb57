"""A run keeps its place when its sources, files or weights change."""

import itertools
import json
import random
from collections import Counter

import pytest
import zstandard

from megatrain.config.data import DataConfig
from megatrain.data.batch import Encoded
from megatrain.data.catalog import Catalog, Cataloguer
from megatrain.data.fingerprint import fingerprint
from megatrain.data.older import catalog_of_order_1
from megatrain.data.revision import Past, revise
from megatrain.data.sources.source import open_sources
from megatrain.data.stream import layout
from megatrain.errors import UserError
from tests.data.reading import jsonl, plain_rows, rows_of, run, write

RECORDS = {"encode": lambda record: Encoded(record["text"])}


def documents(tag, count):
    generator = random.Random(tag)
    return [f"{tag}{generator.randbytes(8).hex()[: 15 - len(tag)]}" for _ in range(count)]


def cataloguer(data, order=3):
    return Cataloguer(data, open_sources(data, packed=True), order)


class Stream:
    """Each document fills a row, so both loaders tell which were read."""

    def __init__(self, sources, how, order=3):
        self.how, self.order, self.steps, self.position = how, order, [], None
        self.data = DataConfig(train=sources, seq_len=16)
        self.catalog = cataloguer(self.data, order).catalog()

    def read(self, steps=None, **plan):
        plan |= {"position": self.position, "first_step": len(self.steps) + 1, "catalog": self.catalog}
        self.steps += run(self.data, steps=steps, ranks=2, **self.how, **plan)
        self.position = self.steps[-1].position
        return self

    def change(self, sources):
        self.data, past = DataConfig(train=sources, seq_len=16), self.steps[-1]
        now = cataloguer(self.data, self.order)
        revision = revise(self.catalog, Past(self.position, len(self.steps), past.consumed, 0), now)
        self.catalog = Catalog.from_json(json.loads(json.dumps(revision.catalog.as_json())))
        self.position = self.position | {"skips": revision.skips}
        return revision

    def seen(self, first_step=0):
        rows = rows_of(self.steps[first_step:])
        return Counter(rows if self.how else (bytes(row.input_ids[:-1].tolist()).decode() for row in rows))


def corpus(folder, **counts):
    texts = {tag: documents(tag, count) for tag, count in counts.items()}
    for tag in texts:
        write(folder / f"{tag}.jsonl", jsonl(texts[tag]))
    return texts


@pytest.fixture(params=["one window", "many windows"])
def windows(request):
    if request.param == "many windows":
        request.getfixturevalue("small_windows")


@pytest.mark.parametrize("how", [{}, RECORDS])
@pytest.mark.parametrize("order", [1, 3])
def test_added_files_lines_and_sources_are_read_once_beside_the_rest(tmp_path, windows, how, order):
    texts = corpus(tmp_path / "web/2023", a=200, b=200)
    stream = Stream(f"{tmp_path}/web/2023/*.jsonl", how, order).read(40)
    texts |= corpus(tmp_path / "web/2024", c=100) | corpus(tmp_path / "code", d=80)
    sources = [str(tmp_path / "code"), f"{tmp_path}/web/**/*.jsonl"]
    for tag in ("x", "y"):
        texts[tag] = documents(tag, 30)
        with (tmp_path / "web/2023/a.jsonl").open("ab") as file:
            file.write(jsonl(texts[tag]))
        revision = stream.change(sources)
        assert not revision.costs and "a.jsonl has changed" in str(revision.others + revision.harmless)
        stream.read(10)
    assert {text[0] for text in stream.seen(40)} >= set("cd") and sum(
        t[0] in "ab" for t in stream.seen(40)
    ) > 20
    assert stream.read().seen() == Counter(text for each in texts.values() for text in each)
    assert stream.read(epochs=2).seen() == Counter(2 * [text for each in texts.values() for text in each])


@pytest.mark.parametrize("how", [{}, RECORDS])
@pytest.mark.parametrize("order", [1, 3])
def test_after_a_file_is_removed_nothing_is_read_twice(tmp_path, windows, how, order):
    texts = corpus(tmp_path, a=600, b=600, c=600)
    stream = Stream(str(tmp_path), how, order).read(150)
    (tmp_path / "b.jsonl").unlink()
    revision = stream.change(str(tmp_path))
    seen = stream.read(1).read().seen()
    assert max(seen.values()) == 1 and not set(texts["b"]) & set(stream.seen(150))
    missed = set(texts["a"] + texts["c"]) - set(seen)
    assert "b.jsonl is gone" in revision.others[0] and bool(missed) <= bool(revision.costs)
    assert order == 1 or len(missed) <= (0 if how else 120)


@pytest.mark.parametrize("order", [1, 2])
def test_a_cut_archive_that_is_fetched_again_goes_on_without_a_flag(tmp_path, monkeypatch, order):
    monkeypatch.setattr(layout, "WINDOW_BYTES", 1 << 17)
    texts = {tag: documents(tag, 12_000) for tag in "ab"}
    archives = {tag: zstandard.compress(jsonl(texts[tag])) for tag in texts}
    write(tmp_path / "a.jsonl.zst", archives["a"])
    write(tmp_path / "b.jsonl.zst", archives["b"][:-30_000])
    stream = Stream(str(tmp_path), RECORDS, order)
    before = fingerprint(stream.data)
    with pytest.raises(UserError, match="fetch it again"):
        while True:
            stream.read(1, batch=2000)
    write(tmp_path / "b.jsonl.zst", archives["b"])
    if order == 1:
        stream.catalog = catalog_of_order_1(before, cataloguer(stream.data, 1))
    revision = stream.change(str(tmp_path))
    assert "b.jsonl.zst" in revision.harmless[0] and not revision.others
    assert stream.read(batch=2000).seen() == Counter(texts["a"] + texts["b"])


def test_a_change_is_harmless_only_in_files_not_yet_opened_and_is_named_among_many(tmp_path, small_windows):
    texts = corpus(tmp_path, **{f"f{number:03d}": 10 for number in range(300)})
    stream = Stream(str(tmp_path), RECORDS).read(5)
    unbroken = Stream(str(tmp_path), RECORDS).read()
    early, late = (unbroken.steps[index].rows[0][:4] for index in (0, -1))
    texts[late] = documents("new", 12)
    write(tmp_path / f"{late}.jsonl", jsonl(texts[late]))
    revision = stream.change(str(tmp_path))
    assert f"{late}.jsonl has changed" in revision.harmless[0] and not revision.others
    assert stream.read().seen() == Counter(text for each in texts.values() for text in each)
    write(tmp_path / f"{early}.jsonl", jsonl(["other"]))
    revision = stream.change(str(tmp_path))
    assert f"{early}.jsonl has changed" in revision.others[0] and "from its start" in revision.costs[0]


def test_an_edit_that_keeps_the_size_is_noticed_between_the_samples(tmp_path, monkeypatch):
    monkeypatch.setattr("megatrain.data.fingerprint._SAMPLED_BYTES", 3000)
    texts = corpus(tmp_path, a=2000)["a"]
    stream = Stream(str(tmp_path), RECORDS).read(5)
    before = fingerprint(stream.data)
    write(tmp_path / "a.jsonl", jsonl([*texts[:500], texts[0], *texts[501:]]))
    assert fingerprint(stream.data) != before
    assert "a.jsonl has changed: same size" in stream.change(str(tmp_path)).others[0]


def test_an_earlier_order_goes_on_without_the_files_that_it_passed_over(tmp_path):
    texts = corpus(tmp_path, a=100)
    stream = Stream(str(tmp_path), RECORDS, order=2).read(5)
    corpus(tmp_path, _b=50)
    assert not stream.change(str(tmp_path)).others
    assert stream.read().seen() == Counter(texts["a"])


def test_weights_and_sources_for_later_steps_give_the_batches_of_a_run_that_had_them_all_along(tmp_path):
    corpus(tmp_path, a=300, b=300, c=300)
    a, b, c = ({"path": str(tmp_path / f"{tag}.jsonl")} for tag in "abc")
    later = [a | {"weight": {1: 6, 9: 1}}, b | {"weight": 2}, c | {"weight": {7: 5}}]
    stream = Stream([a | {"weight": 3}, b | {"weight": 1}], {}).read(5)
    assert not stream.change(later).others
    assert plain_rows(stream.read(15).steps) == plain_rows(Stream(later, {}).read(20).steps)
    assert "weight of b.jsonl: 2.0 -> 3.0" in stream.change([later[0], b | {"weight": 3}, later[2]]).others


def test_a_source_that_leaves_and_comes_back_has_kept_its_place(tmp_path):
    texts = corpus(tmp_path, a=100, b=100)
    both = [str(tmp_path / f"{tag}.jsonl") for tag in "ab"]
    stream = Stream(both, {}).read(10)
    assert "is gone" in stream.change(both[1:]).others[0]
    assert {text[0] for text in stream.read(5).seen(10)} == {"b"}
    stream.change(both[::-1])
    assert stream.read().seen() == Counter(texts["a"] + texts["b"])


@pytest.mark.parametrize("how", [{}, RECORDS])
def test_a_source_that_leaves_takes_no_file_of_another_whose_shards_are_named_alike(
    tmp_path, small_windows, how
):
    texts = {(tag, shard): documents(f"{tag}{shard:02d}", 10) for tag in "ab" for shard in range(60)}
    for (tag, shard), each in texts.items():
        write(tmp_path / tag / f"{shard}.jsonl", jsonl(each))
    both = [str(tmp_path / tag) for tag in "ab"]
    stream = Stream(both, how).read(40)
    revision = stream.change(both[1:])
    assert len(revision.others) == 1 and "is gone" in revision.others[0]
    assert not revision.harmless and not revision.costs
    assert not stream.read(40).change(both).costs
    assert stream.read().seen() == Counter(text for each in texts.values() for text in each)


@pytest.mark.parametrize("how", [{}, RECORDS])
def test_a_source_that_has_ended_its_epoch_early_still_reads_what_it_gains(tmp_path, how):
    texts = corpus(tmp_path / "small", a=8) | corpus(tmp_path / "large", b=100)
    both = [{"path": str(tmp_path / name), "weight": 1} for name in ("small", "large")]
    stream = Stream(both, how).read(15)
    texts |= corpus(tmp_path / "small", c=20)
    stream.change(both)
    assert stream.read().seen() == Counter(text for each in texts.values() for text in each)


def test_a_file_that_comes_back_or_moves_to_a_source_of_its_own_is_said_to_be_read_again(tmp_path):
    corpus(tmp_path, a=100, b=100, c=100)
    stream, content = Stream(str(tmp_path), RECORDS).read(10), (tmp_path / "c.jsonl").read_bytes()
    (tmp_path / "c.jsonl").unlink()
    assert not stream.change(str(tmp_path)).costs
    write(tmp_path / "c.jsonl", content)
    assert "had before: c.jsonl" in stream.read(1).change(str(tmp_path)).costs[0]
    assert (
        "had before: b.jsonl"
        in stream.read(1).change([f"{tmp_path}/[ac].jsonl", f"{tmp_path}/b.jsonl"]).costs[0]
    )


@pytest.mark.parametrize("seed", [43, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(43))])
def test_random_changes_repeat_no_record_and_lose_none_unless_they_say_so(tmp_path, small_windows, seed):
    generator, files, tags = random.Random(seed), {}, (f"t{number}_" for number in itertools.count())

    def extend(path):
        files[path] = files.get(path, []) + documents(next(tags), generator.choice([3, 40, 150]))
        write(path, jsonl(files[path]))

    def sources():
        weights = {"weight": generator.randint(1, 3)} if is_weighted else {}
        return [{"path": str(folder)} | weights for folder in generator.sample(folders, len(folders))]

    folders, is_weighted = [tmp_path / name for name in "ab"], generator.random() < 0.3
    for folder, shard in itertools.product(folders, range(generator.choice([4, 20]))):
        extend(folder / f"{shard}.jsonl")
    stream, costs = Stream(sources(), generator.choice([{}, RECORDS])), []
    batch = generator.choice([4, 16, 64])
    for number in range(5):
        if stream.read(generator.randint(1, 128 // batch), batch=batch).steps[-1].last:
            break
        change, path = generator.choice(["append", "add", "remove", "source"]), generator.choice(list(files))
        if change == "source":
            folders.append(tmp_path / f"new{number}")
            extend(folders[-1] / path.name)
        elif change != "remove":
            extend(path if change == "append" else path.with_stem(f"more{number}"))
        elif len(list(path.parent.iterdir())) > 1:
            path.unlink()
            del files[path]
        costs += stream.change(sources()).costs
    seen = stream.read(batch=batch).seen()
    assert max(seen.values()) == 1
    assert costs or not {text for each in files.values() for text in each} - seen.keys()


@pytest.mark.parametrize(("order", "goes_on"), [(2, True), (3, False)])
def test_an_older_run_goes_on_when_the_encoding_that_it_guessed_is_named(tmp_path, order, goes_on):
    texts = documents("a", 40)
    path = write(tmp_path / "a.jsonl", jsonl(texts).decode().encode("utf-16-le"))
    stream = Stream(path, RECORDS, order).read(2)
    assert (not stream.change({"path": path, "encoding": "utf-16-le"}).others) == goes_on
    assert (stream.read().seen() == Counter(texts)) == goes_on
