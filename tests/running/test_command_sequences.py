"""Random sequences of commands and kills, over folders in which a user keeps files and links."""

import itertools
import os
import shutil
import sys
import tempfile
import threading
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from safetensors.torch import load_file
from tqdm import tqdm

import megatrain
from megatrain.checkpoint.reader import Checkpoint
from megatrain.cli.main import main
from tests.killing import survives
from tests.ranks import run_on_ranks
from tests.runs import assert_identical, settings_for

KINDS = {
    "full": ("sft", {}),
    "lora": ("sft", {"lora.rank": 2}),
    "dpo": ("dpo", {}),
    "distill": ("distill", {}),
}
QUICK = {"train.batch_size": 1, "model.fast_path": False, "checkpoint.every": 1, "checkpoint.keep": 2}
BESIDE_A_NEW_RUN = ["train.log", "config.yaml", "status.json", ".lock", "base/config.json", "teacher"]
BESIDE_A_NEW_RUN += ["CHECKPOINTS/latest", "CHECKPOINTS/NEXT/state.json", "CHECKPOINTS/NEXT"]
# Some are new files, and some take the place of the run's own.
IN_A_RUN = ["metrics.jsonl", "bad_rows.jsonl", "train.log", "status.json", "final", "final/model.gguf"]
IN_A_RUN += ["final/config.json", "final/model.safetensors", "final/notes/a.md", "CHECKPOINTS/latest"]
IN_A_RUN += ["CHECKPOINTS/LAST/notes.txt", "CHECKPOINTS/LAST/model/notes.txt", "CHECKPOINTS/NEXT/state.json"]
IN_A_RUN += ["CHECKPOINTS/EARLIER/rank_00000_0.safetensors", "CHECKPOINTS/EARLIER/model", "CHECKPOINTS/NEXT"]

any_run = st.integers(0, 20)
kills = st.none() | st.sampled_from(range(90))
forms = st.sampled_from(["file", "link to a file", "link to a folder"])


@dataclass
class Run:
    folder: Path
    stage: str
    settings: dict
    steps: int
    has_result: bool = True
    """`final/` is as a finished run wrote it."""

    @property
    def checkpoints(self):
        return Path(self.settings.get("checkpoint.dir") or self.folder / "checkpoints")

    def train(self, **changes):
        own = {"output_dir": str(self.folder), "train.max_steps": self.steps}
        assert megatrain.train(self.stage, self.settings | own | changes).step == self.steps


