"""Our runs' completions are replayed through TRL's own advantages and losses."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.architectures import load_plainly
from tests.runs import column, relative_error, tensors, train
from tests.tasks.rl.scoring import recorded, score
from tests.tasks.rl.toy_runs import ADAM, GROUP, NEW_TOKENS, PROMPTS, TEMPERATURE, toy_settings

# Our settings, and TRL's for the same method.
CASES = {
    "grpo": ({}, {"loss_type": "grpo"}),
    "grpo_kl": ({"rl.kl": 0.5, "rl.epochs": 2}, {"loss_type": "grpo", "beta": 0.5, "num_iterations": 2}),
    "dr_grpo": ({"rl.algorithm": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "dapo": (
        {"rl.algorithm": "dapo", "rl.epochs": 3},
        {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True, "num_iterations": 3},
    ),
    "gspo": (
        {"rl.algorithm": "gspo", "rl.epochs": 3, "rl.kl": 0.2},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 3, "beta": 0.2}
        | {"epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "overlong": ({"rl.overlong_buffer": 3, "rl.overlong_penalty": 0.5}, {"loss_type": "grpo"}),
    "rloo": ({"rl.algorithm": "rloo", "rl.kl": 0.3, "rl.epochs": 2}, {"beta": 0.3, "num_iterations": 2}),
}


@pytest.fixture(scope="module")
def runs(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    train(1, "rl", *(toy_settings(toy, folder / name, ours) for name, (ours, _) in CASES.items()))
    return folder


def score_with_penalty(**given):
    from trl.rewards import get_soft_overlong_punishment

    pairs = zip(score(**given), get_soft_overlong_punishment(NEW_TOKENS, 3)(**given), strict=True)
    return [None if reward is None else reward + 0.5 * penalty for reward, penalty in pairs]


def trl_trainer(toy, folder, name):
    import datasets
    import trl

    kind, config = (trl.RLOOTrainer, trl.RLOOConfig) if name == "rloo" else (trl.GRPOTrainer, trl.GRPOConfig)
    arguments = config(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_dropout=True,
        report_to="none",
        per_device_train_batch_size=PROMPTS * GROUP,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        temperature=TEMPERATURE,
        **CASES[name][1],
    )
    data, tokenizer = (
        datasets.Dataset.from_dict({"prompt": ["a"]}),
        AutoTokenizer.from_pretrained(toy / "llama"),
    )
    reward = score_with_penalty if name == "overlong" else score
    trainer = kind(load_plainly(toy / "llama"), reward, arguments, data, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    for model in filter(None, (trainer.model, trainer.ref_model)):
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0.0
    return trainer


@pytest.mark.parametrize("name", CASES)
def test_losses_and_updates_match_trl(toy, runs, tmp_path, name):
    trainer, losses = trl_trainer(toy, tmp_path, name), []
    model = trainer.model.train()
    start = {key: parameter.detach().clone() for key, parameter in model.named_parameters()}
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for step in (1, 2):
        prompts, kinds, ids = map(list, zip(*recorded(runs / f"{name}.jsonl", step), strict=True))
        trainer._generate_single_turn = lambda *_, ids=ids, **__: ids if name == "rloo" else (ids, None, None)
        batch = trainer._generate_and_score_completions(
            [{"prompt": prompt, "kind": kind} for prompt, kind in zip(prompts, kinds, strict=True)]
        )
        for _ in range(trainer.num_iterations):
            losses.append(trainer.compute_loss(model, batch))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert column(runs / name, "loss") == pytest.approx(
        torch.stack(losses).view(2, -1).mean(1).tolist(), abs=1e-5
    )
    assert relative_error(tensors(runs / name), dict(model.named_parameters()), start) < 1e-4


def test_those_runs_met_every_special_case(runs):
    for key in ("clip_share", "truncated", "no_signal", "reward_missing"):
        assert 0 < max(column(runs / "dapo", key)) < 1, key
    for name in ("rloo", "gspo"):
        assert 0 < max(column(runs / name, "clip_share")) < 1
    assert min(column(runs / "overlong", "reward/overlong_penalty")) < 0
    assert min(column(runs / "grpo_kl", "kl")) > 0


def test_the_sampler_and_the_trainer_agree_despite_dropout_and_shipped_defaults(runs):
    for name in CASES:
        assert max(column(runs / name, "sampler_gap")) < 1e-5
    assert column(runs / "grpo", "clip_share") == [0, 0]
