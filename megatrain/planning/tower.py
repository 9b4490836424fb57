"""An image encoder's activations, by a formula: its shapes depend on its input, so it can't be traced."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megatrain.config.schema import Config
from megatrain.data.batch import BadRecord
from megatrain.data.images.marks import with_marks
from megatrain.data.loaders import first_record
from megatrain.errors import UserError

ASSUMED = "Rows are planned as full of image tokens, and the tower's activations by a formula."


@dataclass(frozen=True)
class TowerCost:
    """The sizes are in elements, for each image token."""

    pixels: float
    hidden: float
    layer: float
    """What a layer keeps for backward: its norms' and products' inputs, and queries, keys and values."""
    trained_layers: int

    @classmethod
    def of(cls, architecture: Any, config: Config) -> "TowerCost | None":
        """It gives None for a run that shows no sign of images."""
        vision: Any = getattr(architecture, "vision_config", None)
        sizes = [getattr(vision, key, None) for key in ("hidden_size", "intermediate_size", "patch_size")]
        if not all(isinstance(size, int) for size in sizes) or not _has_images(config):
            return None
        hidden, inner, patch = vision.hidden_size, vision.intermediate_size, vision.patch_size
        merged = getattr(vision, "spatial_merge_size", None) or getattr(architecture, "scale_factor", 1)
        patches = merged**2
        if tokens := getattr(architecture, "mm_tokens_per_image", None):
            patches = (vision.image_size // patch) ** 2 / tokens
        layers = getattr(vision, "depth", None) or vision.num_hidden_layers
        pixels = 3 * patch**2 * getattr(vision, "temporal_patch_size", 1)
        trained = layers * (config.images.tower == "trained")
        return cls(patches * pixels, patches * hidden, patches * (8 * hidden + 2 * inner), trained)

    def added_to(self, phases: Sequence[Any], token_bytes: float, checkpointing: str) -> list[Any]:
        """The tower runs where the embeddings do. `token_bytes` is tokens times an element's bytes."""
        share = {
            "none": 1,
            "selective": 0.75,
        }.get(checkpointing, self.hidden / self.layer)
        kept = self.pixels + self.trained_layers * self.layer * share
        most = kept + self.layer * (1 if self.trained_layers else 0.75)
        return [
            phase._replace(activations=phase.activations + token_bytes * (most if phase.place < 0 else kept))
            for phase in phases
        ]


def _has_images(config: Config) -> bool:
    if config.images != Config().images:
        return True
    with suppress(UserError, BadRecord):  # A plan needs no data.
        return bool(with_marks(first_record(config.data))[1])
    return False
