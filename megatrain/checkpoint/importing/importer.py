"""Another trainer's checkpoint, under the model's own names, written as one of ours."""

import json
import logging
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel

from megatrain.checkpoint.importing.foreign import ForeignCheckpoint, Readers
from megatrain.checkpoint.importing.fsdp import read_fsdp
from megatrain.checkpoint.importing.zero import find_zero_folder, read_zero
from megatrain.checkpoint.reader import Checkpoint, describe_differences
from megatrain.checkpoint.writer import write_checkpoint
from megatrain.errors import UserError, listed
from megatrain.io.owned import refuse_occupied
from megatrain.models.hf.architecture import empty_model
from megatrain.models.hf.weight_files import tensor_shapes, under_model_names

logger = logging.getLogger(__name__)

_WRAPPERS = re.compile(r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.|^module\.")
# Older transformers saved these, and every model rebuilds them.
_DERIVED = ("inv_freq", ".masked_bias", ".attn.bias", ".attention.bias", "position_ids")


def import_checkpoint(
    source: Path, out: Path, model_path: str, revision: str | None = None, trust_remote_code: bool = False
) -> None:
    """`model_path` gives the architecture and the tokenizer; its weights aren't read."""
    refuse_occupied(out)
    if not source.is_dir():
        raise UserError(f"{source} is not a folder; give the folder that the other trainer saved")
    if ours := Checkpoint.find(model_path):
        model_path = str(ours.model_folder())
    model = empty_model(model_path, revision, trust_remote_code)
    found = _read(source, model)
    state: dict[str, Any] = {
        "progress": {"step": _trainer_step(source) or found.step or found.optimizer_step},
        "imported": {"source": str(source), "kind": found.kind},
    }
    if found.moments:
        state["optimizer"] = {"name": "adamw", "scalars": {"step": found.optimizer_step}}
    files = _model_files(model, model_path, revision, trust_remote_code)
    write_checkpoint(out, _tensors(found, model, f"{source} doesn't fit {model_path}"), state, files)


def _read(source: Path, model: PreTrainedModel) -> ForeignCheckpoint:
    names = set(model.state_dict())
    try:
        if folder := find_zero_folder(source):
            return read_zero(folder)
        if found := read_fsdp(source, lambda key: _unwrapped(key) in names and _WRAPPERS.match(key) is None):
            return found
    except (KeyError, IndexError, AttributeError, TypeError) as error:
        raise UserError(f"{source} is not laid out as DeepSpeed and PyTorch save it: {error!r}") from None
    raise UserError(
        f"{source} holds no DeepSpeed checkpoint (*_model_states.pt) and no FSDP one (.metadata or "
        "pytorch_model_fsdp*); a Hugging Face folder needs no import and can be model.path as it is"
    )


def _unwrapped(key: str) -> str:
    while (shorter := _WRAPPERS.sub("", key)) != key:
        key = shorter
    return key


def _trainer_step(source: Path) -> int | None:
    try:
        return int(json.loads((source / "trainer_state.json").read_bytes())["global_step"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _tensors(
    found: ForeignCheckpoint, model: PreTrainedModel, misfit: str
) -> Iterator[tuple[str, torch.Tensor]]:
    shapes: dict[str, tuple[int, ...]] = {}
    unread = {_unwrapped(key) for key in found.weights}
    for name, tensor in _converted(model, found.weights, unread):
        shapes[name] = tuple(tensor.shape)
        yield f"model/{name}", tensor
    shapes.update(dict.fromkeys(_stray_weights(unread, found, model), ()))
    if differences := describe_differences(shapes, "the checkpoint", tensor_shapes(model), "the model"):
        raise UserError(f"{misfit}; give the model that was trained as --model.path:\n{differences}")
    for moment, readers in found.moments.items():
        missing = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        count = len(missing)
        for name, tensor in _converted(model, readers, set()):
            if missing.pop(name, None) != tuple(tensor.shape):
                raise UserError(f"{misfit}: the optimizer's {moment} of {name} has another shape")
            yield f"optimizer/{moment}/{name}", tensor
        if len(missing) == count:
            raise UserError(f"{misfit}: the optimizer's state isn't keyed by the model's parameter names")
        # Frozen parameters have no moments yet.
        yield from ((f"optimizer/{moment}/{name}", torch.zeros(shape)) for name, shape in missing.items())


def _converted(
    model: PreTrainedModel, readers: Readers, unread: set[str]
) -> Iterator[tuple[str, torch.Tensor]]:
    def read(key: str) -> torch.Tensor:
        unread.discard(_unwrapped(key))
        tensor = readers[key]()
        return tensor.float() if tensor.is_floating_point() else tensor

    return under_model_names(model, {_unwrapped(key): partial(read, key) for key in readers})


def _stray_weights(unread: set[str], found: ForeignCheckpoint, model: PreTrainedModel) -> set[str]:
    stray = {key for key in unread if not key.endswith(_DERIVED)} - dict(model.named_buffers()).keys()
    children = dict(model.named_children())
    if other_state := {key for key in stray if found.is_mixed and key.partition(".")[0] not in children}:
        logger.warning("Left out, as no part of the model: %s", listed(sorted(other_state)))
    return stray - other_state


def _model_files(
    model: PreTrainedModel, model_path: str, revision: str | None, trust_remote_code: bool
) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(scratch)
        try:
            generation = GenerationConfig.from_pretrained(model_path, revision=revision)
            generation.to_json_file(Path(scratch, "generation_config.json"))
        except OSError:
            logger.info("%s has no generation_config.json", model_path)
        if tokenizer := _tokenizer_of(model_path, revision, trust_remote_code):
            tokenizer.save_pretrained(scratch)
        else:
            logger.warning("%s has no tokenizer, so set model.tokenizer to train on", model_path)
        paths = [path for path in Path(scratch).rglob("*") if path.is_file()]
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths}


def _tokenizer_of(model_path: str, revision: str | None, trust_remote_code: bool) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model_path, revision=revision, trust_remote_code=trust_remote_code
        )
    except (OSError, ValueError, TypeError):
        return None
    # Without files, transformers makes up a tokenizer that has only its special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) + 1 else None
