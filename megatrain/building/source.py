"""What `model.path` names: a hub model, a Hugging Face folder, an adapter, a run folder or a checkpoint."""

import copy
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import find_adapter_config_file

from megatrain.building.locations import asking_hub_once, located
from megatrain.checkpoint.adapters import ADAPTER_CONFIG, NF4_BASE, TRAINED_CONFIG, Adapter, Merge
from megatrain.checkpoint.carried import (
    SOURCE_TABLE,
    TOKEN_FILES,
    VOCABULARY_FILES,
    WEIGHT_FILES,
    other_files,
    without,
)
from megatrain.checkpoint.export import export_together
from megatrain.checkpoint.frozen import frozen_location
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.weights import ModelWeights
from megatrain.config.schema import Config, ModelConfig
from megatrain.config.stages import CUSTOM
from megatrain.data.images.processor import PROCESSOR_FILES, TEMPLATE_FILE
from megatrain.data.tokenizer.loading import load_tokenizer
from megatrain.distributed.agreement import Ranks
from megatrain.distributed.shards import Shard
from megatrain.errors import UserError
from megatrain.io.owned import OwnedFolder, is_run_folder, written_aside
from megatrain.io.shared_folder import ranks_sharing
from megatrain.io.storage import Folder, is_busy, retried
from megatrain.models.hf.architecture import (
    has_text_half,
    is_tied,
    meta_model_of,
    read_architecture,
    set_tied,
    with_overrides,
)
from megatrain.models.hf.file_layout import FileLayout, owner_names
from megatrain.models.hf.internals import LazyTensors
from megatrain.models.hf.quantized_files import drop_quantization
from megatrain.models.hf.weight_files import (
    ADAPTER_FILE,
    ADAPTER_PICKLE,
    MTP_ADAPTER_FILE,
    fetch_file,
    find_weight_files,
    fingerprint_weights,
    folder_of,
    has_weight_files,
    read_adapter_file,
    stored_tensors,
)
from megatrain.models.quantization import has_merged_adapters, keeping_small_changes

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


