"""The `rl` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from megatrain.config.durations import ClockTime, Span
from megatrain.config.section import Section, one_or_many
from megatrain.errors import UserError

# Where each algorithm departs from the defaults below, which are GRPO's.
_PRESETS: dict[str, dict[str, Any]] = {
    "dr_grpo": {"normalize_advantages": False, "average": "constant"},
    "dapo": {"average": "token", "clip_high": 0.28, "mask_truncated": True},
    "gspo": {"clip": 3e-4, "clip_high": 4e-4},
    "rloo": {"normalize_advantages": False},
    "ppo": {"average": "token", "group_size": 1, "kl": 0.05, "epochs": 4},
}
_SERVER_CAP = 2.0
_URL = re.compile(r"https?://(\[[\w:.%]+\]|[\w.-]+)(:\d{1,5})?(/[^\s,]*)?")

UnitInterval = Annotated[float, Field(ge=0, le=1)]


class RewardConfig(Section):
    function: str | None = None
    """`FILE.py:NAME`, `MODULE:NAME`, or a built-in one: `numeric_answer`, `math` or `format`."""
    model: str | None = None
    """A reward model: a hub id, Hugging Face folder, run folder or checkpoint."""
    weight: float = 1.0
    """Its weight in the sum of rewards."""
    name: str | None = None
    """Its name in the log; the function's by default."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """More keyword arguments for the function."""

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if (self.function is None) == (self.model is None):
            raise ValueError("a reward has either a `function` or a `model`")
        if self.model and self.options:
            raise ValueError("`options` are for a function; a reward model takes none")
        return self


def _as_list(value: object) -> object:
    items = value if isinstance(value, list | tuple) else [value]
    return [{"function": item} if isinstance(item, str) else item for item in items if item is not None]


def _urls(urls: list[str]) -> list[str]:
    if any("@" in url or "?" in url for url in urls):
        # Not a ValueError, which would be reported together with the value.
        raise UserError(
            "rl.server goes into checkpoints and trackers, so it can't hold a password or a query"
        )
    places = {url.rstrip("/").removesuffix("/v1") for url in urls}
    if not all(map(_URL.fullmatch, urls)) or len(places) < len(urls):
        raise ValueError("write each server once, as http://HOST:PORT, and several as a list: [URL, URL]")
    return urls


class PpoConfig(Section):
    gamma: UnitInterval = 1.0
    """The discount per token."""
    gae_lambda: UnitInterval = 0.95
    """GAE's trade between the value model's bias (0) and the returns' variance (1)."""
    value_clip: PositiveFloat | None = 0.2
    """How far a value may move from the rollout's before its loss is clipped; null for no limit."""
    value_lr: PositiveFloat | None = None
    """The value model's peak learning rate; `optim.lr` by default."""
    value_model: str | None = None
    """The value model's start, such as a reward model with the same tokenizer; `model.path` by default."""


