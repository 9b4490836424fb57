"""The `megatrain` command: finds the subcommand and turns user errors into exit status 2."""

import argparse
import difflib
import importlib
import os
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from megatrain.errors import UserError, shown
from megatrain.monitor.console import clean_warnings_outside_a_run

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
    "coordcheck": ("coordcheck:coordcheck", "check that activations keep their size as width grows"),
    "run": ("run:run", "run a pipeline's stages in order, each from the one before"),
    "sweep": ("sweep:sweep", "run a grid of settings, and fit the best rate, mix and scaling law"),
    "eval": ("evaluate:evaluate", "score a model on data or benchmarks"),
    "generate": ("generate:generate", "sample from a model, or chat with it"),
    "export": ("convert:export", "write a checkpoint as a Hugging Face folder"),
    "import": ("convert:import_", "turn another trainer's DeepSpeed or FSDP checkpoint into one of ours"),
    "average": ("convert:average", "average the weights of checkpoints"),
    "grow": ("grow:grow", "make a larger model that computes the same: experts, more or wider layers"),
    "inspect": ("inspect:inspect", "describe a checkpoint, and verify it"),
    "data": ("data:data", "show the rows that a stage trains on, or their statistics"),
    "tokenizer": ("tokenizer:tokenizer", "train a SentencePiece tokenizer"),
    "report": ("report:report", "draw the curves of runs in one HTML page"),
    "doctor": ("doctor:doctor", "check versions, devices and a collective across the ranks"),
}
_SWITCHES = {
    "trust_remote_code": "run the Python code that comes with the model, or with a LoRA run's base",
    "allow_pickle": "accept a model, or a LoRA run's base, in PyTorch's pickle format",
}


class Parser(argparse.ArgumentParser):
    """A subcommand's flags, described by its summary."""

    def __init__(self, command: str, epilog: str | None = None) -> None:
        super().__init__(f"megatrain {command}", None, summary_of(command), epilog, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        super().error(shown(message))

    def add_stage(self) -> None:
        self.epilog = "Any other flag is the stage's: --config FILE, --data.train PATH and so on."
        self.add_argument(
            "stage", metavar="STAGE", help="pretrain, sft, dpo, reward, rl, distill or FILE.py:CLASS"
        )

    def add_model_switches(self, *keys: str) -> None:
        """These `model` settings are spelled as they are for training."""
        switch: dict[str, Any] = {"nargs": "?", "const": True, "default": False, "metavar": "true"}
        for key in keys:
            self.add_argument(f"--model.{key}", dest=key, type=_boolean, help=_SWITCHES[key], **switch)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"takes true or false, not {text!r}")
    return text.lower() == "true"


def summary_of(command: str) -> str:
    summary = COMMANDS[command][1]
    return f"{summary[0].upper()}{summary[1:]}."


def main(arguments: Sequence[str] | None = None) -> None:
    words = without_local_rank(sys.argv[1:] if arguments is None else arguments)
    if not words or words[0] in ("-h", "--help"):
        print(_usage())
        return
    if arguments is None:
        sys.excepthook = lambda *error: sys.stderr.write(shown("".join(traceback.format_exception(*error))))
    clean_warnings_outside_a_run()
    try:
        _run(words[0], words[1:])
    except UserError as error:
        report_error(str(error))
        raise SystemExit(2) from None


def without_local_rank(words: Sequence[str]) -> list[str]:
    """Launchers put that flag before the subcommand. The same number is in the environment."""
    return [word for word in words if not word.startswith(("--local_rank=", "--local-rank="))]


def say(message: str) -> None:
    print(shown(message), flush=True)


def report_error(message: str, on_any_rank: bool = False) -> None:
    """An error is printed once on each host."""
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
