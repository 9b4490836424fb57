import gzip
import io
import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from megatrain.config.data import DataConfig, SourceConfig
from megatrain.data.batch import BadRecord
from megatrain.data.formats.choice import open_part
from megatrain.data.formats.part import MAX_NESTING, MAX_RECORD_BYTES
from megatrain.errors import UserError
from megatrain.io.storage import File
from tests.data.reading import END, jsonl, make_texts, plain_rows, records, run, texts, write
from tests.data.writers import WRITERS, delimited, source_of

DOCUMENTS = make_texts(40)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows_unshuffled_on_one_lane(tmp_path, name):
    data = DataConfig(
        train=source_of(tmp_path, name, DOCUMENTS[:25], DOCUMENTS[25:]), shuffle=False, seq_len=64
    )
    ids = [token for text in DOCUMENTS for token in (*text.encode(), END)]
    assert [row for row, _ in plain_rows(run(data, batch=1))] == [
        ids[i : i + 64] for i in range(0, len(ids), 64)
    ]


RESAVED = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "blank lines": lambda text: ("\n" + text + "\n \n\n").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("change", RESAVED)
@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv", "a.tsv", "marked.txt", "book.txt"])
def test_a_file_as_people_save_it_gives_the_clean_files_shuffled_rows(tmp_path, name, change):
    if name == "book.txt" and change in ("blank lines", "no final newline"):
        change = "mark"  # in a whole text, those are content
    clean = (WRITERS.get(name) or WRITERS["paragraphs.txt"])(DOCUMENTS)
    resaved = RESAVED[change](clean.decode())
    separator = "<|end|>" if name == "marked.txt" else None
    paths = [write(tmp_path / name, clean), write(tmp_path / "other" / name.upper(), resaved)]
    rows = [plain_rows(run(DataConfig(train={"path": p, "separator": separator}, seq_len=32))) for p in paths]
    assert rows[0] == rows[1]


def test_another_encoding_is_refused_at_its_line_until_it_is_named(tmp_path):
    for name, content in (
        ("a.csv", "text\nok\ncafé"),
        ("a.txt", "ok\nok\ncafé"),
        ("a.jsonl", '\n\n{"text":"café"}'),
    ):
        path = write(tmp_path / name, content.encode("cp1252"))
        with pytest.raises(UserError, match=f"{name}:3: .*0xe9 is not UTF-8.*encoding"):
            texts(path)
        assert texts({"path": path, "encoding": "cp1252"})[-1].endswith("café")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_named_without_its_byte_order_is_read_in_the_files_own(tmp_path, encoding):
    assert texts({"path": write(tmp_path / "a.txt", "a café".encode(encoding)), "encoding": "utf-16"}) == [
        "a café"
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "sep=;\nid;text\n1;a,b\n;\n", ["a,b"]),
        ("a.csv", "id, text ,\n1,007,\n2,NA,\n", ["007", "NA"]),
        ("a.tsv", 'id\ttext\n1\t"open\n2\t"so" he said\n3\tend\n', ['"open', '"so" he said', "end"]),
        ("a.jsonl", '{"text": "a"}\n\ufeff{"text": "b"}\n', ["a", "b"]),
        ("a.csv", 'id, text\n1, a\n2, "b, c"\n', ["a", "b, c"]),
        ("a.csv", 'id,text\r1,"a\nb"\r2, c\r', ["a\nb", " c"]),
        ("a.csv", "id;price, net;text\n1;2,5;a\n", ["a"]),
        ("a.csv", "Sales report,\n,\nid,text\n1,a\n", ["a"]),
        ("a.csv", "# Exported: today\n# Source: a shop\nid;text\n1;a\n", ["a"]),
        ("a.csv", "text\nprompt\n", ["prompt"]),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n') * 2 + bytes(9), ["a", "a"]),
        ("a.json", '[{"text": "a\tb", "score": NaN}]', ["a\tb"]),
        ("a.tsv", "id;text\n1;a\n", ["a"]),
        ("a.tsv", "text\na, b\n", ["a, b"]),
        ("part-0001", '{"text": "a"}\n', ["a"]),
    ],
)
def test_quirks_of_real_files_are_read_rightly(tmp_path, name, content, expected):
    assert texts(write(tmp_path / name, content)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,"a\nb"\n2,b,c\n', ":4: the row has 3 cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', ":2: not valid CSV"),
        ("a.csv", "text,text\na,b\n", ":1: the header names a column twice"),
        ("a.json", '[\n{"text": "a"},\n{"text": }]', ":3: not valid JSON"),
        ("a.json", '[{"text": "a"}\n', ":2: .*ends early"),
        ("a.jsonl", '{"text": "a"}\n"b"\n', ":2: a record is an object"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", " is a Git LFS pointer"),
        ("a.txt", "Привет мир как дела".encode("utf-16-le"), " isn't UTF-8 text.*encoding"),
        ("a.docx", "hello", "; rename it"),
    ],
)
def test_a_broken_file_is_refused_with_the_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=name + message):
        texts(write(tmp_path / name, content))


