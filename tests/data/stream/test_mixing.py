from collections import Counter

import pytest

from megatrain.config.data import DataConfig
from megatrain.data.batch import Encoded
from tests.data.reading import END, jsonl, lane_documents, plain_rows, rows_of, run, texts, write


def letters(folder, letter, count, length, **settings):
    return {
        "path": write(folder / f"{letter}.jsonl", jsonl([letter * length] * count)),
        "name": letter,
    } | settings


def first_letter(record):
    return Encoded(record["text"][0])


@pytest.mark.parametrize("batch", [1, 500])
def test_token_shares_are_within_one_percent_after_ten_thousand_rows(tmp_path, batch):
    sources = [
        letters(tmp_path, "a", 3000, 20, weight=7),
        letters(tmp_path, "b", 600, 400, weight=2),
        letters(tmp_path, "c", 900, 60, weight=1),
    ]
    steps = run(DataConfig(train=sources, seq_len=16, lanes=batch), batch=500, epochs=None, steps=20)
    # An end token belongs to the letter beside it.
    seen = Counter(chr(min(ids) if token == END else token) for ids, _ in plain_rows(steps) for token in ids)
    logged = sum((step.counts for step in steps), Counter())
    for letter, share in (("a", 0.7), ("b", 0.2), ("c", 0.1)):
        assert seen[letter] / 160_000 == pytest.approx(share, rel=0.01)
        assert logged[f"source/{letter}"] / 160_000 == pytest.approx(share, rel=0.01)


def test_row_shares_are_within_one_percent_and_source_epochs_are_reported(tmp_path):
    sources = [letters(tmp_path, "a", 2000, 3, weight=0.9), letters(tmp_path, "b", 90, 300, weight=0.1)]
    steps = run(DataConfig(train=sources), batch=100, ranks=2, epochs=None, steps=100, encode=first_letter)
    assert Counter(rows_of(steps))["b"] == pytest.approx(1000, rel=0.01)
    assert sum(step.counts["source/b"] for step in steps) == Counter(rows_of(steps))["b"]
    assert steps[-1].shares[0].source_epochs == {"a": 4, "b": 11}


def test_weights_change_at_their_step_also_across_a_resume(tmp_path):
    sources = [
        letters(tmp_path, "a", 99, 50, weight={0: 1, 3: 1, 5: 0}),
        letters(tmp_path, "b", 99, 50, weight={3: 3}),
    ]
    data = DataConfig(train=sources, seq_len=10)
    steps = run(data, batch=8, epochs=None, steps=6)
    resumed = run(data, batch=8, ranks=3, epochs=None, steps=3, position=steps[2].position, first_step=4)
    assert [step.counts["source/b"] for step in steps] == [0, 0, 60, 60, 80, 80]
    assert plain_rows(resumed) == plain_rows(steps[3:])


def test_an_epoch_holds_each_source_repeat_times_evenly_spread(tmp_path):
    data = DataConfig(
        train=[letters(tmp_path, "a", 400, 9), letters(tmp_path, "b", 8, 9, repeat=5)], seq_len=10
    )
    steps = run(data, batch=4)
    assert Counter(lane_documents(steps, 4)) == {"a" * 9: 400, "b" * 9: 40}
    assert sum(step.counts["source/b"] for step in steps[: len(steps) // 2]) == pytest.approx(200, abs=40)


def test_unshuffled_sources_follow_each_other(tmp_path):
    sources = [letters(tmp_path, "b", 2, 3), letters(tmp_path, "a", 1, 3)]
    steps = run(DataConfig(train=sources, shuffle=False, seq_len=5), batch=1, epochs=2)
    assert lane_documents(steps, 1) == ["bbb", "bbb", "aaa"] * 2


def test_a_long_list_of_paths_is_one_source(tmp_path):
    paths = [write(tmp_path / f"{number}.jsonl", jsonl([str(number)])) for number in range(40)]
    assert texts(paths) == [str(number) for number in range(40)]
    assert len(run(DataConfig(train=paths), steps=1)[0].position["lane 0"]) == 1


def test_a_step_without_any_weight_is_refused():
    with pytest.raises(ValueError, match="weight 0 at step 9"):
        DataConfig(train=[{"path": "a", "weight": {1: 1, 9: 0}}, {"path": "b", "weight": {20: 1}}])
