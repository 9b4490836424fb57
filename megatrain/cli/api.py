"""`megatrain.train`: a built-in stage or a user's task, from Python."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from megatrain.cli.main import report_error
from megatrain.cli.train import leaving_the_world, resume_command
from megatrain.config.loading import Settings, merge, read_layer
from megatrain.config.resolve import Request, resolve_config
from megatrain.distributed.launcher import is_restart, launcher_chain
from megatrain.errors import UserError

if TYPE_CHECKING:
    from megatrain.tasks.custom.task import Task
    from megatrain.training.run import Outcome

Layer = Mapping[str, Any] | str | os.PathLike[str] | Sequence[str]

_HELP = """usage: {program} [--config FILE] [--ds_config FILE] [--section.key VALUE ...]

megatrain's docs/configuration.md lists the settings. Run the same command again to resume."""


def train(task: "Task | str", config: Layer, *overrides: Layer) -> "Outcome":
    """Train, or go on training, on every rank that a launcher started, or in this process alone.

    `task` is a `megatrain.Task`, or a built-in stage's name such as `"sft"`. `config` and each override is a
    mapping, the path of a YAML or JSON file, or a list of command-line words; later ones win.

    A mistake raises `UserError`. Given words, the call is taken for a whole program: it answers `--help`,
    prints a mistake and exits with status 2, and leaves the process group when it ends.
    """
    layers = (config, *overrides)
    word_lists = [layer for layer in layers if isinstance(layer, list | tuple)]
    launcher_chain()  # Now, since the launcher could end during the slow imports.
    if not word_lists:
        return _train(task, merge(*map(read_layer, layers)), is_program=False)
    if any(word in ("-h", "--help") for words in word_lists for word in words):
        print(_HELP.format(program=sys.argv[0]))
        raise SystemExit(0)
    try:
        with leaving_the_world():
            return _train(task, merge(*map(read_layer, layers)), is_program=True)
    except UserError as error:
        report_error(str(error))
        raise SystemExit(2) from None


def _train(task: "Task | str", explicit: Settings, is_program: bool) -> "Outcome":
    if explicit.get("resume") in ("never", False) and is_restart():
        explicit = explicit | {"resume": "auto"}
    if isinstance(task, str):
        config = resolve_config(task, explicit)
        from megatrain.planning.automatic import fit_micro_batch
        from megatrain.tasks.running import train_stage

        request = Request(task, config, explicit, is_demo=False)
        return train_stage(request, resume_command(config) if is_program else None, fit_micro_batch)
    from megatrain.tasks.custom.running import custom_config, train_custom

    config = custom_config(explicit)
    return train_custom(task, config, resume_command(config) if is_program else None)
