"""Evaluation data is never trained on."""

import os
from collections import Counter

import pytest

from megatrain.config.data import DataConfig
from megatrain.data.batch import Encoded
from megatrain.data.loaders import eval_sets, first_record
from megatrain.data.records.identity import conversation_content, pair_content, prompt_content
from megatrain.errors import UserError
from tests.data.reading import jsonl, lane_documents, make_texts, records, rows_of, run, write


def trained(data):
    steps = run(data)
    return sorted(lane_documents(steps, 4)), sum((step.fates for step in steps), Counter())


@pytest.mark.parametrize("train", ["data", "data/*.jsonl", "link", ["data/train.jsonl", "data/valid.jsonl"]])
@pytest.mark.parametrize("held", ["data/valid.jsonl", "./link/../data/val*", "soft.jsonl", "hard.jsonl"])
def test_an_evaluation_file_is_not_read_for_training_however_it_is_spelled(
    tmp_path, monkeypatch, train, held
):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data/train.jsonl", jsonl(["a", "b"]))
    write(tmp_path / "data/valid.jsonl", jsonl(["held"]))
    os.symlink("data", "link"), os.symlink("data/valid.jsonl", "soft.jsonl")
    os.link("data/valid.jsonl", "hard.jsonl")
    assert trained(DataConfig(train=train, eval=held)) == (["a", "b"], {"trained": 2})


def test_data_that_is_all_for_evaluation_is_refused_unless_that_is_meant(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(["a"]))
    with pytest.raises(UserError, match="every file .* is in data.eval.*data.train_on_eval"):
        run(DataConfig(train=path, eval=path))
    assert trained(DataConfig(train=path, eval=path, train_on_eval=True))[0] == ["a"]


def test_copies_of_evaluation_documents_are_left_out_and_counted(tmp_path):
    texts = make_texts(30)
    train = write(tmp_path / "a.jsonl", jsonl({"text": text, "id": i} for i, text in enumerate(texts)))
    data = DataConfig(train=train, eval=write(tmp_path / "b.jsonl", jsonl(texts[:4])), seq_len=20)
    assert trained(data) == (sorted(texts[4:]), {"trained": 26, "copy_of_eval": 4})


def chat(number, **more):
    turns = [("user", f"q{number}"), ("assistant", f"a{number}")]
    return {"messages": [{"role": role, "content": text} | more for role, text in turns]}


def pair(number):
    return {"prompt": f"q{number}", "chosen": "yes", "rejected": "no"}


COPIES = {
    "an id": (conversation_content, chat, lambda n: chat(n) | {"id": n, "text": "unused"}),
    "a message's time": (conversation_content, chat, lambda n: chat(n, time="noon")),
    "another format": (conversation_content, chat, lambda n: {"Prompt": f"q{n}", "Completion": f"a{n}"}),
    "a pair's score": (pair_content, pair, lambda n: pair(n) | {"score": 3}),
    "a prompt's reply": (prompt_content, chat, lambda n: {"prompt": f"q{n}", "completion": "other"}),
}


@pytest.mark.parametrize("difference", COPIES)
def test_records_that_differ_only_outside_the_row_are_copies(tmp_path, difference):
    identify, first, second = COPIES[difference]
    paths = [
        write(tmp_path / f"{name}.jsonl", jsonl(make(n) | {"n": n} for n in range(count)))
        for name, make, count in (("first", first, 60), ("second", second, 60), ("few", second, 5))
    ]

    def numbers(data):
        steps = run(data, ranks=2, encode=lambda r: Encoded(r["n"]), options={"identify": identify})
        return Counter(rows_of(steps))

    assert numbers(DataConfig(train=paths[0], eval=paths[2])) == Counter(range(5, 60))
    data = DataConfig(train=paths[:2], held_out=0.3)
    kept, held = numbers(data), numbers(eval_sets(data)[""])
    assert not kept & held and kept + held == Counter(2 * [*range(60)]) and 8 < len(held) < 30


