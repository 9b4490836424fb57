"""`megatrain report`: the curves of one or several runs in one HTML page."""

from pathlib import Path

from megatrain.cli.convert import local_path
from megatrain.cli.main import Parser, say
from megatrain.errors import UserError


def report(arguments: list[str]) -> None:
    parser = Parser("report")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or a folder of runs")
    parser.add_argument("--out", default="report.html", help="report.html by default")
    parser.add_argument(
        "--x", choices=["step", "tokens", "flops"], default="step", help="the horizontal axis"
    )
    options = parser.parse_args(arguments)
    if (out := local_path(options.out)).suffix not in (".html", ".htm"):
        raise UserError(f"--out: {options.out} would be replaced by a page; give a name that ends in .html")

    from megatrain.monitor.report import find_runs, read_history, write_report

    runs = find_runs([path.expanduser() for path in options.runs])
    write_report([read_history(*run) for run in runs.items()], out, options.x)
    say(f"Wrote {str(out)!r}")
