import os

import pytest

from megatrain.config.data import DataConfig
from megatrain.data.batch import Encoded
from megatrain.errors import UserError
from tests.data.reading import jsonl, make_texts, plain_rows, records, rows_of, run, texts, write

TRANSFORMS = """
import os

def enrich(record):
    if record["text"].startswith("doc1"):
        return None
    return {"text": "context: " + record["text"], "pid": os.getpid()}

def flaky(record):
    record["text"] = record["text"].upper()
    return {"text": record["text"] + record["extra"]}

def die(record):
    os._exit(1)
"""


@pytest.fixture
def functions(tmp_path):
    return write(tmp_path / "functions.py", TRANSFORMS)


def test_fields_are_renamed_and_other_columns_kept(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl([{"Q": "q", "body": "b", "answers": {"text": ["x"]}, "n": 1}]))
    found = records(path, fields={"text": "body", "completion": "answers.text.0"})
    assert found == [{"Q": "q", "answers": {"text": ["x"]}, "n": 1, "text": "b", "completion": "x"}]


def test_a_template_builds_fields_and_a_source_may_have_its_own(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl([{"question": "{why}", "answer": 4}]))
    sources = [path, {"path": path, "template": {"text": "{{{answer}}}"}}]
    assert texts(sources, template="{question}\\n{answer}") == ["{why}\n4", "{4}"]
    assert texts(path, template={"answer": None}) == ["4"]  # what YAML makes of an unquoted {answer}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"template": "{nope}"}, r"a\.jsonl:1: no field 'nope'; the fields are 'q', 'a'"),
        ({"template": "{q.__class__}"}, "no field"),
        ({"template": "{a}"}, "'a' is null"),
        ({"template": "{q"}, "lone brace"),
        ({"template": "q"}, "names no field"),
        ({"fields": {"text": "nope"}}, "no field 'nope'"),
        ({"transform": "nope.py:f"}, "there is no file"),
        ({"transform": "f"}, "FILE.py:NAME"),
        ({"processes": True}, "none is set"),
    ],
)
def test_a_mistake_in_the_shaping_is_explained(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        records(write(tmp_path / "a.jsonl", jsonl([{"q": "x", "a": None}])), **settings)


def test_a_transform_enriches_and_drops_without_shortening_batches(tmp_path, functions):
    documents = make_texts(30)
    data = DataConfig(train=write(tmp_path / "a.jsonl", jsonl(documents)), transform=f"{functions}:enrich")
    steps = run(data, batch=5, ranks=2, encode=lambda record: Encoded(record["text"]))
    assert sorted(rows_of(steps)) == sorted(f"context: {t}" for t in documents if not t.startswith("doc1"))
    assert [len(step.rows) for step in steps] == [5, 5, 5, 4]
    assert sum(step.counts["dropped_by_transform"] for step in steps) == 11


def test_a_failing_transform_is_a_bad_row_or_leaves_the_record_as_it_was(tmp_path, functions):
    path = write(tmp_path / "a.jsonl", jsonl([{"text": "a", "extra": "!"}, {"text": "b"}]))
    with pytest.raises(
        UserError, match=r"a\.jsonl:2: the transform failed at functions\.py:11 with KeyError"
    ):
        texts(path, transform=f"{functions}:flaky")
    assert texts(path, transform=f"{functions}:flaky", max_bad_rows=1) == ["A!"]
    assert texts(path, transform=f"{functions}:flaky", strict_transform=False) == ["A!", "b"]


def test_worker_processes_give_the_same_batches(tmp_path, functions):
    path = write(tmp_path / "a.jsonl", jsonl(make_texts(200)))
    settings = {"transform": f"{functions}:enrich", "workers": 1}
    in_threads, in_processes = (run(DataConfig(train=path, processes=p, **settings)) for p in (False, True))
    assert plain_rows(in_processes) == plain_rows(in_threads)
    assert os.getpid() not in {record["pid"] for record in records(path, processes=True, **settings)}


def test_a_worker_process_that_dies_is_an_error(tmp_path, functions):
    with pytest.raises(UserError, match="a process running the transform"):
        records(
            write(tmp_path / "a.jsonl", jsonl(["a"])), transform=f"{functions}:die", processes=True, workers=1
        )
