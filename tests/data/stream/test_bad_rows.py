import pytest

from megatrain.config.data import DataConfig
from megatrain.data.batch import BadRecord, Encoded, LoaderPlan
from megatrain.data.loaders import open_record_loader
from megatrain.errors import UserError
from tests.data.reading import jsonl, lane_documents, make_texts, rows_of, run, write


def with_bad_lines(path, count, bad):
    lines = [b"{oops\n" if number in bad else jsonl([f"doc {number}"]) for number in range(1, count + 1)]
    return write(path, b"".join(lines))


def test_a_bad_row_is_raised_at_its_own_batch_with_file_and_line(tmp_path):
    data = DataConfig(train=with_bad_lines(tmp_path / "a.jsonl", 20, {7}), shuffle=False, queue_size=9)
    loader = open_record_loader(data, Encoded, LoaderPlan(0, lambda step: 2))
    assert [next(loader).origins[1].rpartition("/")[2] for _ in range(3)] == [
        "a.jsonl:2",
        "a.jsonl:4",
        "a.jsonl:6",
    ]
    for _ in range(2):
        with pytest.raises(UserError, match=r"a\.jsonl:7: not valid JSON.*max_bad_rows"):
            next(loader)
    loader.close()


@pytest.mark.parametrize("how", [{}, {"encode": Encoded}])
@pytest.mark.parametrize("ranks", [1, 6])
def test_skipped_rows_are_reported_once_with_their_line(tmp_path, small_windows, ranks, how):
    data = DataConfig(
        train=with_bad_lines(tmp_path / "a.jsonl", 400, {1, 77, 400}), max_bad_rows=3, seq_len=50
    )
    steps = run(data, ranks=ranks, epochs=2, steps=9, **how)
    steps += run(data, ranks=ranks, epochs=2, position=steps[-1].position, **how)
    assert sorted(int(bad.origin.rpartition(":")[2]) for step in steps for bad in step.bad_rows) == [
        1,
        77,
        400,
    ]
    assert len(rows_of(steps) if how else lane_documents(steps, 4)) == 2 * 397


def test_a_hundred_bad_rows_in_a_row_stop_the_run_even_when_shuffled(tmp_path):
    def data(length):
        return DataConfig(
            train=with_bad_lines(tmp_path / "a.jsonl", 500, range(50, 50 + length)), max_bad_rows=999
        )

    assert sum(len(step.bad_rows) for step in run(data(99))) == 99
    with pytest.raises(UserError, match="100 rows in a row"):
        run(data(100))


def test_an_encoder_may_refuse_or_leave_out_records(tmp_path):
    def encode(record):
        if record["text"] == "bad":
            raise BadRecord("no reply")
        return Encoded(None if record["text"] == "out" else record["text"], {"met": 1})

    path = write(tmp_path / "a.jsonl", jsonl(["a", "bad", "out", "b"]))
    [step] = run(DataConfig(train=path, shuffle=False, max_bad_rows=1), ranks=2, encode=encode)
    assert (step.rows, step.indices, step.counts) == (["a", "b"], [0, 3], {"met": 3})
    assert [(bad.origin, bad.cause) for bad in step.bad_rows] == [(f"{path}:2", "no reply")]
    with pytest.raises(UserError, match=r"a\.jsonl:2: no reply"):
        run(DataConfig(train=path), encode=encode)
    with pytest.raises(UserError, match="100 rows in a row"):
        run(
            DataConfig(train=write(tmp_path / "b.jsonl", jsonl(["bad"] * 120)), max_bad_rows=999),
            encode=encode,
        )


def test_a_crash_in_an_encoder_names_the_record(tmp_path):
    with pytest.raises(UserError, match=r"a\.jsonl:1: .*KeyError"):
        run(
            DataConfig(train=write(tmp_path / "a.jsonl", jsonl(["a"]))), encode=lambda record: record["image"]
        )


@pytest.mark.parametrize("content", [b"", b"\n \n", b"[]", jsonl(["", ""]), b"{oops\n"])
@pytest.mark.parametrize("epochs", [1, None])
def test_a_source_that_yields_no_row_is_an_error_naming_it(tmp_path, content, epochs):
    sources = [write(tmp_path / "good.jsonl", jsonl(make_texts(9))), write(tmp_path / "void.jsonl", content)]
    with pytest.raises(UserError, match=r"void\.jsonl (has|gives) no row"):
        run(DataConfig(train=sources, max_bad_rows=5, seq_len=20), epochs=epochs, steps=200)
