"""Only the start of a long record is tokenized. tools/benchmarks/records.py has the time and the memory."""

import random

import pytest

from megatrain.data.chat.messages import without
from tests.data.chat.templates import Viewer, assistant, user

LONG = "".join(random.Random(0).choices([" A", "\n\n", "é", "word ", "<|im_end|>", "<think>"], k=4000))


@pytest.mark.parametrize("seq_len", [30, 31, 500])
def test_a_cut_row_is_the_start_of_the_whole_one(seq_len):
    record = {"prompt": "q", "completion": LONG, "chosen": LONG, "rejected": "no"}
    whole, cut = Viewer(seq_len=10**6).encoder, Viewer(seq_len=seq_len).encoder
    for stage, rows in {"conversation": lambda row: [row], "pair": lambda row: row.token_rows()}.items():
        encoded = getattr(cut, stage)(record)
        assert encoded.counts["truncated"] == 1
        for row, expected in zip(rows(encoded.row), rows(getattr(whole, stage)(record).row), strict=True):
            assert row.input_ids.tolist() == expected.input_ids[:seq_len].tolist()
            assert row.loss_mask.tolist() == expected.loss_mask[:seq_len].tolist()


def test_a_long_prompt_leaves_its_record_out_in_every_stage():
    encoder = Viewer(seq_len=50).encoder
    no_room = {"truncated": 1, "no_target": 1}
    assert encoder.conversation({"messages": [user(LONG), assistant("a")]}).counts == no_room
    assert encoder.pair({"prompt": LONG, "chosen": "a", "rejected": "b"}).counts == no_room
    assert encoder.prompt({"prompt": LONG}).counts == {"prompt_too_long": 1}


def test_spans_lose_exactly_what_the_holes_cover():
    def covered(spans):
        return {place for start, end in spans for place in range(start, end)}

    draw = random.Random(0)
    for _ in range(300):
        bounds = sorted(draw.choices(range(40), k=6))
        spans = draw.choices(list(zip(bounds[::2], bounds[1::2], strict=True)), k=4)
        holes = [(start, start + draw.randint(-1, 9)) for start in draw.choices(range(40), k=4)]
        assert covered(without(spans, holes)) == covered(spans) - covered(holes)
