"""`megatrain eval`."""

import json
import math
import sys
from contextlib import redirect_stdout

from megatrain.cli.train import leaving_the_world
from megatrain.config.loading import read_settings
from megatrain.errors import UserError

_HELP = """usage: megatrain eval [STAGE] MODEL [--data.eval FILES] [--eval.benchmarks TASKS] [--KEY VALUE ...]

Score a checkpoint, run folder or Hugging Face model, under any launcher, and print the figures as JSON.

  STAGE  whose loss to take: pretrain, sft, dpo, reward, rl, distill or FILE.py:CLASS; MODEL's own by default
  MODEL  the same as --model.path. A run's own data and stage settings are the defaults."""


def evaluate(arguments: list[str]) -> None:
    if not arguments or {"-h", "--help"} & set(arguments):
        print(_HELP)
        return
    flags_start = next(
        (index for index, word in enumerate(arguments) if word.startswith("--")), len(arguments)
    )
    words, settings = arguments[:flags_start], read_settings(arguments[flags_start:])
    with leaving_the_world():
        from megatrain.config.stages import STAGES
        from megatrain.tasks.scoring import score_model

        stage = words.pop(0) if words and (words[0] in STAGES or ".py:" in words[0]) else None
        if len(words) > 1:
            raise UserError(f"unexpected argument {words[1]!r}; give the data as --data.eval")
        with redirect_stdout(sys.stderr):  # Messages go there, so that the output is JSON alone.
            metrics = score_model(stage, words[0] if words else None, settings)
        if metrics is not None:
            print(json.dumps({key: each if math.isfinite(each) else None for key, each in metrics.items()}))
