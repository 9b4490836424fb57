"""`megatrain grow`."""

from megatrain.cli.convert import new_folder
from megatrain.cli.main import Parser, say
from megatrain.errors import UserError


def grow(arguments: list[str]) -> None:
    parser = Parser("grow")
    parser.add_argument("model", help="a Hugging Face folder or hub id, a run folder or a checkpoint")
    parser.add_argument("out", help="the Hugging Face folder to create")
    parser.add_argument(
        "--experts", type=int, metavar="N", help="make a mixture with N experts in each layer"
    )
    parser.add_argument("--top_k", type=int, metavar="K", help="the experts that each token goes to (2)")
    parser.add_argument("--layers", type=int, metavar="N", help="the new number of layers")
    parser.add_argument(
        "--intermediate_size", type=int, metavar="N", help="the new size of a feed-forward layer or an expert"
    )
    parser.add_argument("--model.revision", dest="revision", help="the hub branch, tag or commit")
    parser.add_model_switches("trust_remote_code", "allow_pickle")
    options = parser.parse_args(arguments)
    asked = {key: getattr(options, key) for key in ("layers", "intermediate_size", "experts", "top_k")}
    asked = {key: value for key, value in asked.items() if value is not None}
    if "top_k" in asked and "experts" not in asked:
        raise UserError("--top_k is for a new mixture; add --experts, or remove it")
    if not asked:
        raise UserError("say what should grow: --experts N, --layers N or --intermediate_size N")
    out = new_folder(options.out)

    from megatrain.building.source import ModelSource
    from megatrain.building.start import named_by
    from megatrain.config.schema import ModelConfig
    from megatrain.growing import grow as growing

    settings = {key: getattr(options, key) for key in ("revision", "trust_remote_code", "allow_pickle")}
    with named_by("MODEL"):
        source = ModelSource(options.model, ModelConfig(**settings))
    result = growing.grow(source, out, growing.Sizes(**asked), options.trust_remote_code)
    say(f"Grew {source.place} from {result.parameters[0]:,} to {result.parameters[1]:,} parameters, in {out}")
    if result.onward:
        say(result.onward)
