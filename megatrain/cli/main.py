"""The `megatrain` command: finds the subcommand and turns user errors into exit status 2."""

import difflib
import importlib
import os
import sys
import time
import traceback
from collections.abc import Sequence

from megatrain.errors import UserError, shown
from megatrain.monitor.console import warnings_outside_a_run

# A launcher kills all ranks when one exits, perhaps before the first has said why.
_TIME_TO_SPEAK_S = 2

# name: ("module:function" in this package, summary). The function takes the remaining arguments.
COMMANDS = {
    "pretrain": ("train:pretrain", "train a language model on raw text"),
    "sft": ("train:sft", "fine-tune on conversations"),
    "dpo": ("train:dpo", "tune on preference pairs"),
    "reward": ("train:reward", "train a reward model on preference pairs"),
    "rl": ("train:rl", "raise a reward with GRPO or PPO"),
    "distill": ("train:distill", "train a student to match a teacher's predictions"),
    "plan": ("plan:plan", "estimate a run's memory and time, and recommend a layout"),
    "run": ("run:run", "run a pipeline's stages in order, each from the one before"),
    "eval": ("evaluate:evaluate", "score a model on data or benchmarks"),
    "generate": ("generate:generate", "sample from a model, or chat with it"),
    "export": ("convert:export", "write a checkpoint as a Hugging Face folder"),
    "import": ("convert:import_", "turn another trainer's DeepSpeed or FSDP checkpoint into one of ours"),
    "average": ("convert:average", "average the weights of checkpoints"),
    "inspect": ("inspect:inspect", "describe a checkpoint, and verify it"),
    "data": ("data:data", "show the rows that a stage trains on, or their statistics"),
    "tokenizer": ("tokenizer:tokenizer", "train a SentencePiece tokenizer"),
    "report": ("report:report", "draw the curves of runs in one HTML page"),
    "doctor": ("doctor:doctor", "check versions, devices and a collective across the ranks"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    # Launchers put this before the subcommand; the same number is in the environment.
    words = [word for word in words if not word.startswith(("--local_rank=", "--local-rank="))]
    if not words or words[0] in ("-h", "--help"):
        print(_usage())
        return
    if arguments is None:
        sys.excepthook = lambda *error: sys.stderr.write(shown("".join(traceback.format_exception(*error))))
    try:
        with warnings_outside_a_run():
            _run(words[0], words[1:])
    except UserError as error:
        report_error(str(error))
        raise SystemExit(2) from None


def say(message: str) -> None:
    print(shown(message), flush=True)


def report_error(message: str, on_any_rank: bool = False) -> None:
    """Once for each host."""
    if on_any_rank or os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"error: {shown(message)}", file=sys.stderr, flush=True)
    else:
        time.sleep(_TIME_TO_SPEAK_S)


def _run(command: str, arguments: list[str]) -> None:
    if command not in COMMANDS:
        nearest = difflib.get_close_matches(command, COMMANDS, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else "see megatrain --help"
        raise UserError(f"unknown command {command!r}; {hint}")
    module, function = COMMANDS[command][0].split(":")
    getattr(importlib.import_module(f"megatrain.cli.{module}"), function)(arguments)


def _usage() -> str:
    lines = [f"  {name:<10} {summary}" for name, (_, summary) in COMMANDS.items()]
    return "\n".join(["usage: megatrain COMMAND [--help] ...", "", *lines])