class Evening(RuleBasedStateMachine):
    places: ClassVar[set] = set()
    """The kinds of folder that any sequence has made."""

    def __init__(self, assets, parent):
        super().__init__()
        self.assets, self.root = assets, Path(tempfile.mkdtemp(dir=parent))
        self.runs, self.numbers, self.planted, self.targets = [], itertools.count(), set(), {}

    def new_place(self, kind):
        self.places.add(kind)
        return self.root / f"{kind}{next(self.numbers)}"

    def pick(self, index):
        return self.runs[index % len(self.runs)]

    def new_run(self, folder, kind, start, is_outside):
        stage, changes = KINDS[kind]
        changes = changes | QUICK | {"distill.teacher" if kind == "distill" else "model.path": str(start)}
        changes |= {"checkpoint.dir": str(self.new_place("storage"))} if is_outside else {}
        return Run(folder, stage, settings_for(self.assets, stage, folder, changes), 2)

    def start(self, run, kill, **changes):
        """After a kill, the user gives the same command again."""
        if not survives(partial(run.train, **changes), self.root, kill):
            self.no_planted_byte_is_lost()
            run.train(**changes)
        self.runs.append(run)

    def put(self, run, name, form, step):
        steps = {"EARLIER": step - 1, "LAST": step, "NEXT": step + 1}
        parts = [f"step_{steps[part]:06d}" if part in steps else part for part in name.split("/")]
        path = Path(run.checkpoints, *parts[1:]) if parts[0] == "CHECKPOINTS" else Path(run.folder, *parts)
        if any(parent.is_symlink() or parent.is_file() for parent in path.parents):
            return
        if os.path.lexists(path):  # The user's own doing, so nothing is deleted.
            path.rename(self.new_place("put away"))
        path.parent.mkdir(parents=True, exist_ok=True)
        self.places.add("planted")
        content = f'{{"step": 99, "planted": {next(self.numbers)}}}\n'.encode()
        self.planted.add(content)
        if form == "file":
            path.write_bytes(content)
            return
        (target := self.new_place("target")).mkdir()
        (target / "config.json").write_bytes(content)
        self.targets[target] = content
        path.symlink_to(target if form == "link to a folder" else target / "config.json")

    @initialize()
    def first_run(self):
        self.start(self.new_run(self.new_place("run"), "full", self.assets / "llama", False), None)

    @rule(
        parent=any_run,
        kind=st.sampled_from(list(KINDS)),
        from_final=st.booleans(),
        is_outside=st.booleans(),
        there=st.lists(st.tuples(st.sampled_from(BESIDE_A_NEW_RUN), forms), max_size=3),
        kill=kills,
    )
    def train(self, parent, kind, from_final, is_outside, there, kill):
        parent = self.pick(parent)
        start = parent.folder / "final" if from_final and parent.has_result else parent.folder
        run = self.new_run(self.new_place("run"), kind, start, is_outside)
        for name, form in there:
            self.put(run, name, form, 0)
        self.start(run, kill)

    @rule(index=any_run, more=st.integers(1, 3), kill=kills)
    def extend(self, index, more, kill):
        run = self.pick(index)
        run.steps += more
        run.has_result = survives(run.train, self.root, kill)

    @rule(index=any_run, kill=kills)
    def start_a_branch(self, index, kill):
        parent = self.pick(index)
        changes = {"resume": str(parent.folder), "checkpoint.dir": None}
        self.start(
            Run(self.new_place("branch"), parent.stage, parent.settings | changes, parent.steps + 1), kill
        )

    @rule(
        index=any_run,
        kind=st.sampled_from(list(KINDS)),
        start=st.sampled_from([None, ".", "final"]),
        kill=kills,
    )
    def start_afresh(self, index, kind, start, kill):
        earlier = self.pick(index)
        folder, start = earlier.folder, "." if start == "final" and not earlier.has_result else start
        number = len(list(folder.glob("earlier_*"))) + 1
        run = self.new_run(folder, kind, folder / start if start else self.assets / "llama", False)
        self.start(run, kill, resume="never")
        earlier.folder = folder / f"earlier_{number}"

    @rule(index=any_run, kill=st.none() | st.integers(0, 8))
    def export(self, index, kill):
        run, out = self.pick(index), self.new_place("export")
        command = partial(main, ["export", str(run.folder), str(out)])
        if not survives(command, self.root, kill) and not out.exists():
            command()
        assert load_file(out / "model.safetensors")

    @rule(index=any_run, by_copying=st.booleans())
    def move(self, index, by_copying):
        old, new = self.pick(index).folder, self.new_place("moved")
        if by_copying:  # As `cp -r` does, with new times.
            shutil.copytree(old, new, symlinks=True, copy_function=shutil.copyfile)
            shutil.rmtree(old)
        else:
            old.rename(new)
        for run in self.runs:
            if run.folder.is_relative_to(old):
                run.folder = new / run.folder.relative_to(old)

    @rule(index=any_run, things=st.lists(st.tuples(st.sampled_from(IN_A_RUN), forms), min_size=1, max_size=4))
    def plant(self, index, things):
        run = self.pick(index)
        step = Checkpoint.open(run.folder).state["progress"]["step"]
        for name, form in things:
            self.put(run, name, form, step)
            run.has_result &= not name.startswith("final")

    @invariant()
    def no_planted_byte_is_lost(self):
        files = (Path(parent, name) for parent, _, names in os.walk(self.root) for name in names)
        found = {path.read_bytes() for path in files if path.is_file() and path.stat().st_size < 100}
        assert self.planted - found == set()
        for target, content in self.targets.items():
            assert {path.name: path.read_bytes() for path in target.iterdir()} == {"config.json": content}

    def teardown(self):
        if sys.exception():
            return
        for run in self.runs:
            main(["export", str(run.folder), str(self.new_place("export"))])
            before = Checkpoint.open(run.folder).state
            replace(run, steps=run.steps + 1).train()
            after = Checkpoint.open(run.folder).state
            assert (after["run"], after["model"]) == (before["run"], before["model"])
            assert "Resuming from" in (run.folder / "train.log").read_text().split("Training ")[-1]
            main(["export", str(run.folder), str(out := self.new_place("export"))])
            assert_identical(*(load_file(each / "model.safetensors") for each in (out, run.folder / "final")))
        self.no_planted_byte_is_lost()
        shutil.rmtree(self.root)


def spend_evenings(assets, folder, first_seed, evenings, commands):
    tqdm.set_lock(threading.RLock())  # Its own is shared with a fork, which may be killed while it holds it.
    plan = settings(
        max_examples=evenings,
        stateful_step_count=commands,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    # Hypothesis begins with its simplest sequences, and another version may draw others from a seed.
    for number in itertools.count(first_seed):
        run_state_machine_as_test(seed(number)(lambda: Evening(assets, folder)), settings=plan)
        if Evening.places >= {"run", "moved", "branch", "export", "planted"}:
            return


@pytest.mark.parametrize(
    ("first_seed", "evenings", "commands"),
    [(148, 3, 10), *(pytest.param(number, 8, 12, marks=pytest.mark.sweep) for number in (1, 2, 3))],
)
def test_no_planted_byte_is_lost_and_every_run_still_resumes_and_exports(
    assets, tmp_path, first_seed, evenings, commands
):
    run_on_ranks(1, spend_evenings, assets, tmp_path, first_seed, evenings, commands, timeout_s=1500)
