"""Where each family of models stores its multi-token prediction layers, and how its config counts them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

FAMILIES = "DeepSeek-V3, GLM-4.5, ERNIE 4.5, Qwen3-Next, Qwen3.5, and models with blocks like Llama's"
PARTS = ("enorm", "hnorm", "eh_proj", "post_norm", "mtp_block")
"""A layer's modules, by their names in `transformers`' `MtpModel`, which are ours too."""


@dataclass(frozen=True)
class Layout:
    """In its patterns, `k` counts the prediction layers, and `n` goes on from the model's last block."""

    count_key: str
    prefixes: tuple[str | None, ...]
    """Where each of `PARTS` lies in the files. Without a `post_norm`, a layer ends in the model's norm."""
    most: float = math.inf
    copies: tuple[str, ...] = ()
    """The keys under which a layer repeats the embeddings and the output layer."""

    def places(self, layer: int, text: Any) -> dict[str, str]:
        """The prefix of each part's keys, by the prefix of its names in the model."""
        number = text.num_hidden_layers + layer if self.follows_blocks else None
        return {
            f"mtp.layers.{layer}.{part}.": prefix.format(k=layer, n=number) + "."
            for part, prefix in zip(PARTS, self.prefixes, strict=True)
            if prefix
        }

    def count_in(self, keys: Collection[str], text: Any) -> int:
        """The number of layers that files with these keys hold."""

        def is_stored(layer: int) -> bool:
            *own, _ = self.places(layer, text).values()
            return layer < self.most and all(f"{prefix}weight" in keys for prefix in own)

        return next(layer for layer in count() if not is_stored(layer))

    @property
    def follows_blocks(self) -> bool:
        return "{n}" in str(self.prefixes[0])


_NEXT, _ERNIE = "model.layers.{n}", "model.mtp_{}.{{k}}".format
_AFTER_THE_BLOCKS = Layout(
    "num_nextn_predict_layers",
    (f"{_NEXT}.enorm", f"{_NEXT}.hnorm", f"{_NEXT}.eh_proj", f"{_NEXT}.shared_head.norm", _NEXT),
    copies=(f"{_NEXT}.embed_tokens.weight", f"{_NEXT}.shared_head.head.weight"),
)
_QWEN = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm", "mtp.layers.0")
_LAYOUTS = {
    **dict.fromkeys(("deepseek_v3", "glm4_moe"), _AFTER_THE_BLOCKS),
    "ernie4_5_moe": Layout(
        "num_nextn_predict_layers",
        (_ERNIE("emb_norm"), _ERNIE("hidden_norm"), _ERNIE("linear_proj"), None, _ERNIE("block")),
        most=1,
    ),
    "qwen3_next": Layout("num_nextn_predict_layers", _QWEN, most=1),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), Layout("mtp_num_hidden_layers", _QWEN, most=1)),
}
PLAIN = Layout("num_mtp_layers", tuple(f"mtp.layers.{{k}}.{part}" for part in PARTS))
"""`MtpModel`'s own names, for a family that has none."""


def layout_of(config: Any) -> Layout | None:
    """It is None for a model that brings its own code, or whose family has such layers of another kind."""
    text = config.get_text_config()
    layout = _LAYOUTS.get(text.model_type)
    if not type(text).__module__.startswith("transformers."):
        return None
    if layout:
        return None if layout.follows_blocks and text is not config else layout
    has_own = hasattr(type(text), "num_mtp_layers") or hasattr(text, "num_nextn_predict_layers")
    return None if has_own else PLAIN


def respelled(name: str, prefixes: Mapping[str, str]) -> str | None:
    """The name with the first of the prefixes that it has replaced, or None if it has none of them."""
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), None)
