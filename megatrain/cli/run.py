"""`megatrain run`: a pipeline's stages in order."""

import os
import signal
from pathlib import Path

from megatrain.cli.main import Parser
from megatrain.errors import UserError


def run(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("megatrain run starts each stage's ranks itself; start it once, without a launcher")

    from megatrain.workflows.definition import read_pipeline

    pipeline = read_pipeline(options.pipeline.expanduser(), options.output_dir)

    from megatrain.workflows.launching import Launcher
    from megatrain.workflows.running import run_pipeline

    try:
        run_pipeline(pipeline, Launcher(), options.redo, options.check)
    except KeyboardInterrupt:  # Outside a training stage, where there is nothing to save.
        raise SystemExit(128 + signal.SIGINT) from None


def _parser() -> Parser:
    parser = Parser("run", "Run it again to resume.")
    parser.add_argument("pipeline", type=Path, metavar="PIPELINE.yaml")
    parser.add_argument("--output_dir", help="instead of the file's")
    parser.add_argument("--check", action="store_true", help="check the settings and data, and train nothing")
    parser.add_argument(
        "--redo",
        action="append",
        default=[],
        metavar="NAME",
        help="start this stage afresh, and those that build on it; their earlier runs are kept",
    )
    return parser
