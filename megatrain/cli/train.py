"""Starting a run: `megatrain.train`, and each stage's command."""

import gc
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatrain.cli.main import report_error, summary_of, without_local_rank
from megatrain.cli.settings_help import settings_help
from megatrain.config.loading import Settings, merge, read_layer
from megatrain.config.resolve import read_command, resolve_config
from megatrain.config.schema import Config
from megatrain.config.stages import DEMO_ASSETS, STAGES
from megatrain.distributed.launcher import is_restart, launcher_chain
from megatrain.errors import UserError
from megatrain.tasks import load_task

if TYPE_CHECKING:
    from megatrain.learning.task import Task
    from megatrain.running.run import Outcome

Layer = Mapping[str, Any] | str | os.PathLike[str] | Sequence[str]

_PROGRAM_HELP = """usage: {program} [--config FILE] [--ds_config FILE] [--section.key VALUE ...]

megatrain's docs/configuration.md lists the settings. Run the same command again to resume."""
_HELP = """usage: megatrain {stage} [--config FILE] [--ds_config FILE] [--section.key VALUE ...]

{summary}

  --config FILE        settings in YAML or JSON
  --ds_config FILE     run on DeepSpeed, with your own JSON file or a shipped one such as zero3.json
  --section.key VALUE  any setting, such as these main ones, each shown with its default:

{settings}

With no config, model or data, it runs a demo. Run the same command again to resume.
`--help all` lists every setting, and `--help SECTION` those of a section, such as optim."""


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
        print(_PROGRAM_HELP.format(program=sys.argv[0]))
        raise SystemExit(0)
    try:
        with leaving_the_world():
            return _train(task, merge(*map(read_layer, layers)), is_program=True)
    except UserError as error:
        report_error(str(error))
        raise SystemExit(2) from None


def command(stage: str, arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        topic = next((b for a, b in pairwise(arguments) if a in ("-h", "--help") and b[:1] != "-"), None)
        settings, summary = settings_help(STAGES[stage], topic), summary_of(stage)
        print(settings if topic else _HELP.format(stage=stage, summary=summary, settings=settings))
        return
    launcher_chain()  # Now, since the launcher could end during the slow imports.
    config, explicit, is_demo = read_command(stage, arguments)
    _import_libraries()
    with leaving_the_world():
        if is_demo:
            _demo(stage, config, explicit)
        else:
            _run(load_task(stage), config, is_program=True)


def _import_libraries() -> None:
    """Their millions of objects never die, so collecting garbage among them only takes time."""
    if "megatrain.running.run" in sys.modules:
        return
    gc.disable()
    import_module("megatrain.running.run")
    gc.freeze()
    gc.enable()


def _train(task: "Task | str", explicit: Settings, is_program: bool) -> "Outcome":
    from megatrain.learning.task import Task

    task = load_task(task) if isinstance(task, str) else task
    if not isinstance(task, Task):
        raise UserError(f"the task must be an instance of a megatrain.Task, or a stage's name, not {task!r}")
    return _run(task, resolve_config(task.describe_stage(), explicit), is_program)


def _run(task: "Task", config: Config, is_program: bool) -> "Outcome":
    from megatrain.learning.language_task import LanguageTask
    from megatrain.planning.automatic import planned_micro_batch, with_planned_splits
    from megatrain.running.run import run_task

    if config.resume == "never" and is_restart():
        config = config.model_copy(update={"resume": "auto"})
    if config.parallel.auto and isinstance(task, LanguageTask):
        config = with_planned_splits(task, config)
    fit = partial(planned_micro_batch, task) if isinstance(task, LanguageTask) else None
    return run_task(task, config, resume_command(config) if is_program else None, fit)


def _demo(name: str, config: Config, explicit: Settings) -> "Outcome":
    """It first trains the model that it starts from."""
    from megatrain.distributed.mesh import join_mesh
    from megatrain.workflows.demo import make_assets, print_samples

    stage = STAGES[name]
    world = join_mesh(config.device, config.distributed.timeout.amount).world
    world.on_rank_zero(lambda: make_assets(Path(DEMO_ASSETS)))
    if (earlier := stage.demo_starts_from) and not Path(str(config.model.path), "final").exists():
        shared: Settings = {
            key: explicit[key] for key in ("engine", "ds_config", "device") if key in explicit
        }
        if not (outcome := _demo(earlier, resolve_config(earlier, shared, is_demo=True), shared)).finished:
            return outcome
    outcome = _run(load_task(name), config, is_program=True)
    if outcome.final and stage.demo_prompts and world.is_first:
        print_samples(outcome.final, stage.demo_prompts, chat=name != "pretrain")
    return outcome


@contextmanager
def leaving_the_world() -> Iterator[None]:
    import torch.distributed as dist

    from megatrain.distributed.agreement import PeerFailure
    from megatrain.health.failure import LostContact, RunFailed

    try:
        yield
    except (RunFailed, PeerFailure) as failure:
        report_error(str(failure), on_any_rank=isinstance(failure, LostContact))
        sys.stdout.flush()
        os._exit(1)  # An orderly exit would wait for collectives that the other ranks will never finish.
    if dist.is_initialized():
        dist.destroy_process_group()


def resume_command(config: Config) -> str:
    """This command again. The launcher's own options aren't known here, so it names an equivalent one."""
    words = without_local_rank(sys.argv[1:])
    if config.resume == "never":
        words += ["--resume", "auto"]
    if config.train.stop_after is not None:
        words += ["--train.stop_after", "null"]
    is_script = sys.argv[0].endswith(".py") and Path(sys.argv[0]).name != "__main__.py"
    program = [sys.argv[0]] if is_script else ["-m", "megatrain"]
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    local = os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE"))
    if ranks == 1:
        return shlex.join(["python", *program, *words])
    if str(ranks) == local:
        return shlex.join(["torchrun", "--nproc-per-node", local, *program, *words])
    return f"your launcher, with {shlex.join([*program, *words])}"


pretrain, sft, dpo, reward, rl, distill = (partial(command, stage) for stage in STAGES)
