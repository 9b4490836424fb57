"""The settings that `megatrain STAGE --help` lists, from the schema."""

import json
import textwrap
from collections.abc import Iterator

from pydantic import BaseModel

from megatrain.config.loading import flatten, sections_in
from megatrain.config.schema import Config
from megatrain.config.stages import Stage
from megatrain.config.suggestions import suggestion
from megatrain.errors import UserError

_MAIN = [
    *["model.path", "data.train", "data.eval", "output_dir", "data.seq_len", "train.batch_size"],
    *["train.max_steps", "train.epochs", "optim.lr", "optim.warmup", "precision", "lora.rank"],
    *["model.activation_checkpointing", "checkpoint.every", "log.trackers"],
]
_OWN = {
    "pretrain": ["model.from_scratch", "model.tokenizer", "train.max_tokens", "optim.name", "optim.schedule"],
    "sft": ["chat.template", "chat.train_on"],
    "dpo": ["dpo.loss", "dpo.beta"],
    "distill": ["distill.teacher", "distill.divergence", "distill.temperature", "distill.on_policy"],
    "rl": [
        "rl.reward",
        "rl.algorithm",
        "rl.group_size",
        "rl.max_new_tokens",
        "rl.kl",
        "rl.tools",
        "rl.server",
    ],
}
_WIDTH = 100


def settings_help(stage: Stage, topic: str | None) -> str:
    """The main settings; or with a topic `all`, a section or one key."""
    meanings = dict(_meanings(Config, ""))
    if topic is None:
        keys = _MAIN + _OWN.get(stage.name, [])
    else:
        keys = [key for key in meanings if topic == "all" or f"{key}.".startswith(f"{topic}.")]
    if not keys:
        sections = [key.partition(".")[0] for key in meanings]
        known = list(dict.fromkeys([*sections, *meanings]))
        raise UserError(f"--help takes all, a section or a key, not {topic!r}{suggestion(str(topic), known)}")
    defaults = (
        flatten(Config().model_dump(mode="json")) | {"output_dir": f"runs/{stage.name}"} | stage.defaults
    )
    lines = []
    for key in keys:
        default = defaults.get(key, {})
        lines.append(f"  --{key} {default if isinstance(default, str) else json.dumps(default)}")
        lines += textwrap.wrap(meanings[key], _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def _meanings(section: type[BaseModel], prefix: str) -> Iterator[tuple[str, str]]:
    section.model_rebuild()
    for name, field in section.model_fields.items():
        if field.description:
            yield prefix + name, field.description
        else:
            for inner in sections_in(field.annotation):
                yield from _meanings(inner, f"{prefix}{name}.")
