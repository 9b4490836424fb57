"""Configuring and training a user's task."""

from megatrain.config.loading import Settings, flatten
from megatrain.config.resolve import layered_config
from megatrain.config.schema import Config
from megatrain.distributed.mesh import join_mesh
from megatrain.errors import UserError
from megatrain.tasks.custom.adapter import CustomTask
from megatrain.tasks.custom.task import Task
from megatrain.training.run import Outcome, run_task

# Whether compiling pays is judged from tokens, which a user's rows don't have.
_DEFAULTS = {"output_dir": "runs/custom", "compile": False}
_REFUSED = {
    ("model.", "lora."): "its model() builds the model",
    ("chat.", "data.seq_len", "data.isolate_documents"): "its encode() makes the rows",
    ("dpo.", "rl.", "train.z_loss"): "its loss() is the whole loss",
    ("log.prompts", "log.sample_tokens"): "its sample() makes the samples",
}
_KEPT = "model.activation_checkpointing"


def custom_config(explicit: Settings) -> Config:
    config = layered_config(_DEFAULTS, explicit)
    if not config.data.train:
        raise UserError("data.train is not set; give a file, a folder, a glob, a URL or hf://name")
    plain = flatten(Config().model_dump(mode="json"))
    for key, value in flatten(config.model_dump(mode="json")).items():
        for prefixes, reason in _REFUSED.items():
            if key.startswith(prefixes) and key != _KEPT and value != plain.get(key):
                raise UserError(f"{key} doesn't apply to a task of your own: {reason}")
    return config


def train_custom(task: Task, config: Config, resume_command: str | None = None) -> Outcome:
    if not isinstance(task, Task):
        raise UserError(f"the task must be an instance of a megatrain.Task, or a stage's name, not {task!r}")
    adapted = CustomTask(task, config)
    return run_task(
        adapted, config, join_mesh(config.device, config.distributed.timeout.amount), resume_command
    )
