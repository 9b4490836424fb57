"""Settings for short RL runs on the `toy` fixture."""

from tests.runs import settings_for

TEMPERATURE, GROUP, NEW_TOKENS, PROMPTS = 1.3, 4, 6, 5
# A large epsilon makes the update follow the gradient's size, and keeps rounding from being magnified.
ADAM = {"lr": 0.02, "betas": (0.9, 0.999), "eps": 0.1, "weight_decay": 0.0}


def toy_settings(toy, folder, changes=None):
    folder.parent.mkdir(parents=True, exist_ok=True)
    reward = {"function": "tests.tasks.rl.scoring:score", "options": {"record": f"{folder}.jsonl"}}
    settings = {
        "data.train": str(toy / "prompts.jsonl"),
        "chat.plain_text": True,
        "train.batch_size": PROMPTS,
        "train.max_steps": 2,
        "optim.clip": 0,
        **{f"optim.{key}": value for key, value in ADAM.items()},
        "rl.reward": reward,
        "rl.group_size": GROUP,
        "rl.max_new_tokens": NEW_TOKENS,
        "rl.temperature": TEMPERATURE,
    }
    return settings_for(toy, "rl", folder, settings | (changes or {}))


def tool_settings(caller, folder, changes=None):
    tools = "tests.tasks.rl.toy_tools"
    settings = {
        "chat.plain_text": False,
        "data.seq_len": 1500,
        "train.batch_size": 3,
        "rl.max_new_tokens": 8,
        "rl.max_turns": 3,
        "rl.tools": [f"{tools}:echo", f"{tools}:fail"],
        "rl.environment": f"{tools}:Counter",
        "rl.reward": {"function": f"{tools}:score", "options": {"record": f"{folder}.jsonl"}},
    }
    return toy_settings(caller, folder, settings | (changes or {}))
