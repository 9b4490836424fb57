"""Which multi-token prediction layers a run trains. Stored ones that it doesn't train are carried along."""

import json
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from megatrain.building.start import Mtp, StartingModel
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.schema import MtpConfig
from megatrain.errors import UserError
from megatrain.models.hf.mtp import announcing, depth_of, takes_layers
from megatrain.models.hf.mtp_layouts import FAMILIES, PLAIN, layout_of
from megatrain.models.hf.weight_files import SAFETENSORS, fetch_file

logger = logging.getLogger(__name__)

_SIGNS = ("mtp", "eh_proj")


def with_prediction_layers(start: StartingModel, resumed: Checkpoint | None) -> StartingModel:
    """A resumed run has those that it began with, and so needs no source to tell."""
    settings = start.config.mtp
    if resumed:
        begun = layers_in(resumed)
        wanted = settings.layers if settings.weight else 0
        if wanted not in (None, begun.layers):
            raise UserError(
                f"mtp: {resumed.path} trains {begun.layers} prediction layer(s), and these settings ask for "
                f"{wanted}. Restore them, or start a new run in another output_dir, with it as model.path."
            )
        if wanted is None and not begun.layers and _was_carrying(start, resumed):
            logger.warning("This run began without training multi-token prediction layers, and goes on so.")
        return _taking(start, begun)
    keys = start.source.tensors().keys() if start.source.has_weights else None
    chosen = _choose(start, keys)
    if not chosen.layers and settings.layers is None and settings.weight not in (0, MtpConfig().weight):
        raise UserError("mtp.weight: the model has no prediction layers that can train; set mtp.layers: 1")
    _report(start, chosen, keys)
    return _taking(start, chosen)


def with_planned_layers(start: StartingModel) -> StartingModel:
    """It downloads no weights. Where their keys can't be had without, it believes the config."""
    source, keys = start.source, None
    with suppress(UserError):
        if source.checkpoint or (os.path.isdir(source.place) and not source.has_adapter_files):
            keys = source.tensors().keys() if source.has_weights else None
        elif not start.config.model.from_scratch:
            index = fetch_file(source.location, source.revision, SAFETENSORS[1])
            keys = json.loads(index.read_bytes())["weight_map"].keys() if index else None
    return _taking(start, _choose(start, keys))


def layers_in(checkpoint: Checkpoint) -> Mtp:
    """Those that its run trains. One that was imported or averaged shows them by its tensors alone."""
    if "config" in checkpoint.state:
        return Mtp(**checkpoint.state["model"].get("mtp", {}))
    count = max(map(depth_of, checkpoint.weight_shapes()), default=0)
    return Mtp(count, count)


def _choose(start: StartingModel, keys: Collection[str] | None) -> Mtp:
    """`keys` are those of the source's weights, if it has any."""
    settings, layout = start.config.mtp, layout_of(start.architecture)
    stated, own = _stated(start), start.source.stored_architecture().get_text_config() if keys else None
    stored = layout.count_in(keys, own) if layout and keys else 0
    usual = (stated or 0) if keys is None else min(stored, stored if stated is None else stated)
    # Such layers are stored under the numbers that follow the blocks', which another depth gives to others.
    depth = start.architecture.get_text_config().num_hidden_layers if layout and layout.follows_blocks else 0
    is_displaced = bool(depth and own and own.num_hidden_layers != depth)
    if not settings.weight or settings.layers == 0:
        return Mtp(0, stored)
    if settings.layers is None:
        return Mtp(int(min(usual, layout.most)) if layout and not is_displaced else 0, stored)

    kind = start.architecture.model_type
    is_foreign = not stored and any(sign in key for key in keys or () for sign in _SIGNS)
    if layout is None or is_foreign or (layout is PLAIN and not takes_layers(start.construct())):
        raise UserError(f"mtp.layers: a {kind} model can't train prediction layers; these can: {FAMILIES}")
    if settings.layers > layout.most:
        raise UserError(f"mtp.layers: the files of a {kind} model have a place for {layout.most} such layer")
    if is_displaced:
        raise UserError(
            "mtp.layers: model.overrides changes num_hidden_layers, after which this family numbers its "
            "prediction layers; remove one of the two"
        )
    return Mtp(settings.layers, stored)


def _stated(start: StartingModel) -> int | None:
    text = start.architecture.get_text_config()
    keys = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
    return next((count for key in keys if (count := getattr(text, key, None)) is not None), None)


def _taking(start: StartingModel, mtp: Mtp) -> StartingModel:
    """The config states the result's layers, also under the keys by which `generate` finds them."""
    whole = start.architecture
    stated = getattr(whole.get_text_config(), "num_mtp_layers", None) or 0
    if mtp.layers and layout_of(whole) and not mtp.layers <= stated <= max(mtp):
        whole = announcing(whole, max(mtp))
    return replace(start, mtp=mtp, architecture=whole)


def _was_carrying(start: StartingModel, resumed: Checkpoint) -> bool:
    """Whether a new run with these settings might train some. An older version's run has no such settings."""
    before = resumed.state.get("config", {}).get("mtp")
    if before is None:
        return bool(_stated(start)) or any(sign in key for key in resumed.shapes for sign in _SIGNS)
    return bool(before != start.config.mtp.model_dump(mode="json"))


def _report(start: StartingModel, chosen: Mtp, keys: Collection[str] | None) -> None:
    settings = start.config.mtp
    if chosen.layers:
        new = max(0, chosen.layers - chosen.stored)
        logger.info(
            f"Multi-token prediction trains {chosen.layers} further layer(s), {new} of them from random "
            f"weights, at a weight of {settings.weight:g}."
        )
    elif not settings.weight or settings.layers == 0:
        logger.info("No prediction layer trains or is added. Any that the model has are carried along.")
    elif any(sign in key for key in keys or () for sign in _SIGNS):
        logger.warning(
            "This model's multi-token prediction layers are carried along untrained, so their drafts will "
            f"get worse. Those of {FAMILIES} train, at the depth and count that their config states."
        )
    elif _stated(start):
        advice = "; mtp.layers: 1 would add one" if layout_of(start.architecture) else ""
        lack = "they are of a kind that can't train" if keys is None else "its files have none"
        logger.warning(f"The config states multi-token prediction layers, but {lack}, so none train{advice}.")
