"""`megatrain pretrain`, `sft`, `dpo`, `reward` and `rl`."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from megatrain.cli.main import COMMANDS, report_error
from megatrain.config.resolve import read_request
from megatrain.config.schema import Config
from megatrain.distributed.launcher import is_restart, launcher_chain

_HELP = """usage: megatrain {stage} [--config FILE] [--ds_config FILE] [--section.key VALUE ...]

{summary}.

  --config FILE        settings in YAML or JSON
  --ds_config FILE     run on DeepSpeed, with your own JSON file or a shipped one such as zero3.json
  --section.key VALUE  any setting, such as --model.path, --data.train, --output_dir or --optim.lr

With no config, model or data, it runs a demo. Run the same command again to resume.
docs/configuration.md lists the settings."""


def train(stage: str, arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(_HELP.format(stage=stage, summary=COMMANDS[stage][1].capitalize()))
        return
    launcher_chain()  # Now, since the launcher could end during the slow imports.
    request = read_request(stage, arguments)
    if request.config.resume == "never" and is_restart():
        request = read_request(stage, [*arguments, "--resume", "auto"])
    with leaving_the_world():
        from megatrain.planning.automatic import fit_micro_batch
        from megatrain.tasks.running import train_stage

        train_stage(request, resume_command(request.config), fit_micro_batch)


@contextmanager
def leaving_the_world() -> Iterator[None]:
    import torch.distributed as dist

    from megatrain.distributed.agreement import PeerFailure
    from megatrain.training.failure import LostContact, RunFailed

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
    words = [word for word in sys.argv[1:] if not word.startswith(("--local_rank=", "--local-rank="))]
    if config.resume == "never":
        words += ["--resume", "auto"]
    if config.train.stop_after is not None:
        words += ["--train.stop_after", "null"]
    is_script = sys.argv[0].endswith(".py") and Path(sys.argv[0]).name != "__main__.py"
    program = [sys.argv[0]] if is_script else ["-m", "megatrain"]
    ranks, local = (
        int(os.environ.get("WORLD_SIZE", 1)),
        os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE")),
    )
    if ranks == 1:
        return shlex.join(["python", *program, *words])
    if str(ranks) == local:
        return shlex.join(["torchrun", "--nproc-per-node", local, *program, *words])
    return f"your launcher, with {shlex.join([*program, *words])}"


pretrain, sft, dpo, reward, rl = (
    partial(train, stage) for stage in ("pretrain", "sft", "dpo", "reward", "rl")
)