class RlConfig(Section):
    algorithm: Literal["grpo", "dr_grpo", "dapo", "gspo", "rloo", "ppo"] = "grpo"
    """The method. It also sets the defaults of the keys that name it."""
    reward: Annotated[list[RewardConfig], BeforeValidator(_as_list)] = Field(default_factory=list)
    """One reward or a list to add up; each is a function's name or a mapping."""
    reward_timeout: ClockTime = Span(600, "seconds")
    """How long one call of a reward function, or of an environment's `reset`, may take."""
    group_size: PositiveInt = 8
    """Completions per prompt; 1 under `ppo`."""
    max_new_tokens: PositiveInt = 256
    """The most tokens that the model writes in a completion, over all its turns."""
    temperature: PositiveFloat = 1.0
    """Divides the logits, in sampling and in the loss."""
    top_k: PositiveInt | None = None
    """Sample among this many likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that make up this probability."""
    eval_temperature: NonNegativeFloat = 0.0
    """The temperature of evaluation's one completion per prompt; 0 takes the likeliest token."""
    kl: NonNegativeFloat = 0.0
    """Weight of the KL penalty; 0.05 under `ppo`. At 0 no reference model is loaded."""
    clip: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The importance ratio is clipped this far from 1; 0.0003 under `gspo`."""
    clip_high: PositiveFloat | None = None
    """Another distance for the upper side; 0.28 under `dapo`, 0.0004 under `gspo`."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Weigh tokens by the trainer's probability over the sampler's, up to this; 2 with `server`."""
    baseline: Literal["group", "batch"] = "group"
    """Whose mean and standard deviation a reward is compared with."""
    normalize_advantages: bool = True
    """Divide by the baseline's standard deviation, or for `ppo` whiten; false under `dr_grpo` and `rloo`."""
    average: Literal["sequence", "token", "constant"] = "sequence"
    """Average within each completion, over all tokens (`dapo`, `ppo`) or by the limit (`dr_grpo`)."""
    mask_truncated: bool = False
    """Leave completions that hit the length limit out of the loss; true under `dapo`."""
    overlong_buffer: PositiveInt | None = None
    """Over this many last tokens of `max_new_tokens`, the reward falls linearly by `overlong_penalty`."""
    overlong_penalty: PositiveFloat = 1.0
    """What a completion of the full length loses."""
    resample: NonNegativeInt = 0
    """Drop groups whose rewards are all equal, and sample up to this many more batches in their place."""
    epochs: PositiveInt = 1
    """Passes over each rollout; 4 under `ppo`."""
    minibatches: PositiveInt = 1
    """Updates per pass, each on a share of the prompts."""
    sampler: Literal["gathered", "sharded"] = "gathered"
    """Sample from a whole copy of the weights on each rank, or, slowly, on the shards if that won't fit."""
    max_sequences: PositiveInt = 256
    """The most sequences that a rank decodes, or has on the servers, at once. It bounds the KV cache."""
    tools: Annotated[list[str], BeforeValidator(one_or_many)] = Field(default_factory=list)
    """Functions that the model may call, each as `FILE.py:NAME` or `MODULE:NAME`."""
    environment: str | None = None
    """A factory of an object for each episode, whose public methods are tools; or a dict of factories."""
    max_turns: PositiveInt = 8
    """The most turns of the model in an episode with tools."""
    tool_timeout: ClockTime = Span(60, "seconds")
    """How long the calls of one turn may take."""
    server: Annotated[list[str], BeforeValidator(one_or_many), AfterValidator(_urls)] = Field(
        default_factory=list
    )
    """Sample on this vLLM server, or these, and not on the training ranks."""
    max_lag: NonNegativeInt = 0
    """How many steps old a rollout's weights may be. Above 0, the servers sample while the ranks train."""
    server_timeout: ClockTime = Span(1200, "seconds")
    """How long a server may take over one turn, or to load weights, before it counts as stalled."""
    server_wait: ClockTime = Span(300, "seconds")
    """How long to keep trying while no server answers."""
    log_completions: NonNegativeInt = 4
    """Completions to record at each logged step."""
    ppo: PpoConfig = Field(default_factory=PpoConfig)

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools or self.environment)

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        corrected = {"importance_cap": _SERVER_CAP} if given.get("server") else {}
        return _PRESETS.get(str(given.get("algorithm")), {}) | corrected | given

    @model_validator(mode="after")
    def _fits_the_algorithm(self) -> Self:
        if self.algorithm != "ppo" and self.ppo != PpoConfig():
            raise ValueError(
                f"rl.ppo has no effect under {self.algorithm}; remove it, or set rl.algorithm: ppo"
            )
        if self.baseline == "batch" and self.algorithm in ("ppo", "rloo"):
            raise ValueError(f"{self.algorithm} has a baseline of its own; remove rl.baseline")
        if self.resample and self.group_size < 2:
            raise ValueError("resample looks for unequal rewards in a group; set rl.group_size to 2 or more")
        if (self.overlong_buffer or 0) > self.max_new_tokens:
            raise ValueError(
                f"overlong_buffer is the end of max_new_tokens, so at most {self.max_new_tokens}"
            )
        if self.overlong_buffer is None and self.overlong_penalty != 1:
            raise ValueError("overlong_penalty needs rl.overlong_buffer")
        if self.algorithm != "ppo" and self.baseline == "group" and self.group_size < 2:
            raise ValueError(
                f"{self.algorithm} compares a prompt's completions; set rl.group_size to 2 or more"
            )
        if self.algorithm == "rloo" and (self.average != "sequence" or self.normalize_advantages):
            raise ValueError(
                "rloo has one unscaled loss per completion; remove average and normalize_advantages"
            )
        return self

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        needs = dict.fromkeys(
            ["max_turns", "tool_timeout"] * (not self.uses_tools), "rl.tools or rl.environment"
        )
        needs |= dict.fromkeys(["max_lag", "server_timeout", "server_wait"] * (not self.server), "rl.server")
        for key, needed in needs.items():
            if getattr(self, key) != RlConfig.model_fields[key].default:
                raise ValueError(f"{key} needs {needed}")
        if self.server and self.sampler == "sharded":
            raise ValueError("the ranks don't sample when there is a server; remove rl.sampler")
        if self.max_lag and self.resample:
            raise ValueError("resample makes a step's prompts depend on its rewards, so max_lag must be 0")
        return self
