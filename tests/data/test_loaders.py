import shutil
import subprocess
import sys

import pytest
from pydantic import ValidationError

from megatrain.config.data import DataConfig
from megatrain.data.batch import Encoded
from megatrain.data.loaders import eval_sets, fingerprint
from megatrain.errors import UserError
from tests.data.reading import jsonl, lane_documents, make_texts, plain_rows, run, write


@pytest.fixture
def corpus(tmp_path):
    write(tmp_path / "corpus" / "a.jsonl", jsonl(make_texts(300)))
    write(tmp_path / "corpus" / "b.jsonl", jsonl(make_texts(9, tag="other")))
    return tmp_path / "corpus"


def differing(first, second):
    return {key for key in first | second if first.get(key) != second.get(key)}


def test_evaluation_rows_depend_on_neither_ranks_nor_batch_size(corpus):
    [(name, data)] = eval_sets(DataConfig(eval=str(corpus), seq_len=100)).items()
    assert name == "" and plain_rows(run(data, batch=3, ranks=2)) == plain_rows(run(data, batch=16))


def test_an_evaluation_set_smaller_than_the_rank_count_is_read_once(tmp_path):
    data = eval_sets(DataConfig(eval=write(tmp_path / "a.jsonl", jsonl(["only"]))))[""]
    assert lane_documents(run(data, ranks=3), 4) == ["only"]


def test_sets_are_named_and_inherit_the_fields():
    data = DataConfig(
        train="t", eval={"web": ["a", "b"], "code": {"path": "c"}}, held_out=0.1, template="{x}"
    )
    assert {name: each.template for name, each in eval_sets(data).items()} == dict.fromkeys(
        ["web", "code", "held_out"], "{x}"
    )
    assert eval_sets(DataConfig(train="t")) == {}
    with pytest.raises(UserError, match="remove weight"):
        eval_sets(DataConfig(eval={"path": "a", "weight": 2}))


def test_the_held_out_share_is_apart_from_training_even_for_copies(tmp_path):
    documents = make_texts(1000)
    copies = jsonl({"text": text, "id": number} for number, text in enumerate(documents * 2))
    sources = [write(tmp_path / "a.jsonl", copies), write(tmp_path / "b.jsonl", jsonl(["tiny"]))]
    data = DataConfig(train=sources, held_out=0.2)
    trained = lane_documents(run(data, seed=5), 4)
    held = lane_documents(run(eval_sets(data)[""], batch=1), 1)
    assert sorted(trained + held) == sorted([*documents, *documents, "tiny"])
    assert not set(trained) & set(held) and len(held) == pytest.approx(400, rel=0.2)


def test_a_held_out_share_without_records_is_found_early(corpus):
    with pytest.raises(UserError, match="holds out no readable record"):
        run(DataConfig(train=str(corpus), held_out=1e-9), steps=1)


def test_the_fingerprint_survives_a_move_and_settings_that_leave_the_stream_alone(corpus):
    moved = shutil.copytree(corpus, corpus.with_name("moved"), copy_function=shutil.copy)
    other = DataConfig(train=str(moved), workers=7, queue_size=1, max_bad_rows=5, eval=str(corpus))
    assert fingerprint(other) == fingerprint(DataConfig(train=str(corpus)))


def test_the_fingerprint_names_what_changed(corpus):
    before = fingerprint(DataConfig(train=str(corpus)))
    changed = fingerprint(DataConfig(train={"path": str(corpus), "repeat": 2}, seq_len=9, template="{text}!"))
    assert differing(before, changed) == {"data.seq_len", "template", "repeat"}
    write(corpus / "a.jsonl", (corpus / "a.jsonl").read_bytes().replace(b"doc170", b"dog170"))
    assert differing(before, fingerprint(DataConfig(train=str(corpus)))) == {"file a.jsonl"}


def test_the_fingerprint_covers_the_transforms_code(corpus):
    def with_code(code):
        return fingerprint(DataConfig(train=str(corpus), transform=write(corpus / "_f.py", code) + ":f"))

    assert differing(with_code("f = dict"), with_code("f = lambda record: None")) == {"transform"}


def test_lanes_are_refused_outside_pretraining(corpus):
    with pytest.raises(UserError, match="lanes is for pretraining"):
        run(DataConfig(train=str(corpus), lanes=4), encode=Encoded)


def test_a_mistake_in_a_source_is_one_error_at_its_key_and_a_dump_loads_again():
    with pytest.raises(ValidationError) as caught:
        DataConfig(train=["a", {"path": "b", "wieght": 1}])
    assert [error["loc"] for error in caught.value.errors()] == [("train", 1, "wieght")]
    data = DataConfig(train=["a", {"path": "b", "weight": {1: 2}}], eval={"x": {"path": "c"}, "y": "d"})
    assert DataConfig(**data.model_dump(mode="json")) == data


def test_reading_json_lines_imports_no_heavy_library(corpus):
    program = f"""
import sys
from tests.data.reading import texts
assert texts({str(corpus)!r})
assert not {{"torch", "datasets", "pyarrow", "zstandard", "fsspec"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=__file__.rpartition("tests/")[0])
