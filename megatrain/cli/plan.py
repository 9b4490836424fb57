"""`megatrain plan`: a run's memory, time and checkpoint size before it starts."""

import json

from megatrain.cli.main import Parser, say
from megatrain.config.loading import merge, read_settings
from megatrain.config.resolve import resolve_config
from megatrain.errors import UserError
from megatrain.planning.hardware import Hardware, parse_memory
from megatrain.tasks import load_task

_USUAL_HOST = 8
_MOST_RANKS = 2**20


def plan(arguments: list[str]) -> None:
    options, flags = _parser().parse_known_args(arguments)
    memory, per_host = parse_memory(options.gpu_memory), _ranks_per_host(options.gpus, options.gpus_per_host)
    if not 1e-6 <= options.tflops <= 1e9:
        raise UserError(f"--tflops must be a positive rate such as 400, not {options.tflops:g}")
    task = load_task(options.stage)
    settings = merge({"data": {"train": "unread"}}, read_settings(flags))  # A plan needs no data.
    config = resolve_config(task.describe_stage(), settings, ranks=options.gpus)
    device = "cpu" if config.device == "cpu" else "cuda"
    hardware = Hardware(options.gpus, memory, per_host, device, options.tflops * 1e12)

    import torch

    from megatrain.building.checks import require_effective_overrides
    from megatrain.building.start import StartingModel
    from megatrain.engines.precision import has_bf16, resolve_precision
    from megatrain.planning.planner import Planner
    from megatrain.planning.report import plan_as_json, plan_report

    require_effective_overrides(StartingModel.of(config, chat=False, tokenizes=False))
    cpu = torch.device("cpu")
    precision = resolve_precision(config.precision, cpu, device == "cuda" or has_bf16(cpu))
    planner = Planner(task, config, hardware, precision)
    say(json.dumps(plan_as_json(planner), indent=2) if options.json else plan_report(planner))


def _ranks_per_host(ranks: int, given: int | None) -> int:
    if not 1 <= ranks <= _MOST_RANKS:
        raise UserError(f"--gpus must be from 1 to {_MOST_RANKS:,}, not {ranks}")
    if given is None:
        return max(size for size in range(1, _USUAL_HOST + 1) if ranks % size == 0)
    if given < 1 or ranks % given:
        raise UserError(f"--gpus_per_host must divide --gpus ({ranks}), and {given} doesn't")
    return given


def _parser() -> Parser:
    parser = Parser("plan")
    parser.add_stage()
    parser.add_argument("--gpus", type=int, default=1, metavar="N", help="ranks on all hosts; 1 by default")
    parser.add_argument("--gpu_memory", default="80GB", metavar="SIZE", help="of each GPU; 80GB by default")
    parser.add_argument(
        "--gpus_per_host", type=int, metavar="N", help="by default the most, up to 8, that divide --gpus"
    )
    parser.add_argument(
        "--tflops", type=float, default=400, metavar="X", help="what a GPU sustains; 400 by default"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser
