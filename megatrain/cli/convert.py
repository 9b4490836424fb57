"""`megatrain export`, `import` and `average`."""

import math
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from megatrain.cli.main import Parser, say
from megatrain.errors import UserError

if TYPE_CHECKING:
    from megatrain.checkpoint.average import ModelFolder
    from megatrain.checkpoint.reader import Checkpoint

CHECKPOINT_HELP = "a checkpoint's path or URL, or a run folder, meaning its latest"


def export(arguments: list[str]) -> None:
    parser = Parser("export")
    parser.add_argument("checkpoint", help=CHECKPOINT_HELP)
    parser.add_argument("out", help="the folder to create, or hf://USER/NAME to upload to the Hub")
    parser.add_argument("--public", action="store_true", help="on the Hub: anyone may see it")
    parser.add_argument("--dtype", help="fp32, bf16 or fp16; as stored by default")
    parser.add_argument("--shard_size", default="2GB", help="the largest file, which bounds memory (2GB)")
    parser.add_argument(
        "--adapter", action="store_true", help="for LoRA: a folder for peft, not a merged model"
    )
    parser.add_argument("--averaged", action="store_true", help="the moving average that optim.average kept")
    parser.add_model_switches("trust_remote_code", "allow_pickle")
    options = parser.parse_args(arguments)
    shard_bytes, is_upload = _bytes_in(options.shard_size), options.out.startswith("hf://")
    if options.public and not is_upload:
        raise UserError("--public is for an upload to hf://USER/NAME; remove it")
    out = options.out if is_upload else new_folder(options.out)
    checkpoint = _verified(options.checkpoint)
    checkpoint = checkpoint.with_averaged_weights() if options.averaged else checkpoint

    from megatrain.checkpoint.export import export_checkpoint
    from megatrain.checkpoint.upload import upload

    write = partial(
        export_checkpoint,
        checkpoint,
        dtype=options.dtype,
        adapter=options.adapter,
        shard_bytes=shard_bytes,
        trust_remote_code=options.trust_remote_code,
        allow_pickle=options.allow_pickle,
    )
    if is_upload:
        upload(checkpoint, options.out.removeprefix("hf://").rstrip("/"), write, options.public)
    else:
        write(out)
    say(f"Exported {checkpoint.path} to {out}")


def import_(arguments: list[str]) -> None:
    parser = Parser("import")
    parser.add_argument("source", help="the folder that the other trainer saved, such as checkpoint-500")
    parser.add_argument("out", help="the checkpoint folder to create")
    parser.add_argument(
        "--model.path", dest="model", help="hub id or folder with the config and tokenizer; SOURCE by default"
    )
    parser.add_argument("--model.revision", dest="revision", help="the hub branch, tag or commit")
    parser.add_model_switches("trust_remote_code")
    options = parser.parse_args(arguments)
    source, out = Path(options.source).expanduser(), new_folder(options.out)
    if not options.model and not (source / "config.json").is_file():
        raise UserError(f"{source} has no config.json; name the model that was trained with --model.path")

    from megatrain.checkpoint.importing.importer import import_checkpoint
    from megatrain.checkpoint.reader import Checkpoint

    import_checkpoint(source, out, options.model or str(source), options.revision, options.trust_remote_code)
    state = Checkpoint.open(out).state
    moments = "with Adam's moments" if "optimizer" in state else "weights only: it has no Adam moments"
    say(f"Imported step {state['progress']['step']} of {source} to {out}, {moments}")


def average(arguments: list[str]) -> None:
    parser = Parser("average")
    parser.add_argument("checkpoints", nargs="+", help=f"{CHECKPOINT_HELP}; or a Hugging Face folder")
    parser.add_argument("out", help="the checkpoint folder to create")
    parser.add_argument(
        "--weights", nargs="+", type=float, metavar="W", help="each input's relative weight; equal by default"
    )
    parser.add_model_switches("trust_remote_code", "allow_pickle")
    options = parser.parse_args(arguments)
    out, paths, weights = new_folder(options.out), options.checkpoints, options.weights
    if weights and (len(weights) != len(paths) or not (min(weights) > 0 and math.isfinite(sum(weights)))):
        raise UserError(f"--weights takes a number above 0 for each of the {len(paths)} inputs")
    switches = options.trust_remote_code, options.allow_pickle
    inputs = [_model_folder(path, *switches) or _verified(path) for path in paths]

    from megatrain.checkpoint.average import average_checkpoints

    average_checkpoints(inputs, out, options.trust_remote_code, options.allow_pickle, weights)
    say(f"Averaged {len(inputs)} checkpoints into {out}")


def _model_folder(path: str, trust_remote_code: bool, allow_pickle: bool) -> "ModelFolder | None":
    """The Hugging Face model or adapter at the path, if that is what it holds."""
    from megatrain.checkpoint.reader import Checkpoint

    has_config = any(
        Path(path, name).expanduser().is_file() for name in ("config.json", "adapter_config.json")
    )
    if not has_config or Checkpoint.find(path):
        return None

    from megatrain.building.source import ModelSource
    from megatrain.building.start import named_by
    from megatrain.checkpoint.average import ModelFolder
    from megatrain.config.schema import ModelConfig

    with named_by(path):
        source = ModelSource(
            path, ModelConfig(trust_remote_code=trust_remote_code, allow_pickle=allow_pickle)
        )
        if not source.has_weights:
            raise UserError("it has no weights to average")
        return ModelFolder(path, source.whole_with_files())


def _bytes_in(size: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG])B", size.upper())
    if not match or not float(match[1]):
        raise UserError(f"--shard_size takes a size such as 500MB or 2GB, not {size!r}")
    return int(float(match[1]) * {"K": 1e3, "M": 1e6, "G": 1e9}[match[2]])


def local_path(path: str) -> Path:
    if "://" in path:
        raise UserError(f"{path}: the result must be written to a local path; copy it from there afterwards")
    return Path(path).expanduser()


def new_folder(path: str) -> Path:
    from megatrain.io.owned import refuse_occupied

    refuse_occupied(out := local_path(path))
    return out


def _verified(path: str) -> "Checkpoint":
    from megatrain.checkpoint.reader import Checkpoint

    checkpoint = Checkpoint.open(path)
    checkpoint.verify()
    return checkpoint
