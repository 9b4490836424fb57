import gzip
import json
import runpy
import sys
from pathlib import Path

import pytest

from megatrain.cli.main import main
from megatrain.config.data import DataConfig
from megatrain.data.tokenizer.corpus import read_texts
from megatrain.data.tokenizer.training import train_tokenizer
from tests.data.tokenizer.corpus import documents

TEXTS = documents(60)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def train(source, out, *options):
    main(["tokenizer", "train", str(source), "--vocab_size", "400", "--out", str(out), *options])
    return (out / "tokenizer.model").read_bytes()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    train_tokenizer(TEXTS, folder, 400)
    return (folder / "tokenizer.model").read_bytes()


@pytest.mark.parametrize(
    ("record", "options"),
    [
        (lambda text: {"text": text}, []),
        (lambda text: {"body": text}, ["--text", "body"]),
        (lambda text: {"a": text[:9], "b": text[9:]}, ["--text", "{a}{b}"]),
        (lambda text: {"messages": [{"role": "user", "content": text}]}, []),
    ],
)
def test_the_command_learns_from_the_records_text(tmp_path, expected, record, options):
    (tmp_path / "corpus.jsonl.gz").write_bytes(gzip.compress(lines(map(record, TEXTS))))
    assert train(tmp_path / "*.gz", tmp_path / "out", *options) == expected


def test_a_source_can_be_a_mapping(tmp_path, expected):
    (tmp_path / "corpus.dat").write_bytes(lines({"text": text} for text in TEXTS))
    assert train(f"{{path: '{tmp_path}/corpus.dat', format: json}}", tmp_path / "out") == expected


def test_the_script_is_the_command(tmp_path, expected, monkeypatch):
    (tmp_path / "corpus.jsonl").write_bytes(lines({"text": text} for text in TEXTS))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["script", "corpus.jsonl", "--vocab_size", "400", "--out", "out"])
    runpy.run_path(str(Path(__file__).parents[3] / "tools" / "train_tokenizer.py"), run_name="__main__")
    assert (tmp_path / "out" / "tokenizer.model").read_bytes() == expected


def test_a_bad_row_stops_the_command_unless_it_may_be_skipped(tmp_path, expected, capsys, caplog):
    source = tmp_path / "corpus.jsonl"
    source.write_bytes(lines([{"text": TEXTS[0]}, {"body": "x"}, *({"text": text} for text in TEXTS[1:])]))
    with pytest.raises(SystemExit, match="2"):
        train(source, tmp_path / "out")
    assert "corpus.jsonl:2: no field 'text'; the fields are 'body'" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]
    assert train(source, tmp_path / "out", "--max_bad_rows", "1") == expected
    assert "corpus.jsonl:2" in caplog.text


def test_a_long_text_file_is_read_in_pieces(tmp_path):
    text = "a line of text\n" * 200_000
    (tmp_path / "book.txt").write_text(text)
    pieces = list(read_texts(DataConfig(train=str(tmp_path / "book.txt"))))
    assert "".join(pieces) == text
    assert max(map(len, pieces)) < len(text) / 4
