"""Tiny sweeps, which either train or have their results made up."""

import json

import yaml

from megatrain.cli.main import main
from megatrain.monitor.run_folder import RunFolder
from megatrain.workflows.launching import Launcher
from megatrain.workflows.running import prepare_folder
from megatrain.workflows.sweep.grid import read_sweep
from megatrain.workflows.sweep.running import run_sweep
from tests.ranks import started_ranks
from tests.runs import settings_for


class ForkingLauncher(Launcher):
    """Runs the real command without the seconds that a new interpreter takes."""

    def __init__(self):
        super().__init__()
        self.launched = []

    def launch(self, words, ranks, launcher, variables, output):
        self.launched.append(words)
        with started_ranks(ranks, main, words[1:]) as (processes, folder):
            for process in processes:
                process.join(200)
            print((folder / "0.output").read_text())
            return max(process.exitcode for process in processes)


def write_sweep(assets, folder, grid, shared=None, stage="pretrain", **top):
    settings = settings_for(
        assets, stage, folder, {"data.eval": str(assets / "text_eval.jsonl")} | (shared or {})
    )
    del settings["output_dir"]
    content = {"output_dir": str(folder / "out"), "stage": stage, "shared": settings, "grid": grid}
    (folder / "sweep.yaml").write_text(yaml.safe_dump(content | top, sort_keys=False))
    return folder / "sweep.yaml"


def written(folder):
    return json.loads((folder / "out/sweep.json").read_text())


def run(assets, folder, grid, shared=None, **top):
    """The commands that it launched, and `sweep.json`."""
    launcher = ForkingLauncher()
    run_sweep(read_sweep(write_sweep(assets, folder, grid, shared, at_once=1, **top)), launcher)
    return launcher.launched, written(folder)


def make_up(path, figures):
    """Finishes each run with the metrics that `figures` gives for its config, and reports on them."""
    sweep = read_sweep(path)
    for each in sweep.runs:
        prepare_folder(each.stage, each.alone)
        folder, metrics = RunFolder(str(each.stage.folder)), figures(each.config)
        folder.final.mkdir()
        (folder.final / "tokenizer.json").write_text(metrics.pop("tokenizer", ""))
        folder.write_config(each.config.model_dump(mode="json"))
        folder.append("metrics.jsonl", [{"step": 1, "loss": 1.0} | metrics])
        folder.write_status("finished", 1)
    run_sweep(sweep, Launcher())
    return written(path.parent)
