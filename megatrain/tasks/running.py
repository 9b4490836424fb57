"""Training or scoring a stage, from its request."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from megatrain.config.resolve import Request, resolve_config
from megatrain.config.schema import Config
from megatrain.config.stages import DEMO_ASSETS, stage_named
from megatrain.distributed.mesh import Mesh, join_mesh
from megatrain.tasks.chat_date import with_fixed_date
from megatrain.training.run import Outcome, run_task


def train_stage(
    request: Request, resume_command: str | None = None, fit: Callable[..., int] | None = None
) -> Outcome:
    """`fit` is a `MicroBatchFit` that first takes the stage and its configuration."""
    config, stage = request.config, stage_named(request.stage)
    mesh = join_mesh(config.device, config.distributed.timeout.amount)
    if request.is_demo:
        prepare_demo(mesh)
    if request.is_demo and stage.demo_starts_from and not Path(str(config.model.path), "final").exists():
        shared = {
            key: value for key, value in request.explicit.items() if key in ("engine", "ds_config", "device")
        }
        earlier = Request(
            stage.demo_starts_from, resolve_config(stage.demo_starts_from, shared, True), shared, True
        )
        if not (outcome := train_stage(earlier, resume_command, fit)).finished:
            return outcome
    if request.stage != "pretrain":
        config = with_fixed_date(config, mesh.world)
    task, own_fit = (
        make_task(request.stage, config, mesh),
        partial(fit, request.stage, config) if fit else None,
    )
    outcome = run_task(task, config, mesh, resume_command, own_fit)
    if request.is_demo and outcome.final and stage.demo_prompts and mesh.world.is_first:
        from megatrain.workflows.demo import print_samples

        print_samples(outcome.final, stage.demo_prompts, chat=request.stage != "pretrain")
    return outcome


def make_task(stage: str, config: Config, mesh: Mesh) -> Any:
    with mesh.world.together():
        return stage_named(stage).make_task(config)


def prepare_demo(mesh: Mesh) -> None:
    from megatrain.workflows.demo import make_assets

    mesh.world.on_rank_zero(lambda: make_assets(Path(DEMO_ASSETS)))
