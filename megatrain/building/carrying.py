"""The tensors and files that a run takes along from its source, to give them back in its result."""

from collections.abc import Callable
from typing import Any, NamedTuple

from megatrain.building.setup import Setup
from megatrain.building.start import StartingModel
from megatrain.checkpoint import carried
from megatrain.data.images.processor import TEMPLATE_FILE, template_in
from megatrain.distributed.shards import Shard
from megatrain.models.hf.file_layout import FileLayout


class Carried(NamedTuple):
    files: dict[str, bytes]
    """The source's other files, which only the first rank has."""
    tensors: dict[str, Shard]
    """This rank's share, by their keys in a checkpoint."""


def carry(start: StartingModel, meta_model: Callable[[], Any], setup: Setup) -> Carried:
    """Collective. A resumed run takes them from its checkpoint, and so needs its source no more."""
    world, resumed, source = setup.mesh.world, setup.resumed, start.source
    files, tensors = {}, {}
    with world.patiently():
        if resumed:
            files = resumed.model_files() if world.is_first else {}
            files = files if "config" in resumed.state or not files else _still_true(files, start)
            reads = sorted(carried.carried_in(resumed).items())[world.rank :: world.size]
            tensors = {carried.SOURCE_PREFIX + key: Shard.whole(read()) for key, read in reads}
        elif world.is_first:
            files = _still_true(source.other_files(), start)
        # Under LoRA, an export reads the tensors of the base itself.
        if source.has_weights and not (resumed or start.config.lora.rank):
            model, stored = meta_model(), source.tensors()
            dropped = source.dropped_keys(model, stored)
            layout = FileLayout(model, {key: stored[key] for key in stored if key not in dropped})
            tensors = carried.tensors_to_carry(layout, model, setup.precision.working, world)
            files |= carried.table_file(carried.table_of(layout)) if world.is_first else {}
    return Carried(files, tensors)


def _still_true(files: dict[str, bytes], start: StartingModel) -> dict[str, bytes]:
    """The files, without those that a loader would let overrule the run's own tokenizer or template."""
    if start.config.model.from_scratch:  # A model card or a licence would be that of other weights.
        return {name: data for name, data in files.items() if name.endswith(".py")}
    ours, theirs = start.tokenizer, start.source_tokenizer
    outdated = ["chat_template.jinja", "additional_chat_templates/*"]
    if theirs is None or not theirs.get_vocab().items() <= ours.get_vocab().items():
        outdated += carried.VOCABULARY_FILES
    if theirs is None or (len(theirs), theirs.special_tokens_map) != (len(ours), ours.special_tokens_map):
        outdated += carried.TOKEN_FILES
    if template_in(files) != ours.chat_template:
        outdated.append(TEMPLATE_FILE)
    return carried.without(files, outdated)
