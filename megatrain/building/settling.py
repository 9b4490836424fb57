"""What a run settles about its model at its first launch, and takes from its checkpoint afterwards."""

import copy
import logging
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from megatrain.building.mtp import layers_in
from megatrain.building.start import StartingModel
from megatrain.checkpoint.adapters import ADAPTER_CONFIG
from megatrain.checkpoint.older import architecture_as_begun, began_without_adapter, trained_inner_towers
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.loading import flatten
from megatrain.errors import listed
from megatrain.models import lora
from megatrain.models.hf.architecture import is_tied, set_tied
from megatrain.models.hf.rotary import follow_trained_length, raise_position_count

logger = logging.getLogger(__name__)


def settled(
    start: StartingModel, resumed: Checkpoint | None, length: int, scalar_head: bool
) -> StartingModel:
    """The model as a run trains it, on sequences of at most that length."""
    if resumed and "config" not in resumed.state:  # Imported or averaged.
        resumed = None
    start = _with_positions(as_begun(start, resumed) if resumed else start, length, resumed)
    is_head_frozen = start.config.lora.rank and not (scalar_head or start.has_new_tokens)
    if not (is_head_frozen and (tokens := _untrained_tokens(start))):
        return start
    logger.warning(
        "The model has never been trained to write %s, which adapters alone can't teach it. %s",
        listed(tokens),
        "This run began with its output layer frozen and goes on so; a new run would train it."
        if resumed
        else "So the embeddings and the output layer train too.",
    )
    return replace(start, has_new_tokens=resumed is None)


def as_begun(start: StartingModel, checkpoint: Checkpoint) -> StartingModel:
    """The model as that checkpoint's run settled it."""
    state, settings, whole = checkpoint.state, start.config.model, copy.deepcopy(start.architecture)
    begun = architecture_as_begun(whole, state)
    start = replace(start, architecture=begun, mtp=start.mtp or layers_in(checkpoint))
    if begun is not whole:
        refusal = "this run began on the model's text half; a new one takes them"
        start = replace(start, source_processor={}, images=None, image_refusal=refusal)
    before = state["model"].get("architecture", {})
    follow_trained_length(begun.get_text_config(), before.get("text_config") or before, settings.overrides)
    if before.get("tie_word_embeddings") and not (
        is_tied(begun) or "tie_word_embeddings" in settings.overrides
    ):
        set_tied(begun, True)  # Merging the run's adapters may have untied them.
    if start.source.has_adapter_files and began_without_adapter(state, start.source.record()["fingerprint"]):
        logger.warning("This run began without the adapter in %s, and goes on so.", settings.path)
        start = replace(start, source=start.source.without_adapter())
    if "lora" not in state["model"]:
        return replace(start, trains_inner_towers=trained_inner_towers(checkpoint.shapes))
    trained = set(map(lora.name_in_base, checkpoint.weight_shapes()))
    model = start.construct(scalar_head="score.weight" in trained)
    return replace(
        start,
        has_new_tokens=start.has_new_tokens or _name_of(model, model.get_input_embeddings()) in trained,
        earlier_adapters=checkpoint.model_files().get(ADAPTER_CONFIG),
    )


def _with_positions(start: StartingModel, length: int, resumed: Checkpoint | None) -> StartingModel:
    architecture = copy.deepcopy(start.architecture)
    text, key = architecture.get_text_config(), "max_position_embeddings"
    if resumed and not any(name.endswith(key) for name in flatten(start.config.model.overrides)):
        saved = resumed.state["model"].get("architecture", {})
        length = max(length, (saved.get("text_config") or saved).get(key) or 0)
    stated = getattr(text, key, None)
    if not (stated and length > stated and getattr(text, "rope_parameters", None)):
        return start
    if raise_position_count(text, length):
        start.tokenizer.model_max_length = max(start.tokenizer.model_max_length, length)
        outcome = f"The saved model will state {length}."
    else:
        outcome = "It stays, as dynamic rotary scaling starts from it."
    logger.warning(
        "Sequences may have %d tokens, past the model's %s of %d. %s", length, key, stated, outcome
    )
    return replace(start, architecture=architecture)


def _untrained_tokens(start: StartingModel) -> list[str]:
    """The tokens that end a turn or are in `chat.special_tokens`, and that were never a target."""
    if not (start.chat and start.source.has_weights):
        return []
    ends, tokenizer, model = start.chat.stop_token_ids, start.tokenizer, start.construct()
    ids = [each for each in ends if each != tokenizer.eos_token_id or each == ends[0]]
    ids += tokenizer.convert_tokens_to_ids(list(start.config.chat.special_tokens))
    heads = start.source.read(model, [str(_name_of(model, model.get_output_embeddings()))])
    untrained = [each for _, weight in heads for each in lora.untrained_rows(weight, sorted(set(ids)))]
    return list(tokenizer.convert_ids_to_tokens(untrained))


def _name_of(model: PreTrainedModel, layer: Any) -> str | None:
    """The name of the layer's weight. A tied weight goes by its first."""
    weight = getattr(layer, "weight", None)
    return next((name for name, parameter in model.named_parameters() if parameter is weight), None)
