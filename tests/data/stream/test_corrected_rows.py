"""Masks beside token ids, and runs that began before some records' rows were corrected."""

from collections import Counter

import pytest

from megatrain.config.data import DataConfig
from megatrain.data.events import CORRECTED, NEWLY_BAD
from megatrain.errors import UserError
from tests.data.chat.templates import Viewer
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


@pytest.mark.parametrize("packs", [True, False])
def test_only_a_run_from_before_the_corrections_hears_of_them_and_it_is_not_stopped(tmp_path, packs):
    plain, how = {"input_ids": [70, 71, 72, 73, END]}, {}
    corrected = PADDED
    if not packs:
        plain, how = {"prompt": "q", "completion": "a"}, {"encode": Viewer().encoder.conversation}
        corrected = plain | {"system_prompt": "s"}
    data = data_of(
        tmp_path, [plain, corrected, plain | {"images": ["a.png"]}, plain], seq_len=5 if packs else 99
    )
    first, second = run(data, batch=1, steps=2, **how)
    assert not first.counts + second.counts
    with pytest.raises(UserError, match=r"a\.jsonl:3: it has `images`"):
        run(data, batch=1, position=first.position, **how)

    earlier = {key: value for key, value in first.position.items() if key != "row_rules"}
    steps = run(data, batch=1, position=earlier, **how)
    expected = [row.input_ids.tolist() for row in rows_of([second, first])]
    assert [row.input_ids.tolist() for row in rows_of(steps)] == expected
    assert sum((step.counts for step in steps), Counter()) == {CORRECTED: 1, NEWLY_BAD: 1}
    assert len(rows_of(run(data, batch=1, position=steps[0].position, **how))) == 1