class ModelSource:
    def __init__(
        self, path: str, settings: ModelConfig, with_adapter: bool = True, run: Config | None = None
    ) -> None:
        """An adapter that lies beside the weights is passed over unless `with_adapter` is set."""
        self.path, self._settings, self._path = path, settings, os.path.expanduser(path)
        self.options = [settings.revision, settings.from_scratch]
        path = located(self._path, run)
        if os.path.isfile(path):
            raise UserError(
                f"model.path: {path} is a file; give the folder that holds the model's config.json"
            )
        self.checkpoint = Checkpoint.find(path, Path(self._path) if _holds_run(Path(self._path)) else None)
        self.place = self.checkpoint.path if self.checkpoint else path
        """The folder, checkpoint or hub id that it is read from."""
        if self.checkpoint and self.checkpoint.state.get("stage") == CUSTOM.name:
            raise UserError(
                f"{path} holds the module of a task of your own, not a Hugging Face model; build it with the "
                "task's model() and load the weights that `megatrain export` writes"
            )
        if self.checkpoint is None and _is_missing_folder(path):
            raise UserError(f"model.path: there is no folder {path}")
        self._own = self._base = (
            str(self.checkpoint.model_folder()) if self.checkpoint else path,
            settings.revision,
        )
        self._adapter_settings = (
            _adapter_settings(*self._own) if with_adapter and not self.checkpoint else None
        )
        if self._adapter_settings and not (os.path.isdir(path) and has_weight_files(Path(path))):
            self._base = self._base_of(self._adapter_settings)
        self.location, self.revision = self._place_of(*_TOKENIZER_FILES)
        """A folder or hub id with the tokenizer."""

    @classmethod
    def for_run(cls, config: Config) -> "ModelSource":
        """A run outlives the checkpoint that it started from: it has its own copy of what it still needs."""
        if config.model.path is None:
            raise UserError("model.path is not set; give a hub id, a Hugging Face folder or a run folder")
        return cls(config.model.path, config.model, run=config)

    @classmethod
    def frozen_in(cls, checkpoint: Checkpoint, settings: ModelConfig) -> "ModelSource":
        """The weights that a run kept frozen, as LoRA's base or as its reference."""
        state = checkpoint.state
        config, record = state["config"], state.get("base") or state.get("reference") or {}
        path = frozen_location(checkpoint, settings.allow_pickle)
        own = {
            "revision": record.get("revision") or config["model"]["revision"],
            "from_scratch": config["model"]["from_scratch"],
        }
        try:
            source = cls(path, settings.model_copy(update=own), with_adapter=False)
            found = fingerprint_weights(source.files) if source.files else f"seed {config['seed']}"
            if found == state["model"]["frozen weights"]:
                return source
            problem = "its weights have changed"
        except UserError as error:
            problem = str(error).removeprefix("model.path: ")
        raise UserError(
            f"{checkpoint.path} needs the model that its run started from, {path}, but {problem}; put it back"
        )

    def other(self, path: str, options: list[Any] | None) -> "ModelSource":
        """Another model, read with the same permissions."""
        changes = dict(zip(("revision", "from_scratch"), options or (None, False), strict=True))
        return ModelSource(path, self._settings.model_copy(update=changes))

    @property
    def is_of_a_run(self) -> bool:
        """Whether a run wrote it, and so may prune, replace or move it."""
        place = Path(self.place).resolve()
        written = {"final", "base", *OwnedFolder(place.parent).names()}
        return bool(self.checkpoint) or (
            place.is_dir() and place.name in written and _holds_run(place.parent)
        )

    def _base_of(self, adapter: dict[str, Any]) -> tuple[str, str | None]:
        base = os.path.expanduser(adapter.get("base_model_name_or_path") or "")
        if not base or _is_missing_folder(base):
            raise UserError(
                f"model.path: {self._path} holds an adapter alone, and its base model {base!r} isn't there; "
                f"correct base_model_name_or_path in its {ADAPTER_CONFIG}"
            )
        return base, adapter.get("revision")

    def _place_of(self, *names: str) -> tuple[str, str | None]:
        """An adapter takes from its base the files that it lacks."""
        is_own = self._own == self._base or any(fetch_file(*self._own, name) for name in names)
        return self._own if is_own else self._base

    @property
    def has_adapter_files(self) -> bool:
        return self._adapter_settings is not None

    def without_adapter(self) -> "ModelSource":
        path, revision = self._base
        return ModelSource(path, self._settings.model_copy(update={"revision": revision}), with_adapter=False)

    def architecture(self) -> PreTrainedConfig:
        """The config of the model that `read` gives, with `model.overrides`."""
        config = self.stored_architecture()
        if self._adapter and is_tied(config) and self._merge.is_untied:
            set_tied(config, False)
        return with_overrides(config, self._settings.overrides)

    def stored_architecture(self) -> PreTrainedConfig:
        """The config before `model.overrides`."""
        config, trained = copy.deepcopy(self._stored_config), self._trained_config
        drop_quantization(config, is_read=not (self._settings.from_scratch or self.checkpoint))
        if self.has_adapter_files and self._adapter and not trained:
            if has_text_half(config) and any(".model.layers." in key for key in self._adapter.tensors):
                config = config.get_text_config()  # It was trained on that alone.
            _fit_to_adapter(config, self._adapter)
        return config

    @cached_property
    def _stored_config(self) -> PreTrainedConfig:
        """It is read once, since each further read would have every rank ask the Hub."""
        place = (str(self._trained_config), None) if self._trained_config else self._place_of("config.json")
        return read_architecture(*place, self._settings.trust_remote_code)

    @property
    def _trained_config(self) -> Path | None:
        return fetch_file(*self._own, TRAINED_CONFIG) if self._own != self._base else None

    @cached_property
    def _adapter(self) -> Adapter | None:
        if self.checkpoint:
            return Adapter.of(self.checkpoint) if self.checkpoint.state.get("base") else None
        if self._adapter_settings is None or self._settings.from_scratch:
            return None
        tensors = read_adapter_file(*self._own, self._settings.allow_pickle)
        trained = json.loads(self._trained_config.read_bytes()) if self._trained_config else {}
        on_nf4 = trained.get("quantization_config") == NF4_BASE
        return Adapter(self._path, self._adapter_settings, tensors, has_peft_keys=True, on_nf4=on_nf4)

    @cached_property
    def _merge(self) -> Merge:
        assert self._adapter is not None
        return Merge(
            self._adapter, meta_model_of(self.stored_architecture(), self._settings.trust_remote_code)
        )

    @cached_property
    def files(self) -> list[Path]:
        """The weight files, fetched on first use: an adapter's are its base's. A checkpoint has none."""
        if self.checkpoint or self._settings.from_scratch:
            return []
        return find_weight_files(*self._base, self._settings.allow_pickle)

    @property
    def has_weights(self) -> bool:
        return not self._settings.from_scratch and bool(self.checkpoint or self._adapter or self.files)

    def tensors(self) -> LazyTensors:
        """The tensors that an export of it would hold, by their keys in the files."""
        return (
            self._whole_model().stored() if self.checkpoint or self._adapter else stored_tensors(self.files)
        )

    def read(
        self, meta_model: PreTrainedModel, names: Collection[str] | None = None
    ) -> Iterable[tuple[str, torch.Tensor]]:
        """The tensors that the model has, or just `names`, under the model's names."""
        layout = FileLayout(meta_model, self.tensors())
        return ((name, layout.read(name)) for name in layout.names if names is None or name in names)

    def other_files(self) -> dict[str, bytes]:
        """All its files but the weights. An adapter has its base's too."""
        if self.checkpoint:
            return without(self.checkpoint.model_files(), (ADAPTER_CONFIG, SOURCE_TABLE))
        files = other_files(folder_of(*self._base, WEIGHT_FILES), self.files)
        own = other_files(folder_of(*self._own, WEIGHT_FILES), ()) if self._own != self._base else {}
        if own.keys() & _TOKENIZER_FILES:
            files = without(files, (*VOCABULARY_FILES, *TOKEN_FILES, TEMPLATE_FILE, "tokenizer*", "*.jinja"))
        return files | own

    def fill(self, meta_model: PreTrainedModel, shards: Mapping[str, Shard]) -> list[str]:
        """It reads the shards' own bytes where a checkpoint has the tensor as it is, and names those."""
        if self.checkpoint is None or self._adapter or not self.has_weights:
            return []
        stored, weights = self.checkpoint, self._whole_model()
        twice = {
            owner
            for name, owner in owner_names(meta_model).items()
            if name != owner and f"model/{name}" in stored.shapes
        }
        fitting = {
            key: shard
            for name, shard in shards.items()
            if stored.shapes.get(key := f"model/{name}") == tuple(shard.shape)
            and not weights.is_carried(name)
            and name not in twice
        }
        stored.fill(fitting)
        return [key.removeprefix("model/") for key in fitting]

    def _whole_model(self) -> ModelWeights:
        if self.checkpoint:
            return ModelWeights.of(
                self.checkpoint, self._settings.trust_remote_code, self._settings.allow_pickle
            )
        files = {"config.json": (config := self.stored_architecture()).to_json_string().encode()}
        if self._adapter:
            return ModelWeights.merged(self._merge, self.files, files)
        model = meta_model_of(config, self._settings.trust_remote_code)
        return ModelWeights.in_files(model, self.files, files)

    @property
    def needs_own_copy(self) -> bool:
        """Whether a run that keeps it frozen can't just read its weight files."""
        if not self.has_weights:
            return False
        if self.checkpoint or self._adapter:
            return True
        if not self._settings.quantize:
            return False
        weights = self._whole_model()
        return has_merged_adapters(weights.model, weights.shapes, weights.read_trained)

    @cached_property
    def generation_config(self) -> GenerationConfig:
        location, revision = self._place_of("generation_config.json")
        try:
            return retried(
                lambda: GenerationConfig.from_pretrained(location, revision=revision), location, is_busy
            )
        except OSError:
            return GenerationConfig()

    def fetch_together(self, ranks: Ranks, weights: bool = True) -> None:
        """Collective. One rank for each cache downloads what a run reads later, however long that takes."""
        asking_hub_once(
            lambda: (self.generation_config, weights and self.files), [self._own[0], self._base[0]], ranks
        )

    def kept_in(
        self, folder: Path, ranks: Ranks, may_be_there: bool = False, frozen: str | None = None
    ) -> "ModelSource":
        """Collective. The same model as plain weight files that no other run changes: itself, or a copy.

        `frozen` is the fingerprint of the weights that a resumed run has had so far.
        """
        with ranks.patiently():
            is_merged = self.needs_own_copy and not (
                frozen and not self._adapter and self.record()["fingerprint"] == frozen
            )
            is_kept = is_merged or (self.has_weights and self.is_of_a_run)
            is_lacking = is_kept and not (may_be_there and (folder / "config.json").exists())
        # A host that a resume adds lacks the copy that the others have.
        keeps, exports, copies = ranks.reduce_integers([is_kept, is_lacking and is_merged, is_lacking], "max")
        if exports:
            export_together(self.whole_with_files, folder, ranks, is_lacking)
        elif copies:
            writes = ranks_sharing(folder.parent, ranks)[0] == ranks.rank
            with ranks.patiently():
                if is_lacking and writes:
                    self._copy_files(folder)
        with ranks.together():
            return ModelSource(str(folder), self._settings) if keeps else self

    def _copy_files(self, folder: Path) -> None:
        """It makes no hard links, through which an edit of the original would reach the copy."""
        with written_aside(folder, replace=True) as aside:
            for path in (*self.files, *Path(self.place).glob("*.index.json")):
                Folder.at(path.parent).copy_file(path.name, Folder.at(aside))
            for name, data in self.other_files().items():
                Folder.at(aside).write(name, [data])

    def whole_with_files(self) -> ModelWeights:
        """The model with any adapter merged, and with all its other files."""
        weights = self._whole_model()
        if self.checkpoint is None:
            weights.files = self.other_files() | weights.files
        if self._settings.quantize and weights.model:
            weights.read_trained = keeping_small_changes(weights.model, weights.read_trained)
        return weights

    def tokenizer(self) -> Any:
        return load_tokenizer(self.location, self.revision, self._settings.trust_remote_code)

    @cached_property
    def unchanged_tokenizer(self) -> Any:
        """The tokenizer that came with the model, if any, without what a run adds to it."""
        with suppress(UserError):
            return self.tokenizer()
        return None

    def processor_files(self) -> dict[str, bytes]:
        place = self._place_of(*PROCESSOR_FILES)
        found = {name: fetch_file(*place, name) for name in (*PROCESSOR_FILES, TEMPLATE_FILE)}
        return {name: path.read_bytes() for name, path in found.items() if path}

    def fingerprint(self) -> str:
        """A digest of its weights, which is the same wherever they lie."""
        if self.checkpoint:
            # Not of the manifest's bytes, which a newer format would write otherwise.
            files = sorted(self.checkpoint.manifest.files.items())
            return hashlib.sha256(json.dumps(files).encode()).hexdigest()
        names = (ADAPTER_FILE, MTP_ADAPTER_FILE, ADAPTER_PICKLE) if self._adapter else ()
        adapter = [fetch_file(*self._own, name) for name in names]
        return fingerprint_weights([*self.files, *filter(None, adapter)])

    def record(self) -> dict[str, Any]:
        """The weight files' place and fingerprint."""
        location = self._base[0]
        is_local = os.path.isdir(location)
        commit = None if is_local or not self.files else self.files[0].parent.name
        return {
            "source": os.path.abspath(location) if is_local else location,
            "revision": commit,
            "fingerprint": fingerprint_weights(self.files),
        }


