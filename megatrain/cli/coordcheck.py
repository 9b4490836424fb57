"""`megatrain coordcheck`: whether a model's activations keep their size as its width grows."""

from megatrain.cli.main import Parser, say
from megatrain.config.loading import build_config, merge, read_settings
from megatrain.config.resolve import resolve_config
from megatrain.errors import UserError, listed

_PLAIN = {"precision": "fp32", "compile": False, "kernels": "plain", "data": {"seq_len": 1}}


def coordcheck(arguments: list[str]) -> None:
    parser = Parser("coordcheck", "Any other flag is pretraining's: --config FILE, --model.path and so on.")
    add = parser.add_argument
    add("--multiples", type=int, nargs="+", default=[1, 2, 4], metavar="N", help="of the base width (1 2 4)")
    add("--steps", type=int, default=4, help="updates at each width (4)")
    options, flags = parser.parse_known_args(arguments)
    multiples = sorted(set(options.multiples))
    if len(multiples) < 2 or multiples[0] < 1:
        raise UserError("--multiples takes two or more different numbers from 1 up, such as 1 2 4")
    if options.steps < 2:
        raise UserError("--steps must be 2 or more, since the first moves only the end of each branch")
    given = resolve_config("pretrain", merge({"data": {"train": "unread"}}, read_settings(flags)))
    model = {"path", "overrides", "revision", "trust_remote_code"}
    kept = given.model_dump(mode="json", include={"model": model, "optim": True, "seed": True})
    config = build_config(kept, _PLAIN, {"model": {"from_scratch": True}})

    from megatrain.building.coordinates import LIMIT, check_coordinates
    from megatrain.building.setup import Setup
    from megatrain.cli.train import leaving_the_world
    from megatrain.distributed.mesh import join_mesh

    with leaving_the_world():
        mesh = join_mesh(given.device)
        if mesh.world.size > 1:
            raise UserError("coordcheck runs in one process; start it without a launcher")
        found = check_coordinates(Setup.of(config, mesh), multiples, options.steps)
    indent, widths = max(map(len, found)), "".join(f"{width:>10}" for width in found["logits"].widths)
    say(f"{'Root mean square at width':<{indent + 7}}{widths}     power")
    for name, each in found.items():
        for label, kind, values in ((name, "size", each.sizes), ("", "change", each.changes)):
            figures = "".join(f"{value:>10.3g}" for value in values)
            say(f"{label:<{indent}} {kind:<6}{figures}{each.power(values):>+10.2f}")
    if failed := [name for name, each in found.items() if not each.holds]:
        advice = "" if config.optim.base_width else "; optim.base_width turns µP on"
        say(f"Failed: these follow a power of the width beyond {LIMIT}: {listed(failed)}{advice}")
        raise SystemExit(1)
    say(f"Passed: no activation or change follows a power of the width beyond {LIMIT}.")
