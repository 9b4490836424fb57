"""Reward functions for the tests' runs."""

import json
from pathlib import Path


def reward_of(ids, kind):
    """Some groups get equal rewards, and some completions none."""
    if kind == "equal":
        return 0.3
    return None if ids[0] == 3 else sum(token % 2 for token in ids) / 2 - 0.1 * len(ids)


def score(prompts, completion_ids, kind, trainer_state, record=None, **_):
    if record:
        lines = [
            [trainer_state.global_step + 1, *each] for each in zip(prompts, kind, completion_ids, strict=True)
        ]
        with Path(record).open("a") as file:
            file.write("".join(json.dumps(line) + "\n" for line in lines))
    return [reward_of(*each) for each in zip(completion_ids, kind, strict=True)]


def recorded(path, step):
    """A step's (prompt, kind, ids), in groups."""
    lines = [json.loads(line) for line in Path(path).read_text().splitlines()]
    return sorted((line[1:] for line in lines if line[0] == step), key=lambda line: line[0])


def nothing(completions):
    return [None] * len(completions)


def length(completion_ids, log_metric, log_extra):
    log_metric("calls", 1)
    log_extra("ids", completion_ids)
    return [len(ids) for ids in completion_ids]


def fail_at_third_step(prompts, trainer_state):
    if trainer_state.global_step == 2:
        raise KeyError("no verdict")
    return [0] * len(prompts)


def odd_share(completion_ids):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]
