"""Aim."""

from collections.abc import Mapping
from pathlib import Path

import aim

from megatrain.monitor.trackers.background import Samples, TrackedRun, samples_as_text


class AimTracker:
    def __init__(self, run: TrackedRun) -> None:
        settings = run.config.log
        self._run = aim.Run(
            run.earlier_id,
            repo=settings.aim_repo,
            experiment=settings.project,
            force_resume=True,  # The run folder's lock has shown that the earlier process is gone.
            capture_terminal_logs=False,
        )
        self.id = self._run.hash
        self._run.name = run.name
        self._run["config"] = run.config.model_dump(mode="json")
        if place := settings.aim_artifacts:
            self._run.set_artifacts_uri(
                place if "://" in place else f"file://{Path(place).expanduser().resolve()}"
            )

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._run.track(dict(values), step=step)

    def write_samples(self, step: int, samples: Samples) -> None:
        self._run.track(aim.Text(samples_as_text(samples)), name="samples", step=step)

    def upload(self, folder: Path) -> None:
        self._run.log_artifacts(str(folder), block=True)

    def close(self, has_failed: bool) -> None:
        if has_failed:
            self._run.add_tag("failed")
        elif "failed" in self._run.tags:
            self._run.remove_tag("failed")
        self._run.close()