def _adapter_settings(location: str, revision: str | None) -> dict[str, Any] | None:
    try:
        found = find_adapter_config_file(location, revision=revision)
    except (OSError, ValueError):  # Reading the model's config will say what is wrong with the name.
        return None
    try:
        return dict(json.loads(Path(found).read_bytes())) if found else None
    except (ValueError, TypeError) as error:
        raise UserError(f"model.path: can't read {found} ({error})") from None


def _fit_to_adapter(config: PreTrainedConfig, adapter: Adapter) -> None:
    """An adapter may bring embeddings with more rows, or a classifier's head."""
    text = config.get_text_config()
    for key, read in adapter.tensors.items():
        module = key.removesuffix(".weight").removesuffix(".base_layer").removesuffix(".token_adapter")
        name = module.rpartition(".")[2]
        if name in ("score", "classifier") and adapter.settings.get("task_type") == "SEQ_CLS":
            config.num_labels = len(read())
            config.architectures = [f"{config.model_type}ForSequenceClassification"]
        elif name in ("embed_tokens", "wte", "embed_in", "word_embeddings", "embeddings", "lm_head"):
            text.vocab_size = max(text.vocab_size, len(read()))


def _holds_run(folder: Path) -> bool:
    return (folder / "status.json").exists() and is_run_folder(os.listdir(folder))


def _is_missing_folder(path: str) -> bool:
    """Whether it names a folder that isn't there, and not a hub id, which is `name` or `owner/name`."""
    looks_local = path.startswith((".", "/")) or path.count("/") > 1 or os.path.isdir(path.partition("/")[0])
    return looks_local and "://" not in path and not os.path.exists(path)
