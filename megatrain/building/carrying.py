"""What a run's checkpoints hold beside its trained weights, so that its result is a whole model."""

import copy
import json
from collections.abc import Callable
from typing import Any

from torch import Tensor

from megatrain.building.setup import Setup
from megatrain.building.start import StartingModel
from megatrain.building.steps import add_prediction_layers
from megatrain.checkpoint import carried
from megatrain.checkpoint.adapters import ADAPTER_CONFIG
from megatrain.checkpoint.older import began_without_carrying
from megatrain.checkpoint.weights import ModelWeights
from megatrain.data.images.processor import TEMPLATE_FILE, template_in
from megatrain.data.tokenizer.loading import tokenizer_files
from megatrain.distributed.shards import Shard
from megatrain.models.hf.architecture import is_classifier, is_incidental_key, meta_model_of
from megatrain.models.hf.file_layout import FileLayout, dropped_keys, owner_names
from megatrain.models.unrounded import unrounded_names
from megatrain.optim.parameter_groups import rate_factor


def describe(start: StartingModel, scalar_head: bool) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What a resume compares of the architecture, and the run's own files of a Hugging Face folder."""
    model, files = start.construct(scalar_head), start.processor_files
    config, whole = model.config, start.architecture
    if scalar_head:
        start.tokenizer.pad_token_id = config.get_text_config().pad_token_id = start.padding_id
    else:
        files["generation_config.json"] = _generation_config(start)
    described = json.loads(config.to_json_string(use_diff=False))
    # Where only a decoder is built, the result still has the source's other parts.
    is_part = type(config) is not type(whole) or whole.is_encoder_decoder
    if is_part and start.source.has_weights and not (scalar_head or is_classifier(whole)):
        config = whole
    files["config.json"] = config.to_json_string().encode()
    files |= tokenizer_files(start.tokenizer, config.model_type)
    if start.config.lora.rank:
        files[ADAPTER_CONFIG] = start.add_adapters(add_prediction_layers(model, start))
    return {key: value for key, value in described.items() if not is_incidental_key(key)}, files


def _generation_config(start: StartingModel) -> bytes:
    generation = copy.deepcopy(start.source.generation_config)
    if start.chat or start.config.model.tokenizer or generation.eos_token_id is None:
        stops = start.stop_token_ids
        generation.eos_token_id = stops[0] if len(stops) == 1 and not start.chat else stops or None
        generation.bos_token_id, generation.pad_token_id = start.tokenizer.bos_token_id, start.padding_id
    # Or transformers would take the model config's ids instead.
    generation._from_model_config = False
    return generation.to_json_string().encode()


def carry(
    start: StartingModel, meta_model: Callable[[], Any], setup: Setup
) -> tuple[dict[str, bytes], dict[str, Shard]]:
    """Collective. The source's other files on the first rank, and each rank's share of its tensors.

    A resumed run takes both from its checkpoint, and so needs its source no more.
    """
    world, resumed, source, settings = setup.mesh.world, setup.resumed, start.source, start.config.model
    files, tensors = {}, {}
    with world.patiently():
        if world.is_first:
            files = resumed.model_files() if resumed else source.other_files()
            files = files if resumed and "config" in resumed.state else _still_true(files, start)
        if start.config.lora.rank:  # An export reads the tensors of the base itself.
            return files, {}
        if resumed:
            kept = carried.carried_in(resumed)
            tensors = {key: kept[key]() for key in sorted(kept)[world.rank :: world.size]}
            # This launch may round or widen what the last one held exactly.
            if (resumed.state.get("layout") or {}).get("precision") != setup.precision.name:
                model, stored = meta_model(), ModelWeights.of(resumed).stored()
                rest = FileLayout(model, {key: stored[key] for key in stored if key not in kept})
                tensors |= _not_held_exactly(rest, model, setup)
            # Only the first rank is sure to have the source's weights at a resume.
            if world.is_first and began_without_carrying(resumed.state) and source.has_weights:
                ignored = _ignored(start, meta_model())
                tensors, files = tensors | ignored, files | carried.table_file(dict.fromkeys(ignored))
        elif source.has_weights:
            model, stored = meta_model(), source.tensors()
            dropped = dropped_keys(
                source.stored_architecture(), settings.overrides, stored, settings.trust_remote_code
            )
            layout = FileLayout(model, {key: stored[key] for key in stored if key not in dropped})
            tensors = _not_held_exactly(layout, model, setup)
            files |= carried.table_file(carried.table_of(layout)) if world.is_first else {}
    return files, {carried.SOURCE_PREFIX + key: Shard.whole(each) for key, each in tensors.items()}


def _ignored(start: StartingModel, model: Any) -> dict[str, Tensor]:
    """The source's tensors that have a place neither in its own architecture nor in the run's model."""
    stored = start.source.tensors()
    own = meta_model_of(start.source.stored_architecture(), start.config.model.trust_remote_code)
    routes = (route for each in (own, model) for route in FileLayout(each, stored).routes)
    placed = {key for route in routes if route.names for key in route.keys}
    return {key: read().clone() for key, read in stored.items() if key not in placed}


def _not_held_exactly(source: FileLayout, model: Any, setup: Setup) -> dict[str, Tensor]:
    """This rank's share of the tensors that the model ignores, or holds untrained in another type."""
    owners, unrounded, ranks = owner_names(model), unrounded_names(model), setup.mesh.world
    optimized = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    trained = {name for name in optimized if rate_factor(setup.config.optim, name)}
    untrained = [route for route in source.routes if trained.isdisjoint(map(owners.get, route.names))]
    found: dict[str, Tensor] = {}
    for route in untrained[ranks.rank :: ranks.size]:
        tensors = {key: source.stored[key]() for key in route.keys}
        is_frozen = optimized.isdisjoint(map(owners.get, route.names))
        held_as = setup.precision.working if is_frozen else setup.precision.master
        is_cast = not unrounded.isdisjoint(route.names) or any(t.dtype != held_as for t in tensors.values())
        if is_cast or not route.names:
            # Copied, since the source's files may be gone or changed by the time of a save.
            found |= {key: tensor.clone() for key, tensor in tensors.items()}
    return found


def _still_true(files: dict[str, bytes], start: StartingModel) -> dict[str, bytes]:
    """The files, without those that a loader would let overrule the run's own tokenizer or template."""
    if start.config.model.from_scratch:  # A model card or a licence would be that of other weights.
        return {name: data for name, data in files.items() if name.endswith(".py")}
    ours, theirs = start.tokenizer, start.source.unchanged_tokenizer
    outdated = ["chat_template.jinja", "additional_chat_templates/*"]
    if theirs is None or not theirs.get_vocab().items() <= ours.get_vocab().items():
        outdated += carried.VOCABULARY_FILES
    if theirs is None or (len(theirs), theirs.special_tokens_map) != (len(ours), ours.special_tokens_map):
        outdated += carried.TOKEN_FILES
    if template_in(files) != ours.chat_template:
        outdated.append(TEMPLATE_FILE)
    return carried.without(files, outdated)
