"""Masks beside token ids."""

from collections import Counter

import pytest

from megatrain.config.data import DataConfig
from tests.data.reading import END, jsonl, rows_of, run, write

PADDED = {
    "input_ids": [70, 71, 72, 73, END, END, END],
    "attention_mask": [1, 1, 1, 1, 1, 0, 0],
    "labels": [-100, -100, 72, 73, END, -100, -100],
}


def data_of(tmp_path, records, **settings):
    return DataConfig(train=write(tmp_path / "a.jsonl", jsonl(records)), shuffle=False, **settings)


@pytest.mark.parametrize("seq_len", [3, 64])
def test_pretraining_drops_the_padding_and_obeys_the_labels_across_rows(tmp_path, seq_len):
    data = data_of(tmp_path, [PADDED, "ab", PADDED | {"labels": [-100] * 7}], seq_len=seq_len)
    steps = run(data, batch=1)
    rows = rows_of(steps)
    assert [token for row in rows for token in row.input_ids] == [70, 71, 72, 73, END, 97, 98, END]
    expected = [0, 0, 1, 1, 1, 0, 1, 1] if seq_len == 64 else [0, 0, 1, 0, 1, 0, 0, 1]
    assert [target for row in rows for target in row.loss_mask] == expected
    assert sum((step.counts for step in steps), Counter()) == {"no_target": 1}
