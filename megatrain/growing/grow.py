"""Growing what a path names, and writing it as a Hugging Face folder one tensor at a time."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from megatrain.building.source import ModelSource
from megatrain.checkpoint.export import SHARD_BYTES, write_model
from megatrain.checkpoint.weights import ModelWeights
from megatrain.data.tokenizer.loading import load_tokenizer, tokenizer_files, tokenizer_fingerprint
from megatrain.errors import UserError, listed
from megatrain.growing.experts import with_experts
from megatrain.growing.features import widened
from megatrain.growing.layers import deepened
from megatrain.growing.place import place_of, write_place
from megatrain.growing.stored import CannotGrow, Stored
from megatrain.io.owned import written_aside
from megatrain.io.storage import Folder
from megatrain.models.hf.file_layout import FileLayout

_LEAST_SHARD_BYTES = 64 << 20
_MOST_DECODERS = (
    "most decoders, such as Llama, Mistral, Mixtral, Qwen 2, 3 and 3.5, Gemma 2 and 3, Phi-3, OLMo 2, "
    "DeepSeek-V3, GPT-OSS and GPT-2"
)
_THOSE_THAT_CAN = {
    "--intermediate_size": _MOST_DECODERS,
    "--layers": _MOST_DECODERS,
    "--experts": "Llama and Mistral, which become Mixtral, and Qwen3, which becomes Qwen3-MoE",
}


@dataclass(frozen=True)
class Sizes:
    """The grown model's sizes. None leaves one as it is."""

    layers: int | None = None
    intermediate_size: int | None = None
    experts: int | None = None
    top_k: int = 2


class Grown(NamedTuple):
    parameters: tuple[int, int]
    """Their number before and after."""
    onward: str | None
    """How to go on with the source's run, if it has one."""


def grown(stored: Stored, sizes: Sizes) -> Stored:
    kind = stored.config.model_type
    for flag, step in _steps(sizes):
        try:
            stored = step(stored)
        except CannotGrow as reason:
            raise UserError(
                f"{flag} can't grow this {kind} model, since {reason}. It takes {_THOSE_THAT_CAN[flag]}."
            ) from None
    return stored


def _steps(sizes: Sizes) -> Iterator[tuple[str, Callable[[Stored], Stored]]]:
    if sizes.intermediate_size is not None:
        yield "--intermediate_size", partial(widened, size=sizes.intermediate_size)
    if sizes.layers is not None:
        yield "--layers", partial(deepened, count=sizes.layers)
    if sizes.experts is not None:
        yield "--experts", partial(with_experts, count=sizes.experts, top_k=sizes.top_k)


def grow(source: ModelSource, out: Path, sizes: Sizes, trust_remote_code: bool = False) -> Grown:
    if not source.has_weights:
        raise UserError(f"{source.path} has no weights to grow")
    small = Stored(source.architecture(), source.tensors(), trust_remote_code)
    _require_whole(small, source.path)
    large, place = grown(small, sizes), place_of(source)
    _require_whole(large, "the grown model")
    table = large.model.get_input_embeddings().weight
    if source.checkpoint:
        source.checkpoint.verify()
    is_as_stated = large.config.dtype and not source.checkpoint
    dtype = large.config.dtype if is_as_stated else source.whole_with_files().dtype
    files = source.other_files() | {"config.json": large.config.to_json_string().encode()}
    weights = ModelWeights(None, {}, lambda key: large.tensors[key](), files, dtype, {}, large.tensors)
    # A file is held whole before it is written, so it is about as large as the embeddings.
    shard_bytes = min(SHARD_BYTES, max(_LEAST_SHARD_BYTES, table.numel() * dtype.itemsize))
    with written_aside(out) as aside:
        write_model(weights, Folder.at(aside), None, shard_bytes)
        _keep_tokenizer(source, aside, large.config.model_type, trust_remote_code)
        onward = write_place(place, aside, out) if place else None
    return Grown((small.model.num_parameters(), large.model.num_parameters()), onward)


def _keep_tokenizer(source: ModelSource, folder: Path, model_type: str, trust_remote_code: bool) -> None:
    """`transformers` picks a tokenizer's class by the model's type and name, which may change the ids."""
    if (tokenizer := source.unchanged_tokenizer) is None:
        return
    with suppress(UserError):
        loaded = load_tokenizer(str(folder), None, trust_remote_code)
        if tokenizer_fingerprint(loaded) == tokenizer_fingerprint(tokenizer):
            return
    for name, content in tokenizer_files(tokenizer, model_type).items():
        Folder.at(folder).write(name, [content])


def _require_whole(stored: Stored, name: str) -> None:
    layout = FileLayout(stored.model, stored.tensors)
    if missing := [each for each, _ in stored.model.named_parameters() if each not in layout]:
        raise UserError(f"{name} has no weights for {listed(missing)}")
