"""Finding a Hugging Face model's weight files, and reading them one tensor at a time."""

import hashlib
import json
import logging
import pickle
import zipfile
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import file_exists, hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel

from megatrain.errors import UserError
from megatrain.io.storage import describe, is_busy, retried
from megatrain.models.hf.file_layout import FileLayout, owner_names
from megatrain.models.hf.internals import LazyTensors
from megatrain.models.hf.quantized_files import dequantized

logger = logging.getLogger(__name__)

SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILE, ADAPTER_PICKLE = "adapter_model.safetensors", "adapter_model.bin"
MTP_ADAPTER_FILE = "adapter_model.mtp.safetensors"
"""An adapter's tensors in prediction layers. vLLM refuses an adapter that has them among the others."""
FINGERPRINT_KIND = "sampled-sha256:"
FINGERPRINT_SAMPLES = 256


def find_weight_files(source: str, revision: str | None, allow_pickle: bool = False) -> list[Path]:
    """The weight files of a folder or hub model, downloaded if need be; none if it has no weights."""
    fetch, is_local = partial(fetch_file, source, revision), Path(source).is_dir()
    for name in SAFETENSORS + PICKLES if allow_pickle else SAFETENSORS:
        if path := fetch(name):
            return _files_of_index(path, fetch) if name.endswith(".json") else [path]
    if has_weight_files(Path(source)) if is_local else _has_pickles_on_hub(source, revision):
        raise UserError(
            f"{source} has its weights only in PyTorch's pickle format; "
            "set model.allow_pickle to true if you trust it"
        )
    if is_local:
        return []
    raise UserError(
        f"{source} has no {' or '.join(SAFETENSORS)} on the hub; "
        "set model.from_scratch to true to take only its architecture"
    )


def _has_pickles_on_hub(model: str, revision: str | None) -> bool:
    try:
        return any(file_exists(model, name, revision=revision) for name in PICKLES)
    except Exception:  # Offline mode and the HTTP library each have their own errors.
        raise UserError(
            f"{model!r} is not a folder, its safetensors aren't in the local cache, "
            "and the hub can't be reached; check the name and the connection"
        ) from None


def has_weight_files(folder: Path) -> bool:
    return any((folder / name).is_file() for name in SAFETENSORS + PICKLES)


def fetch_file(source: str, revision: str | None, name: str) -> Path | None:
    """A file of a folder or hub model, or None if it has none that can be had."""
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    try:
        download = partial(hf_hub_download, source, name, revision=revision)
        return Path(retried(download, f"{name} of {source}", is_busy))
    except EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{source!r} is not a folder, and the hub didn't give it: {reason}") from None


def folder_of(source: str, revision: str | None, without: Collection[str]) -> Path:
    """A local folder with the model's files, for which those that match `without` aren't downloaded."""
    if Path(source).is_dir():
        return Path(source)
    patterns = [each for name in without for each in (name, f"*/{name}")]
    download = partial(snapshot_download, source, revision=revision, ignore_patterns=patterns)
    try:
        return Path(retried(download, source, is_busy))
    except (OSError, ValueError) as error:
        if config := fetch_file(source, revision, "config.json"):
            logger.warning("The result will have only the cached files of %s: %s", source, describe(error))
            return config.parent
        raise UserError(f"can't fetch the files of {source}: {describe(error)}") from None


def read_adapter_file(source: str, revision: str | None, allow_pickle: bool) -> LazyTensors:
    if path := fetch_file(source, revision, ADAPTER_FILE):
        further = fetch_file(source, revision, MTP_ADAPTER_FILE)
        return {**_tensors_of(path), **(_tensors_of(further) if further else {})}
    if not (path := fetch_file(source, revision, ADAPTER_PICKLE)):
        raise UserError(f"{source} has an adapter's config but no {ADAPTER_FILE}; restore or remove it")
    if not allow_pickle:
        raise UserError(
            f"{source} has its adapter only in PyTorch's pickle format; "
            "set model.allow_pickle to true if you trust it"
        )
    return _tensors_of(path)


def stored_tensors(files: list[Path]) -> LazyTensors:
    """The files' tensors by their keys. Quantized ones are read as the values that they stand for."""
    return dequantized(_tensors_in(files))


def fingerprint_weights(files: list[Path]) -> str:
    """A digest of every tensor's key, shape and evenly spaced values. It reads a small part of the files."""
    digest = hashlib.sha256()
    for key, read in sorted(_tensors_in(files).items()):
        tensor = read()
        # An odd stride, so that the samples don't all fall in one column.
        samples = tensor.flatten()[:: tensor.numel() // FINGERPRINT_SAMPLES | 1]
        digest.update(json.dumps([key, tensor.shape, samples.double().tolist()]).encode())
    return FINGERPRINT_KIND + digest.hexdigest()


def under_model_names(model: PreTrainedModel, stored: LazyTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Rename and convert tensors that are keyed as in any version of the model's files."""
    layout = FileLayout(model, stored)
    return ((name, layout.read(name)) for name in layout.names)


def tensor_shapes(model: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    """The shapes that a checkpoint holds: parameters and persistent buffers, tied ones once."""
    tensors = model.state_dict()
    return {name: tuple(tensors[name].shape) for name in owner_names(model).values()}


def _files_of_index(index: Path, fetch: Callable[[str], Path | None]) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{index} is not an index of weight files ({error!r}); fetch it again") from None
    files = []
    for name in names:
        if index.name in SAFETENSORS and not name.endswith(".safetensors"):
            raise UserError(f"{index} lists {name!r}, which is not a safetensors file")
        if not (path := fetch(name)):
            raise UserError(f"{index} lists {name!r}, which is missing; fetch the model again")
        files.append(path)
    return files


def _tensors_in(files: list[Path]) -> LazyTensors:
    return {key: read for path in files for key, read in _tensors_of(path).items()}


def _tensors_of(path: Path) -> LazyTensors:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                keys = file.keys()
            return {key: partial(_read_one, path, key) for key in keys}
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (SafetensorError, OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"can't read the weights in {path} ({reason}); fetch the file again") from None
    return {key: tensor.detach for key, tensor in tensors.items()}


def _read_one(path: Path, key: str) -> torch.Tensor:
    # A mapping for each tensor, so that its pages leave the process together with it.
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)
