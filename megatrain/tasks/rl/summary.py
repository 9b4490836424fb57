"""What the log says about a rollout."""

from typing import Any

import numpy as np

from megatrain.distributed.agreement import Ranks
from megatrain.learning.task import count_of
from megatrain.tasks.rl.advantages import has_signal
from megatrain.tasks.rl.rollout import Rollout


def rollout_sums(rollout: Rollout, ranks: Ranks) -> dict[str, float]:
    """Collective. Each figure's sum over all ranks, and under `count_of` its name, its number of terms."""
    scores, completions = rollout.scores, [sample.completion for sample in rollout.samples]
    figures: dict[str, Any] = {
        "reward": scores.total,
        **{f"reward/{name}": rewards for name, rewards in scores.by_name.items()},
        "reward_missing": np.isnan(scores.total),
        "length": [len(completion.log_probs) for completion in completions],
        "truncated": [completion.truncated for completion in completions],
        # The mean surprise of sampled tokens estimates the entropy, and costs no pass over the vocabulary.
        "entropy": -np.concatenate([np.zeros(0), *(completion.log_probs for completion in completions)]),
        **{f"logged/{name}": values for name, values in scores.logged.metrics.items()},
    }
    if rollout.group_size > 1 and rollout.samples:
        figures["no_signal"] = [not has_signal(group) for group in rollout.groups(scores.total)]
    if uses := [sample.tools for sample in rollout.samples if sample.tools]:
        figures |= {"turns": [use.turns for use in uses], "tool_errors": [use.errors for use in uses]}
    own: dict[str, float] = {}
    for name, values in figures.items():
        own |= {name: float(np.nansum(values)), count_of(name): float(np.count_nonzero(~np.isnan(values)))}
    return ranks.add_up(own)


def example_completions(rollout: Rollout, count: int, ranks: Ranks) -> list[dict[str, Any]]:
    """Collective. The global batch's first completions, one for each prompt before any second one."""
    scores, examples = rollout.scores, []
    places = [(position % rollout.group_size, index) for position, (index, _) in enumerate(rollout.indexed())]
    rewards = {"reward": scores.total} | {f"reward/{name}": each for name, each in scores.by_name.items()}
    extras = {key: each for key, each in scores.logged.extras.items() if len(each) == len(places)}
    for position in sorted(range(len(places)), key=places.__getitem__)[:count]:
        sample = rollout.samples[position]
        texts = {"row": sample.origin, "prompt": sample.prompt_text, "completion": sample.text}
        figures = {key: None if np.isnan(each[position]) else each[position] for key, each in rewards.items()}
        logged = {f"logged/{key}": str(each[position]) for key, each in extras.items()}
        examples.append([places[position], texts | figures | logged])
    everyone = sorted((each for part in ranks.gather(examples) for each in part), key=lambda each: each[0])
    return [record for _, record in everyone[:count]]
