"""`megatrain inspect`: what a checkpoint holds."""

import json
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pydantic import ByteSize

from megatrain.cli.convert import CHECKPOINT_HELP
from megatrain.cli.main import Parser, say
from megatrain.errors import one_line

if TYPE_CHECKING:
    from megatrain.checkpoint.reader import Checkpoint

_SHOWN = (
    "stage",
    "layout",
    "optimizer",
    "eval_loss",
    "permanent",
    "base",
    "imported",
    "averaged",
    "metadata",
)
_LONGEST_POSITION = 200


def inspect(arguments: list[str]) -> None:
    parser = Parser("inspect")
    parser.add_argument("checkpoint", help=CHECKPOINT_HELP)
    parser.add_argument("--verify", action="store_true", help="also check every file against its checksum")
    options = parser.parse_args(arguments)

    from megatrain.checkpoint.reader import Checkpoint

    checkpoint = Checkpoint.open(options.checkpoint)
    for label, value in _facts(checkpoint):
        say(one_line(f"{label:<15} {value}"))
    if options.verify:
        checkpoint.verify()
        print(f"{'checksums':<15} all {len(checkpoint.manifest.files)} files match")


def _facts(checkpoint: "Checkpoint") -> Iterator[tuple[str, str]]:
    state = checkpoint.state
    yield "path", checkpoint.path
    yield from ((key, _text(value)) for key, value in state.get("progress", {}).items())
    if (position := (state.get("data") or {}).get("position")) is not None:
        text = json.dumps(position)
        yield "data position", text if len(text) <= _LONGEST_POSITION else f"{text[:_LONGEST_POSITION]}..."
    yield from ((key, _text(state[key])) for key in _SHOWN if state.get(key) not in (None, {}))
    for section in sorted({key.partition("/")[0] for key in checkpoint.shapes}):
        keys = [key for key in checkpoint.shapes if key.startswith(f"{section}/")]
        yield f"{section}/", _sizes(checkpoint, keys)
    files = checkpoint.manifest.files.values()
    yield "size", f"{_size(sum(file.size for file in files))} in {len(files)} files"


def _sizes(checkpoint: "Checkpoint", keys: list[str]) -> str:
    counts = {key: math.prod(checkpoint.shapes[key]) for key in keys}
    size = _size(sum(count * checkpoint.dtype_of(key).itemsize for key, count in counts.items()))
    dtypes = sorted({str(checkpoint.dtype_of(key)).removeprefix("torch.") for key in keys})
    return f"{len(keys)} tensors, {sum(counts.values()):,} values, {size} ({', '.join(dtypes)})"


def _size(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_text(inner)}" for key, inner in value.items())
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
