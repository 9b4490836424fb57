"""Training or scoring a stage, from its request."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from megatrain.config.schema import Config
from megatrain.distributed.world import World, join_world
from megatrain.stages.catalog import DEMO_ASSETS, stage_named
from megatrain.stages.chat_date import with_fixed_date
from megatrain.stages.settings import Request, resolve_config
from megatrain.training.run import Outcome, run_task


def train_stage(
    request: Request, resume_command: str | None = None, fit: Callable[..., int] | None = None
) -> Outcome:
    """`fit` is a `MicroBatchFit` that first takes the stage and its configuration."""
    config, stage = request.config, stage_named(request.stage)
    world = join_world(config.device, config.distributed.timeout.amount)
    if request.is_demo:
        prepare_demo(world)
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
        config = with_fixed_date(config, world.ranks)
    task, own_fit = (
        make_task(request.stage, config, world),
        partial(fit, request.stage, config) if fit else None,
    )
    outcome = run_task(task, config, world, resume_command, own_fit)
    if request.is_demo and outcome.final and stage.demo_prompts and world.ranks.is_first:
        from megatrain.stages.demo.sample import print_samples

        print_samples(outcome.final, stage.demo_prompts, chat=request.stage != "pretrain")
    return outcome


def make_task(stage: str, config: Config, world: World) -> Any:
    with world.ranks.together():
        return stage_named(stage).make_task(config)


def prepare_demo(world: World) -> None:
    from megatrain.stages.demo.assets import make_assets

    world.ranks.first_does(lambda: make_assets(Path(DEMO_ASSETS)))
