from collections import Counter

import pytest

from megatrain.config.data import DataConfig
from megatrain.data.batch import Encoded
from megatrain.data.records.accounting import PREFIX, refuse_large_loss
from megatrain.errors import UserError
from tests.data.reading import jsonl, run, write


def test_a_small_source_of_a_mix_cannot_be_lost_whole(tmp_path):
    paths = [
        write(tmp_path / f"{name}.jsonl", jsonl([name] * n)) for name, n in (("short", 90), ("long", 10))
    ]

    def encode(record):
        return Encoded(None, {"prompt_too_long": 1}) if record["text"] == "long" else Encoded(record)

    [step] = run(DataConfig(train=paths), batch=100, ranks=2, encode=encode)
    assert step.fates == {"trained": 90, "prompt_too_long": 10}
    with pytest.raises(UserError, match="(?s)10 of the first 10 records of long.jsonl.*raise data.seq_len"):
        refuse_large_loss(sum((Counter(share.counts) for share in step.shares), Counter()), 0.2)


def test_a_limit_of_zero_allows_no_loss():
    counts = {PREFIX + "trained": 999, PREFIX + "too_long": 1}
    refuse_large_loss(counts, 0.01)
    with pytest.raises(UserError, match="1 of the first 1,000"):
        refuse_large_loss(counts, 0)
