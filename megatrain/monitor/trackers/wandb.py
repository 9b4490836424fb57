"""Weights & Biases."""

import sys
from collections.abc import Mapping
from pathlib import Path

import wandb

from megatrain.errors import without_secrets
from megatrain.monitor.trackers.background import Samples, TrackedRun

# Without a key, the client asks for one on the terminal, where nobody may be watching.
_LOGIN_TIMEOUT_S = 30


class WandbTracker:
    def __init__(self, run: TrackedRun) -> None:
        self._run = wandb.init(
            project=run.config.log.project,
            entity=run.config.log.entity,
            name=run.name,
            id=run.earlier_id,
            resume="allow" if run.earlier_id else None,
            dir=run.folder,
            reinit="create_new",
            settings=wandb.Settings(
                console="off",
                quiet=True,
                login_timeout=_LOGIN_TIMEOUT_S,
                x_disable_meta=without_secrets(sys.argv) != sys.argv,  # Its metadata holds the command line.
            ),
        )
        if self._run.disabled:
            raise ConnectionError("it has no login, or is disabled; run `wandb login` or set WANDB_API_KEY")
        self.id = self._run.id
        self._run.config.update(run.config.model_dump(mode="json"), allow_val_change=True)
        # The client's own counter only rises, so it would drop the steps that a resume runs again.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({**values, "step": step})

    def write_samples(self, step: int, samples: Samples) -> None:
        columns = list(dict.fromkeys(key for sample in samples for key in sample))
        rows = [[str(sample.get(key, "")) for key in columns] for sample in samples]
        self._run.log({"samples": wandb.Table(columns=[*columns], data=rows), "step": step})

    def upload(self, folder: Path) -> None:
        artifact = wandb.Artifact(f"{'model' if folder.name == 'final' else 'checkpoint'}-{self.id}", "model")
        artifact.add_dir(str(folder), skip_cache=True)
        self._run.log_artifact(artifact, aliases=["latest", folder.name])

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))
