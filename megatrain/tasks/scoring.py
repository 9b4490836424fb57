"""Scoring a model on data with a stage's loss, outside any run."""

from typing import Any

from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.loading import Settings, flatten, merge
from megatrain.config.resolve import resolve_config
from megatrain.config.stages import STAGES
from megatrain.distributed.mesh import join_mesh
from megatrain.errors import UserError
from megatrain.monitor.console import messages_on_terminal
from megatrain.tasks import load_task
from megatrain.training.evaluation import Evaluator
from megatrain.training.intake import BadRowBook, Intake
from megatrain.training.run_state import RunState
from megatrain.training.runtime import Runtime

# What a run's checkpoint lends to its own scoring: the settings that decide the rows and the loss.
_LENT = ("data", "chat", "dpo", "rl", "seed")


def score_model(stage: str | None, model: str | None, explicit: Settings) -> dict[str, Any] | None:
    """Collective. The figures, on the first rank."""
    given = flatten(explicit)
    model = model or given.get("model.path")
    if not model:
        raise UserError("give the model to score: megatrain eval MODEL --data.eval FILES")
    checkpoint = Checkpoint.find(model)
    saved = checkpoint.state if checkpoint else {}
    stage = stage or (saved["stage"] if saved.get("stage") in STAGES else "pretrain")
    task = load_task(stage)
    lent = {key: value for key, value in saved.get("config", {}).items() if key in _LENT}
    settings = merge(lent if saved.get("stage") == task.describe_stage().name else {}, explicit)
    settings = merge(settings, {"model": {"path": model, "from_scratch": False}, "resume": "never"})
    settings.pop("lora", None)  # A LoRA checkpoint is read merged.
    data = settings.setdefault("data", {})
    if any(key.startswith("data.eval") for key in given):
        data |= {"eval": explicit["data"]["eval"], "held_out": 0}
    if not (data.get("eval") or data.get("held_out")):
        raise UserError("data.eval is not set; give the files to score the model on")
    data["train"] = data.get("train") or "unused"
    config = resolve_config(task.describe_stage(), settings)
    if stage == "dpo" and config.dpo.loss != "simpo":
        raise UserError(
            "DPO's loss needs the run's reference model, so set data.eval in the run itself; "
            "--dpo.loss simpo ranks the pairs by this model alone"
        )

    mesh = join_mesh(config.device, config.distributed.timeout.amount)
    with messages_on_terminal(mesh.world.is_first):
        with mesh.world.together():
            task.configure_run(config)
        learners, bad_rows = (
            task.build_learners(Runtime(config, mesh)),
            BadRowBook(config.data.max_bad_rows, None),
        )
        RunState(config, mesh, bad_rows).load_models(learners, None)
        metrics = Evaluator(learners[""], Intake(learners[""], mesh, bad_rows), config, mesh).run(step=0)
    return metrics if mesh.world.is_first else None
