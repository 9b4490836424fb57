"""Runs on real ranks to which something happens at a chosen moment, and how they end."""

import json
import os
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from megatrain.cli.main import main
from megatrain.errors import UserError
from megatrain.learning.learner import Learner
from tests.ranks import run_on_ranks, started_ranks
from tests.runs import as_flags, assert_identical, column, metrics, tensors, train_here


@dataclass(frozen=True)
class Incident:
    """`action` runs on one rank, just before it trains on (or scores) its share of a step."""

    step: int
    action: Callable[[], object]
    rank: int = 0
    during: str = "train"

    @contextmanager
    def awaited(self):
        original = getattr(Learner, self.during)

        def interrupted(learner, share, *arguments):
            if share.step == self.step and int(os.environ["RANK"]) == self.rank:
                self.action()
            return original(learner, share, *arguments)

        with patch.object(Learner, self.during, interrupted):
            yield


def attempt(ranks, *runs, stage="pretrain"):
    """In one launch, each run's `UserError` or None. A run may be `(settings, incident)`, or a function."""
    errors = run_on_ranks(ranks, _attempt_here, stage, runs)
    assert errors == errors[:1] * ranks, "every rank ends the same way"
    return errors[0]


def _attempt_here(stage, runs):
    errors = []
    for run in runs:
        if callable(run):
            run()
            continue
        try:
            if isinstance(run, tuple):
                with run[1].awaited():
                    train_here(stage, run[0])
            else:
                train_here(stage, run)
            errors.append(None)
        except UserError as error:
            errors.append(str(error))
    return errors


def run_command(ranks, settings, incident=None, environment=None):
    """`megatrain pretrain` on each rank: their exit statuses and their outputs."""
    with started_ranks(ranks, command_here, settings, incident, environment) as (processes, folder):
        wait_for(lambda: not any(process.is_alive() for process in processes))
        outputs = [(folder / f"{rank}.output").read_text() for rank in range(ranks)]
        assert not [path.read_text() for path in folder.glob("*.error")]
        return [process.exitcode for process in processes], outputs


def command_here(settings, incident=None, environment=None):
    os.environ.update(environment or {})
    arguments = ["pretrain", *as_flags(settings)]
    with patch("sys.argv", ["megatrain", *arguments]), (incident or Incident(-1, int)).awaited():
        main(arguments)


def signal_self(number):
    os.kill(os.getpid(), number)


def wait_for(condition, patience_s=150):
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def records(folder, name):
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


def last_step(folder):
    """Of a run that may be live, or may not have begun."""
    path = Path(folder, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return json.loads(lines[-1])["step"] if lines else 0


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").glob("step_??????"))


def log_of(folder):
    return Path(folder, "train.log").read_text()


def assert_same_run(actual, expected):
    """Every line of the metrics but for its timings, and every tensor, bit for bit."""
    timeless = ("step", "loss", "grad_norm", "lr", "tokens", "skipped", "batch_hash", "epoch", "eval_loss")
    lines = [
        [[line.get(key) for key in timeless] for line in metrics(run, "step")] for run in (actual, expected)
    ]
    assert lines[0] == lines[1], actual
    steps = column(actual, "loss")
    assert [line["step"] for line in metrics(actual)] == list(range(1, len(steps) + 1))
    assert_identical(tensors(actual, ""), tensors(expected, ""))
