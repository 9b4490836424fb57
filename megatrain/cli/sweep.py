"""`megatrain sweep`: a grid of runs, and a report on them."""

import os
import signal
from pathlib import Path

from megatrain.cli.main import Parser
from megatrain.errors import UserError


def sweep(arguments: list[str]) -> None:
    parser = Parser("sweep", "Run it again to resume, or after adding points.")
    parser.add_argument("file", type=Path, metavar="SWEEP.yaml")
    parser.add_argument("--output_dir", help="instead of the file's")
    parser.add_argument("--check", action="store_true", help="check the settings and data, and train nothing")
    options = parser.parse_args(arguments)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("megatrain sweep starts each run's ranks itself; start it once, without a launcher")

    from megatrain.workflows.launching import Launcher
    from megatrain.workflows.sweep.grid import read_sweep
    from megatrain.workflows.sweep.running import run_sweep

    try:
        run_sweep(read_sweep(options.file.expanduser(), options.output_dir), Launcher(), options.check)
    except KeyboardInterrupt:  # While no run is training, so there is nothing to save.
        raise SystemExit(128 + signal.SIGINT) from None