def test_where_any_field_may_reach_the_row_only_a_whole_record_is_a_copy(tmp_path):
    captioned = [{"text": "a square", "pixels": [n]} for n in range(9)]
    train, held = (
        write(tmp_path / "a.jsonl", jsonl(captioned)),
        write(tmp_path / "b.jsonl", jsonl(captioned[:1])),
    )
    steps = run(
        DataConfig(train=train, eval=held, shuffle=False), encode=Encoded, options={"identify": lambda r: r}
    )
    assert rows_of(steps) == captioned[1:]
    data = DataConfig(train=str(tmp_path), eval=held, shuffle=False)
    assert rows_of(run(data, encode=Encoded, options={"identify": None})) == captioned


@pytest.mark.parametrize(("row_of", "kept"), [(lambda x: {"x": [x]}, 7), (lambda x: {"x": {x}}, 9)])
def test_under_a_users_encode_records_that_give_the_same_row_are_copies(tmp_path, row_of, kept):
    """A set is among the objects that no digest reads, so its rows must not all count as equal."""
    train = write(tmp_path / "a.jsonl", jsonl({"x": n, "id": n} for n in range(9)))
    data = DataConfig(train=train, eval=write(tmp_path / "b.jsonl", jsonl([{"x": 0}, {"x": 1, "id": "b"}])))
    [step] = run(
        data, batch=9, ranks=2, encode=lambda r: Encoded(row_of(r["x"])), options={"identify": lambda r: r}
    )
    assert sorted(min(row["x"]) for row in step.rows) == list(range(9 - kept, 9))
    assert step.fates == Counter(trained=kept, copy_of_eval=9 - kept)


@pytest.mark.parametrize(
    ("own", "other", "is_copy"),
    [
        ("a.png", "../train/a.png", True),
        ("https://example.com/a.png", {"url": "https://example.com/a.png"}, True),
        ("data:;base64,AA==", "data:;base64,AA==", True),
        ("a.png", "a.png", False),
    ],
)
def test_an_image_is_the_same_from_whichever_folder_it_is_named(tmp_path, own, other, is_copy):
    train, held = (
        write(tmp_path / folder / "a.jsonl", jsonl([chat(0) | {"images": [image]}]))
        for folder, image in (("train", own), ("valid", other))
    )
    steps = run(
        DataConfig(train=train, eval=held), encode=Encoded, options={"identify": conversation_content}
    )
    assert len(rows_of(steps)) == 1 - is_copy


def test_a_copy_of_an_evaluation_text_file_is_not_trained_on(tmp_path):
    book = "\n".join(make_texts(99))
    write(tmp_path / "data/a.txt", "a"), write(tmp_path / "data/copy.txt", book)
    data = DataConfig(train=str(tmp_path / "data"), eval=write(tmp_path / "valid.txt", book), seq_len=16)
    assert trained(data)[0] == ["a"]


def test_data_that_is_only_scored_still_shows_its_kind_of_record(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(["a"]))
    assert first_record(DataConfig(train=path, eval=path)) == {"text": "a"}


def test_records_are_held_out_by_what_the_transform_makes_of_them(tmp_path):
    code = write(tmp_path / "f.py", "def f(record): return {'text': record['body']}")
    path = write(tmp_path / "a.jsonl", jsonl({"body": f"b{n % 40}", "id": n} for n in range(120)))
    data = DataConfig(train=path, transform=code + ":f", held_out=0.3)
    assert not set(trained(data)[0]) & set(lane_documents(run(eval_sets(data)[""], batch=1), 1))


def test_a_header_in_capitals_gives_the_fields_that_stages_read(tmp_path):
    [record] = records(write(tmp_path / "a.csv", "Prompt,COMPLETION\nq,a\n"))
    assert (record["prompt"], record["completion"]) == ("q", "a")
