"""A run's completions are replayed through PPO written out one sequence at a time."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.architectures import load_plainly
from tests.runs import column, relative_error, tensors, train
from tests.tasks.rl.scoring import recorded, reward_of
from tests.tasks.rl.toy_runs import ADAM, TEMPERATURE, toy_settings

KL, GAMMA, LAMBDA, EPOCHS, VALUE_CLIP, VALUE_LR = 0.2, 0.9, 0.8, 3, 0.1, 0.01


def log_probs(model, sequences):
    parts = []
    for prompt, ids, _ in sequences:
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        parts.append((logits / TEMPERATURE).log_softmax(-1)[range(len(ids)), ids])
    return torch.cat(parts)


def values(model, sequences):
    states = [
        model.model(torch.tensor([p + ids])).last_hidden_state[0, len(p) - 1 : -1] for p, ids, _ in sequences
    ]
    return model.score(torch.cat(states))[:, 0]


def advantages_by_definition(sequences, penalties, old_values):
    lengths, advantages = [len(ids) for _, ids, _ in sequences], []
    for (*_, score), penalty, value in zip(
        sequences, penalties.split(lengths), old_values.split(lengths), strict=True
    ):
        end = len(value) - 1
        errors = [
            (score if t == end else GAMMA * value[t + 1]) - penalty[t] - value[t] for t in range(end + 1)
        ]
        advantages += [
            sum((GAMMA * LAMBDA) ** k * e for k, e in enumerate(errors[t:])) for t in range(end + 1)
        ]
    return torch.stack(advantages)


def replay(sequences, policy, reference, critic, optimizer):
    with torch.no_grad():
        old, old_values = log_probs(policy, sequences), values(critic, sequences)
        advantages = advantages_by_definition(
            sequences, KL * (old - log_probs(reference, sequences)), old_values
        )
        returns, advantages = advantages + old_values, (advantages - advantages.mean()) / advantages.std()
    for _ in range(EPOCHS):
        ratios, new = (log_probs(policy, sequences) - old).exp(), values(critic, sequences)
        policy_loss = -torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
        held = old_values + (new - old_values).clamp(-VALUE_CLIP, VALUE_CLIP)
        value_loss = torch.max((new - returns) ** 2, (held - returns) ** 2).mean() / 2
        (policy_loss + value_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield [policy_loss.item(), value_loss.item()]


def test_both_models_follow_the_formulas(toy, tmp_path):
    ppo = {"gamma": GAMMA, "gae_lambda": LAMBDA, "value_clip": VALUE_CLIP, "value_lr": VALUE_LR}
    run = tmp_path / "run"
    train(
        1,
        "rl",
        toy_settings(toy, run, {"rl.algorithm": "ppo", "rl.kl": KL, "rl.epochs": EPOCHS, "rl.ppo": ppo}),
    )

    policy, reference = load_plainly(toy / "llama"), load_plainly(toy / "llama")
    critic = AutoModelForSequenceClassification.from_pretrained(toy / "llama", num_labels=1)
    torch.nn.init.zeros_(critic.score.weight)
    starts = [
        {key: each.detach().clone() for key, each in model.named_parameters()} for model in (policy, critic)
    ]
    groups = [{"params": policy.parameters()}, {"params": critic.parameters(), "lr": VALUE_LR}]
    optimizer, tokenizer, losses = (
        torch.optim.AdamW(groups, **ADAM),
        AutoTokenizer.from_pretrained(toy / "llama"),
        [],
    )
    for step in (1, 2):
        lines = recorded(f"{run}.jsonl", step)
        sequences = [(tokenizer.encode(prompt), ids, reward_of(ids, kind)) for prompt, kind, ids in lines]
        scored = [sequence for sequence in sequences if sequence[2] is not None]
        losses.append(
            torch.tensor(list(replay(scored, policy, reference, critic, optimizer))).mean(0).tolist()
        )

    assert column(run, "loss") == pytest.approx([each[0] for each in losses], abs=1e-5)
    assert column(run, "value_loss") == pytest.approx([each[1] for each in losses], abs=1e-5)
    assert relative_error(tensors(run), dict(policy.named_parameters()), starts[0]) < 1e-4
    assert relative_error(tensors(run, "value/model/"), dict(critic.named_parameters()), starts[1]) < 1e-4
    assert max(column(run, "clip_share")) > 0
    assert max(column(run, "reward_missing")) > 0