def test_binary_and_nested_columns_arrive_as_python_values(tmp_path):
    rows = [{"image": b"\x00\xff", "messages": [{"role": "user", "content": "hi"}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert records(str(tmp_path / "a.parquet")) == rows


@pytest.mark.parametrize(
    "name", ["a.json.gz", "a.jsonl.zst", "a.jsonl.bz2", "a.jsonl.xz", "a.parquet", "a.arrow", "a.feather"]
)
def test_a_truncated_archive_is_an_error_even_when_bad_rows_are_allowed(tmp_path, name):
    whole = WRITERS[name](DOCUMENTS)
    for length in (0, 1, 20, len(whole) // 2, len(whole) - 8, len(whole) - 1):
        write(tmp_path / f"0{name}", whole)
        write(tmp_path / f"1{name}", whole[:length])
        with pytest.raises(UserError, match=f"1{name} is truncated"):
            texts(str(tmp_path), max_bad_rows=99)


def test_a_book_is_a_record_but_the_limits_on_size_and_nesting_hold(tmp_path):
    book = "word " * 1_000_000
    assert texts(write(tmp_path / "a.jsonl", jsonl([book]))) == [book]
    assert texts(write(tmp_path / "a.csv", delimited([book]))) == [book]
    endless = gzip.compress(b"a" * (1 << 20)) * (MAX_RECORD_BYTES >> 19)
    for name, start in (
        ("b.jsonl.gz", b'{"text": "'),
        ("b.json.gz", b'[{"text": "'),
        ("b.csv.gz", b"text\n"),
    ):
        with pytest.raises(UserError, match="larger than the limit of 64 MB"):
            texts(write(tmp_path / name, gzip.compress(start) + endless))

    def nested(depth):
        return write(
            tmp_path / "c.jsonl", '{"text": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
        )

    assert texts(nested(MAX_NESTING)) == ["a"]
    for depth in (MAX_NESTING + 1, 100_000):
        with pytest.raises(UserError, match="nested deeper"):
            texts(nested(depth))


def test_a_pickled_array_is_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(UserError, match="holds object"):
        records(str(tmp_path / "a.npy"))


def _npy(documents):
    np.save(sink := io.BytesIO(), np.arange(300, dtype="<u2"))
    return sink.getvalue()


def mutated(content, generator):
    content = bytearray(content)
    for _ in range(generator.randint(1, 4)):
        at = generator.randrange(len(content) + 1)
        junk = generator.choice(
            [generator.randbytes(2), b'"', b"\n", b"\r", b"[", b"\0", b"\\ud800", b",", b""]
        )
        content[at : at + generator.choice([0, len(junk), len(junk), 30, 9999])] = junk
    return bytes(content)


@pytest.mark.parametrize("name", [*WRITERS, "book.txt", "a.npy", "a.bin"])
def test_fuzzed_files_give_only_records_or_errors_that_name_them(tmp_path, name):
    generator = random.Random(name)
    clean = (WRITERS.get(name) or (jsonl if name == "book.txt" else _npy))(DOCUMENTS[:12])
    source = SourceConfig(path=name, separator={"paragraphs.txt": "\n\n", "marked.txt": "<|end|>"}.get(name))
    for _ in range(150):
        content = mutated(clean, generator)
        try:
            part = open_part(
                File(write(tmp_path / name, content), len(content), name), source, 16, alone=True
            )
            for span in part.spans(200):
                for item in part.read(span, span.start, int(span.start == 0)).items:
                    assert name in part.locate(item, exact=True)
                    try:
                        json.dumps(part.parse(item), ensure_ascii=False, default=repr).encode()
                    except BadRecord as error:
                        assert str(error).isprintable()
        except UserError as error:
            assert name in str(error) and str(error).isprintable()
