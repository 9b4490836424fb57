import datasets
import pytest

from megatrain.config.data import DataConfig
from megatrain.data.loaders import eval_sets
from megatrain.errors import UserError
from tests.data.reading import jsonl, lane_documents, make_texts, run, texts, write
from tests.data.writers import parquet


def test_a_folder_gives_its_data_files_in_order_and_nothing_else(tmp_path):
    folder = tmp_path / "corpus [1]"
    for name in ("README.md", "LICENSE.txt", ".hidden.jsonl", ".git/x.jsonl", "_SUCCESS", "photo.png"):
        write(folder / name, "not data")
    write(folder / "b" / "deep.parquet", parquet(["two"]))
    write(folder / "a.jsonl", jsonl(["one"]))
    write(folder / "c.txt", "three")
    assert texts(str(folder)) == ["one", "two", "three"]
    assert texts(str(tmp_path / "**" / "*.parquet")) == ["two"]


def test_a_folder_with_several_splits_is_not_read_as_one(tmp_path):
    for split in ("train", "test"):
        write(tmp_path / "data" / f"{split}-00000.jsonl", jsonl([split]))
    with pytest.raises(UserError, match="both train and test"):
        texts(str(tmp_path))
    assert texts({"path": str(tmp_path), "split": "test"}) == ["test"]


def test_a_saved_dataset_is_read_by_split_without_its_caches(tmp_path):
    documents = make_texts(20)
    splits = {"train": documents, "test": ["held"]}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_dict({"text": v}) for k, v in splits.items()})
    saved.save_to_disk(str(tmp_path), num_shards={"train": 3, "test": 1})
    write(tmp_path / "train" / "cache-123.arrow", "left by map")
    assert texts(str(tmp_path)) == texts(str(tmp_path / "train")) == documents
    assert lane_documents(run(eval_sets(DataConfig(eval=str(tmp_path)))[""], batch=1), 1) == ["held"]
    with pytest.raises(UserError, match=r"no split 'dev'.*\['test', 'train'\]"):
        texts({"path": str(tmp_path), "split": "dev"})


def test_many_files_and_many_lanes_hold_every_document_once(tmp_path, small_windows):
    documents = make_texts(900)
    for number in range(300):
        write(tmp_path / f"{number}.jsonl", jsonl(documents[number::300]))
    steps = run(DataConfig(train=str(tmp_path), seq_len=64), batch=64, ranks=2)
    assert sorted(lane_documents(steps, 64)) == sorted(documents)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nope.jsonl", "nope.jsonl doesn't exist"),
        ("openai/gsm8k", "written hf://NAME"),
        ("nope*.jsonl", "has no data file"),
        (".", "has no data file"),
        ("nope\x1b[2J", r"nope\\x1b"),
        ("nosuch://a.jsonl", "can't open nosuch://"),
        ({"path": "a.jsonl", "revision": "main"}, "for hf://NAME datasets only"),
        (None, "data.train is not set"),
    ],
)
def test_a_source_that_is_not_there_is_named(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        texts(source)


@pytest.mark.parametrize("option", [{"separator": ";"}, {"encoding": "cp1252"}, {"dtype": "uint16"}])
def test_an_option_that_the_format_has_no_use_for_is_refused(tmp_path, option):
    with pytest.raises(UserError, match="has no meaning for its format"):
        texts({"path": write(tmp_path / "a.parquet", parquet(["a"]))} | option)


def test_every_file_of_a_folder_is_read_or_named(tmp_path, caplog):
    caplog.set_level("INFO")
    data = ["_2024/c.jsonl", "_b.jsonl", "a.jsonl", "us/state.json"]
    others = ["README.md", ".hidden.jsonl", "_SUCCESS", "more/a.jsonl.1", "photo.png"]
    for name in data + others:
        write(tmp_path / name, jsonl([name]))
    (tmp_path / "us/circle").symlink_to(tmp_path)
    assert texts(str(tmp_path)) == data
    assert all(name in caplog.text for name in others)
    assert texts(str(tmp_path / "[am]*")) == ["a.jsonl"] and "glob doesn't enter" in caplog.text


@pytest.mark.parametrize("run_folder", ["runs/first", "."])
@pytest.mark.parametrize("pattern", ["", "**/*.json*"])
def test_what_a_run_writes_into_the_datas_folder_is_not_data(tmp_path, run_folder, pattern):
    for name in (".megatrain/written.json", "metrics.jsonl", "status.json", "final/config.json"):
        write(tmp_path / run_folder / name, jsonl(["of the run"]))
    write(tmp_path / "a.jsonl", jsonl(["a"]))
    assert texts(str(tmp_path / pattern)) == ["a"]
