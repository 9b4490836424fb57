"""What real runs log, against figures worked out from their rows."""

import gzip
import json
import math
import re
from contextlib import closing

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from megatrain.data.batch import LoaderPlan
from megatrain.data.loaders import eval_sets
from megatrain.distributed.agreement import Ranks
from megatrain.models.hf.flops import training_flops
from tests.architectures import tiny_config
from tests.ranks import run_on_ranks
from tests.runs import ZERO, column, config_for, metrics, settings_for, task_for, train, train_here

PEAK = 0.5


@pytest.fixture(scope="module")
def run(assets, tmp_path_factory):
    """Six steps on two ranks. It is put back to step 2 after step 4, as a crash would leave it."""
    folder = tmp_path_factory.mktemp("watched")
    changes = {
        "data.eval": str(assets / "text_eval.jsonl"),
        "train.max_steps": 6,
        "train.z_loss": 0.01,
        "checkpoint.every": 2,
        "eval.every": 3,
        "log.tensorboard": True,
        "log.peak_tflops": PEAK,
    }
    settings = settings_for(assets, "pretrain", folder, changes)
    train(2, "pretrain", settings | {"train.stop_after": 4, "log.profile": [2, 3]})
    (folder / "checkpoints/step_000004").rename(folder / "lost")
    (folder / "checkpoints/latest").write_text("step_000002\n")
    train(2, "pretrain", settings | ZERO[2])
    return folder, settings


def rows_of(settings, stage="pretrain", evaluation=False):
    config = config_for(stage, settings)
    task, data = (
        task_for(stage, config),
        eval_sets(config.data)[""] if evaluation else config.data,
    )
    with closing(task.open_data_loader(data, LoaderPlan(0, lambda _: 5, epochs=1))) as loader:
        return task.tokenizer, [next(loader).rows for _ in range(6)]


def text_bytes(tokenizer, rows):
    texts = [tokenizer.decode(row.input_ids[row.loss_mask], skip_special_tokens=True) for row in rows]
    return len("".join(texts).encode())


def test_every_step_has_one_line_with_the_documented_fields(run):
    lines = metrics(run[0])
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert [line["tokens"] for line in lines] == [160 * step for step in range(1, 7)]
    for line in lines:
        assert line["skipped"] is False and line["lr"] == 1e-3
        assert re.fullmatch("[0-9a-f]{16}", line["batch_hash"])
        assert min(line["loss"], line["grad_norm"], line["tokens_per_s"]) > 0
        assert 0 <= line["data_wait"] <= 1 and 0.05 < line["peak_memory_gib"] < 8
    evaluations = metrics(run[0], "eval_loss")
    assert [line["step"] for line in evaluations] == [3, 6]
    assert all(line["eval_tokens"] > 0 and line["eval_z_loss"] > 0 for line in evaluations)


def test_utilisation_counts_every_ranks_real_documents(run):
    so_far, parameters = 0, AutoModelForCausalLM.from_config(tiny_config("llama")).num_parameters()
    for line, rows in zip(metrics(run[0]), rows_of(run[1])[1], strict=True):
        documents = [
            part for row in rows for part in np.split(row.input_ids, np.flatnonzero(row.position_ids == 0))
        ]
        targets = sum(row.loss_mask.sum() for row in rows)
        flops = training_flops(tiny_config("llama"), [len(each) for each in documents], targets)
        so_far += flops
        assert (line["flops"], line["parameters"]) == (so_far, parameters)
        seconds = 160 / line["tokens_per_s"]
        assert line["tflops"] * 1e12 * seconds * 2 == pytest.approx(flops, rel=1e-4)
        assert line["mfu"] == line["tflops"] / PEAK


def test_bits_per_byte_divides_the_cross_entropy_by_the_targets_text(run):
    tokenizer, batches = rows_of(run[1])
    for line, rows in zip(metrics(run[0]), batches, strict=True):
        nats = line["cross_entropy"] * sum(row.loss_mask.sum() for row in rows)
        assert line["bits_per_byte"] == pytest.approx(nats / math.log(2) / text_bytes(tokenizer, rows))
    rows = [row for batch in rows_of(run[1], evaluation=True)[1] for row in batch]
    last = metrics(run[0], "eval_loss")[-1]
    bits = last["eval_loss"] * last["eval_tokens"] / math.log(2)
    assert last["eval_bits_per_byte"] == pytest.approx(bits / text_bytes(tokenizer, rows))


def test_tensorboard_has_each_step_once_after_a_resume(run):
    events = EventAccumulator(str(run[0] / "tensorboard")).Reload()
    for key in ("loss", "eval_loss", "mfu"):
        assert [each.step for each in events.Scalars(key)] == [line["step"] for line in metrics(run[0], key)]
        assert [each.value for each in events.Scalars(key)] == pytest.approx(column(run[0], key))


def test_the_log_tells_the_runs_story_once_and_in_plain_text(run):
    log = (run[0] / "train.log").read_text()
    assert re.search(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d INFO Training [\d,]+ parameters with FSDP", log, re.M)
    assert log.count(f"step 6  loss {column(run[0], 'loss')[-1]:.4f}") == 1
    assert all(
        words in log for words in ("Stopped at step 4", "Resuming from", "eval_loss", "Finished at step 6")
    )
    assert "\r" not in log and "\x1b" not in log


def test_the_profiler_traces_the_chosen_steps_alone(run):
    (path,) = (run[0] / "profile").iterdir()
    assert path.name == "steps_2-3.json.gz"
    names = [event.get("name", "") for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]]
    assert names.count("aten::embedding") == 2


def test_pairs_count_their_prompt_once_and_an_unknown_device_has_no_utilisation(assets, tmp_path):
    settings = settings_for(assets, "dpo", tmp_path, {"train.max_steps": 1})
    train(1, "dpo", settings)
    (line,), rows, config = metrics(tmp_path), rows_of(settings, "dpo")[1][0], tiny_config("llama")
    answers = [(len(row.prompt), len(answer)) for row in rows for answer in (row.chosen, row.rejected)]
    targets = sum(row.chosen_mask.sum() + row.rejected_mask.sum() for row in rows)
    both = training_flops(config, [prompt + answer for prompt, answer in answers], targets)
    flops = both - training_flops(config, [len(row.prompt) for row in rows], 0)
    assert line["tflops"] * 1e12 * line["tokens"] / line["tokens_per_s"] == pytest.approx(flops, rel=1e-4)
    assert not {"mfu", "bits_per_byte"} & line.keys()


def count_agreements(runs):
    gather, calls, counts = Ranks._gather, [], []
    Ranks._gather = lambda self, tensor: calls.append(None) or gather(self, tensor)
    for settings in runs:
        train_here("pretrain", settings)
        counts.append(len(calls) - sum(counts))
    return counts


def test_a_step_that_is_not_logged_makes_only_its_opening_agreement(assets, tmp_path):
    runs = [
        settings_for(assets, "pretrain", tmp_path / str(steps), {"train.max_steps": steps, "log.every": 100})
        for steps in (2, 7)
    ]
    ((short, long),) = run_on_ranks(1, count_agreements, runs)
    assert long - short == 5
