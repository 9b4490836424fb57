"""Each stage's defaults, refusals and demo. They stand apart from its task so as to load no heavy library."""

from dataclasses import dataclass, field
from typing import Any

from megatrain.config.rl import RlConfig
from megatrain.config.schema import ModelConfig
from megatrain.errors import UserError

DEMO_ASSETS = "runs/demo-assets"


@dataclass(frozen=True)
class Stage:
    name: str
    defaults: dict[str, Any]
    """The defaults that differ from the schema's, by dotted key."""
    refused: dict[str, str] = field(default_factory=dict)
    """The keys, or with a last dot the sections, that must keep their defaults here; each with the reason."""
    demo: dict[str, Any] = field(default_factory=dict)
    demo_recipe: dict[str, Any] = field(default_factory=dict)
    """The demo's optimizer settings that only work together."""
    demo_starts_from: str | None = None
    """The stage whose demo makes this demo's model."""
    demo_start_keys: tuple[str, ...] = ("model.path",)
    """The keys that name that model."""
    demo_prompts: tuple[str, ...] = ()
    """What the demo's model is asked when it ends."""


_TUNING = {"optim.betas": [0.9, 0.999], "optim.weight_decay": 0.0, "data.seq_len": 2048}
NO_Z_LOSS = dict.fromkeys(["train.z_loss", "moe.z_loss"], "it is a term of the next-token loss")
_SAMPLER_KEYS = (
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "sampler",
    "max_sequences",
    "log_completions",
)
_SUMS = ("What is 7 + 5?", "What is 13 + 6?")


def _demo_data(name: str) -> dict[str, Any]:
    return {"data.train": f"{DEMO_ASSETS}/{name}.jsonl", "data.eval": f"{DEMO_ASSETS}/{name}_eval.jsonl"}


_DEMO = {"data.seq_len": 128, "eval.every": 100, "checkpoint.every": 100, "log.every": 20}

STAGES = {
    "pretrain": Stage(
        "pretrain",
        defaults={"optim.warmup": "1%", "guard.spikes": True, "guard.sigma": 6.0, "guard.start": 10},
        demo={
            **_DEMO,
            **_demo_data("text"),
            "model.path": f"{DEMO_ASSETS}/model",
            "train.batch_size": 16,
            "train.max_steps": 90,
            "optim.lr": 4e-3,
            "optim.warmup": "5%",
        },
        demo_recipe={
            "optim.name": "muon",
            "optim.base_width": 256,
            "optim.betas": [0.7, 0.95],
            "optim.lr": 0.016,
            "optim.schedule": "linear",
        },
        demo_prompts=("Return the",),
    ),
    "sft": Stage(
        "sft",
        defaults={
            **_TUNING,
            "optim.lr": 2e-5,
            "optim.warmup": "3%",
            "train.batch_size": 32,
            "guard.spikes": True,
        },
        demo={
            **_DEMO,
            **_demo_data("sums"),
            "model.path": f"{DEMO_ASSETS}/model",
            "train.max_steps": 300,
            "optim.lr": 2e-3,
        },
        demo_prompts=_SUMS,
    ),
    "dpo": Stage(
        "dpo",
        defaults={**_TUNING, "optim.lr": 5e-7, "optim.warmup": "10%", "train.batch_size": 32},
        demo={
            **_DEMO,
            **_demo_data("pairs"),
            "train.max_steps": 100,
            "optim.lr": 1e-4,
            "dpo.sft_weight": 1.0,
        },
        demo_starts_from="sft",
        demo_prompts=_SUMS,
        refused=NO_Z_LOSS,
    ),
    "reward": Stage(
        "reward",
        defaults={**_TUNING, "optim.lr": 1e-5, "optim.warmup": "3%", "train.batch_size": 32},
        demo={**_DEMO, **_demo_data("pairs"), "train.max_steps": 200, "optim.lr": 5e-4},
        demo_starts_from="sft",
        refused={
            **NO_Z_LOSS,
            **dict.fromkeys(["log.prompts", "eval.benchmarks"], "a reward model writes no text"),
        },
    ),
    "rl": Stage(
        "rl",
        defaults={
            **_TUNING,
            "data.seq_len": 1024,
            "optim.lr": 1e-6,
            "optim.schedule": "constant",
            "train.batch_size": 32,
            "checkpoint.every": 50,
            "eval.every": 50,
            "log.every": 1,
        },
        demo={
            **_DEMO,
            **_demo_data("sums"),
            "rl.reward": "numeric_answer",
            "rl.max_new_tokens": 12,
            "train.batch_size": 16,
            "train.max_steps": 100,
            "optim.lr": 1e-4,
        },
        demo_starts_from="sft",
        demo_prompts=_SUMS,
        refused={
            **NO_Z_LOSS,
            **dict.fromkeys(
                ["guard.spikes", "guard.sigma"],
                "a policy's loss stays near zero, so it has no level to spike from",
            ),
            "guard.replay": "a step samples its own rows, and may make several updates",
            "lora.dropout": "the sampler and the trainer must give a token the same probability",
        },
    ),
    "distill": Stage(
        "distill",
        defaults={**_TUNING, "optim.lr": 5e-5, "optim.warmup": "3%", "train.batch_size": 32},
        demo={
            **_DEMO,
            **_demo_data("sums"),
            "model.overrides": {"num_hidden_layers": 2},
            "train.max_steps": 200,
            "optim.lr": 2e-3,
        },
        demo_starts_from="sft",
        demo_start_keys=("model.path", "distill.teacher"),
        demo_prompts=_SUMS,
        refused={
            **NO_Z_LOSS,
            "dpo.": "its loss is a divergence",
            **{
                f"rl.{key}": "it uses only RL's sampler"
                for key in RlConfig.model_fields
                if key not in _SAMPLER_KEYS
            },
        },
    ),
}


_MODEL_KEYS = [f"model.{key}" for key in ModelConfig.model_fields if key != "activation_checkpointing"]
CUSTOM = Stage(
    "custom",
    # Whether compiling pays is judged from tokens, which a plain task's rows don't have.
    defaults={"compile": False},
    refused={
        **dict.fromkeys([*_MODEL_KEYS, "lora.", "moe.", "mtp."], "its model() builds the model"),
        **dict.fromkeys(["chat.", "data.seq_len", "data.isolate_documents"], "its encode() makes the rows"),
        **dict.fromkeys(["dpo.", "rl.", "train.z_loss"], "its loss() is the whole loss"),
        "parallel.": "only a LanguageTask's model can be split",
        "eval.benchmarks": "they are for a language model",
        **dict.fromkeys(["log.prompts", "log.sample_tokens"], "its sample() makes the samples"),
    },
)


def stage_named(name: str) -> Stage:
    if name not in STAGES:
        raise UserError(f"unknown stage {name!r}; the stages are {', '.join(STAGES)}")
    return STAGES[name]
