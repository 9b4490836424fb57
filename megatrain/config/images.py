"""The `images` section."""

from typing import Literal

from pydantic import Field, JsonValue, PositiveInt

from megatrain.config.section import Section


class ImagesConfig(Section):
    tower: Literal["frozen", "projector", "trained"] = "frozen"
    """What trains beside the decoder, or gets adapters: nothing, the projector, or the image encoder too."""
    max_pixels: PositiveInt = 50_000_000
    """An image with more is a bad row, and isn't decoded."""
    allow_from: list[str] = Field(default_factory=list)
    """Private hosts or networks that records may fetch from, and folders that remote records may read."""
    processor: dict[str, JsonValue] = Field(default_factory=dict)
    """Changes to the model's image processor, such as `size`. They are saved with the result."""
