"""The arithmetic of an image encoder and its projector, by the rules of `flops.py`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from megatrain.kernels.packing import Image
from megatrain.models.hf.images import frozen_towers


@dataclass(frozen=True)
class TowerFlops:
    """A tower without a gradient costs its forward pass alone."""

    per_patch: float
    per_pair: float
    """The cost of attention between two patches of one tile."""
    per_token: float
    """The projector, which runs on merged patches."""
    patch_area: int
    values_per_patch: int
    token_id: int

    @classmethod
    def of(cls, model: PreTrainedModel) -> "TowerFlops | None":
        """The encoder's shape, if it is a transformer on patches."""
        vision: Any = getattr(model.config, "vision_config", None)
        layers = getattr(vision, "depth", None) or getattr(vision, "num_hidden_layers", None)
        tower, encoder = frozen_towers(model, "frozen"), frozen_towers(model, "projector")
        if not (tower and encoder and layers and isinstance(getattr(vision, "patch_size", None), int)):
            return None
        in_encoder: list[nn.Parameter] = []
        in_projector: list[nn.Parameter] = []
        for path, owner in model.named_modules():
            # SigLIP's pooling head runs on one token.
            is_idle = isinstance(owner, nn.Embedding) or "audio" in path or "head" in path.split(".")
            if tower.fullmatch(path) and not is_idle:
                weights = (each for each in owner.parameters(recurse=False) if each.ndim > 1)
                (in_encoder if encoder.fullmatch(path) else in_projector).extend(weights)
        trains_encoder = any(each.requires_grad for each in in_encoder)
        trains = trains_encoder or any(each.requires_grad for each in in_projector)
        width, area = getattr(vision, "embed_dim", None) or vision.hidden_size, vision.patch_size**2
        return cls(
            _products(in_encoder, trains_encoder),
            (12 if trains_encoder else 4) * layers * width,
            _products(in_projector, trains),
            area,
            3 * area * getattr(vision, "temporal_patch_size", 1),
            model.config.image_token_id,
        )

    def count(self, images: Iterable[Image]) -> float:
        total = 0.0
        for image in images:
            if (pixels := image.inputs.get("pixel_values")) is None:
                continue
            patches = pixels.numel() / self.values_per_patch
            # Pixels come as tiles, or as the flat patches of one.
            in_tile = pixels.shape[-2] * pixels.shape[-1] / self.patch_area if pixels.ndim > 3 else patches
            total += patches * (self.per_patch + in_tile * self.per_pair)
            total += (image.ids == self.token_id).sum() * self.per_token
        return float(total)


def _products(weights: list[nn.Parameter], has_backward: bool) -> float:
    return sum((2 + 2 * has_backward + 2 * each.requires_grad) * each.numel() for each in weights)
