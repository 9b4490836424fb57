"""What a run says of records that don't reach its rows whole."""

from megatrain.data.events import named_fields
from tests.data.reading import jsonl, write
from tests.runs import FSDP, column, config_for, metrics, settings_for, task_for, train

PLAIN = {"prompt": "q", "completion": "a"}


def test_a_run_warns_once_of_what_any_rank_meets_and_counts_it_every_time(assets, tmp_path):
    records = [PLAIN, PLAIN | {"topic": "letters"}, PLAIN, PLAIN | {"label": False}] * 2
    data = {"data.train": str(write(tmp_path / "a.jsonl", jsonl(records))), "data.shuffle": False}
    run = tmp_path / "run"
    train(2, "sft", settings_for(assets, "sft", run, data | FSDP | {"train.batch_size": 2}))
    log = (run / "train.log").read_text()
    assert (log.count("not used: `topic`"), log.count("counted as undesirable")) == (1, 1)
    assert column(run, "data/undesirable") == [1, 1, 2]
    assert not [key for line in metrics(run) for key in line if "note" in key]


def test_the_fields_that_a_task_reads_itself_are_neither_obeyed_nor_named(assets, tmp_path):
    task = task_for("sft", config_for("sft", settings_for(assets, "sft", tmp_path)))
    record = PLAIN | {"label": False, "critique": "Too short."}
    encoded = task.encode_conversation(record, sign=-1, critique=record["critique"])
    assert (encoded.row.extras["sign"], encoded.counts) == (-1, {})
    assert named_fields(task.encode(record | {"label": True}).counts) == ["critique"]
