"""`megatrain data show` and `megatrain data stats`: what a stage trains on."""

import argparse
import io
import itertools
import json
import os
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatrain.cli.main import Parser
from megatrain.config.loading import merge, nest, read_settings
from megatrain.config.resolve import read_command, resolve_config
from megatrain.config.stages import DEMO_ASSETS, STAGES
from megatrain.errors import UserError, shown
from megatrain.tasks import load_task

if TYPE_CHECKING:
    from megatrain.data.batch import Batch
    from megatrain.learning.language_task import LanguageTask

Batches = Generator["Batch[Any]", None, None]

_ROWS_TO_READ = 3
_ALLOW_BAD_ROWS = ["--data.max_bad_rows", str(10**12)]


def data(arguments: list[str]) -> None:
    options, settings = _parser().parse_known_args(arguments)
    if options.rows is not None and options.rows < 1:
        raise UserError(f"--rows must be at least 1, not {options.rows}")
    if (options.step is None or options.job != "show") and (
        options.step is not None or options.loss or options.weights or options.task
    ):
        raise UserError("--step, --loss, --weights and --stage are for: megatrain data show RUN --step N")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Standard output is for the rows alone, whatever a library or the user's transform prints.
    out = sys.stdout
    with redirect_stdout(sys.stderr), closing(_texts(options, settings)) as texts:
        try:
            for text in texts:
                print(text, file=out)
            out.flush()
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())


def _texts(options: argparse.Namespace, settings: list[str]) -> Generator[str, None, None]:
    if options.step is not None:
        from megatrain.cli.past_step import show_step

        yield from show_step(options, read_settings(settings), _wants_colour())
        return
    if options.stage not in STAGES and Path(options.stage, "status.json").is_file():
        raise UserError(f"{options.stage} is a run; say which of its steps to show, as in --step 100")
    task = _configured(options.stage, settings + (_ALLOW_BAD_ROWS if options.job == "stats" else []))
    with closing(_batches(task)) as batches:
        yield from (_show if options.job == "show" else _stats)(task, batches, options)


def _configured(stage: str, arguments: list[str]) -> "LanguageTask":
    from megatrain.workflows.demo import make_assets

    task = load_task(stage)
    config, explicit, is_demo = read_command(task.describe_stage(), arguments)
    if is_demo:
        make_assets(Path(DEMO_ASSETS))
        # Every demo has this tokenizer, and the model that it starts from may not be trained yet.
        keys = task.describe_stage().demo_start_keys
        config = resolve_config(
            stage, merge(explicit, nest(dict.fromkeys(keys, f"{DEMO_ASSETS}/model"))), is_demo
        )
    task.configure_run(config)
    return task


def _parser() -> Parser:
    parser = Parser("data")
    parser.add_argument("job", choices=["show", "stats"], help="print the rows, or count and measure them")
    parser.add_stage()
    parser.add_argument("--rows", type=int, help=f"stop after so many; {_ROWS_TO_READ} for plain show")
    parser.add_argument("--json", action="store_true", help="print JSON")
    past = parser.add_argument_group("a run's step", "megatrain data show RUN --step N")
    past.add_argument(
        "--step", type=int, help="show this step's rows; the run folder stands in STAGE's place"
    )
    past.add_argument("--loss", action="store_true", help="rank the step's documents by their loss")
    past.add_argument(
        "--weights", help="the model for --loss; the last checkpoint before the step by default"
    )
    past.add_argument("--stage", dest="task", metavar="FILE.py:CLASS", help="the run's task, if it is yours")
    return parser


def _batches(task: "LanguageTask") -> Batches:
    """One epoch, as one rank would read it."""
    from megatrain.data.batch import LoaderPlan
    from megatrain.data.events import EventWarnings

    config, warnings = task.config, EventWarnings()
    plan = LoaderPlan(config.seed, config.train.batch_size_at, epochs=1, exact_lines=True)
    with closing(task.open_data_loader(config.data, plan)) as loader:
        for batch in loader:
            warnings.warn(batch.counts)
            yield batch
            if batch.last:
                return


def _show(task: "LanguageTask", batches: Batches, options: argparse.Namespace) -> Iterator[str]:
    from megatrain.data.review.display import as_json, as_text, legend

    most = options.rows or (None if options.json else _ROWS_TO_READ)
    rows = itertools.islice(_rows(batches, task.config.data.max_bad_rows), most)
    coloured = _wants_colour()
    if not options.json:
        yield legend(coloured)
    for number, (row, origin) in enumerate(rows, 1):
        parts = task.token_rows(row)
        yield as_json(parts) if options.json else as_text(parts, number, origin, task.tokenizer, coloured)


def _rows(batches: Batches, limit: int) -> Iterator[tuple[Any, str]]:
    skipped = 0
    for batch in batches:
        for bad in batch.bad_rows:
            fault = shown(f"{bad.origin}: {bad.cause.rstrip('.')}.")
            if (skipped := skipped + 1) > limit:
                raise UserError(f"{fault} That is one bad row more than data.max_bad_rows ({limit}) allows.")
            print(f"skipped {fault}", file=sys.stderr)
        yield from zip(batch.rows, batch.origins, strict=True)


def _wants_colour() -> bool:
    is_terminal = sys.__stdout__ is not None and sys.__stdout__.isatty()
    return not os.environ.get("NO_COLOR") and (is_terminal or bool(os.environ.get("FORCE_COLOR")))


def _stats(task: "LanguageTask", batches: Batches, options: argparse.Namespace) -> Iterator[str]:
    from megatrain.data.review.statistics import Statistics, as_table

    statistics = Statistics(None if task.chat else task.tokenizer.eos_token_id)
    for batch in batches:
        statistics.add(batch, task.token_rows)
        if options.rows and statistics.rows >= options.rows:
            break
    summary = statistics.summary()
    yield json.dumps(summary) if options.json else as_table(summary)
