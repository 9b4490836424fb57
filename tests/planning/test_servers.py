from megatrain.planning.hardware import GIB
from megatrain.planning.report import flags_for, plan_report
from megatrain.planning.rollout import ServerShare

WIDE = {"num_hidden_layers": 2, "head_dim": 1024, "num_attention_heads": 4, "num_key_value_heads": 4}
RL = {"model.overrides": WIDE, "rl.max_new_tokens": 4096, "train.batch_size": 32, "rl.reward": "format"}
# A group's keys and values in 16 bits: its prompt once, and 8 completions.
GROUP_BYTES = 2 * 4 * 2 * 1024 * 2 * (64 + 8 * 4096)


def test_a_cache_that_fits_nowhere_gets_fewer_sequences(make_planner):
    planner = make_planner("rl", RL, memory=16 * GIB)
    configured = planner.configured()
    recommended = planner.recommend(configured, [])
    assert not configured.fits and recommended.fits
    assert 8 * GROUP_BYTES < planner.hardware.usable_memory < 16 * GROUP_BYTES
    assert "--rl.max_sequences 64" in flags_for(planner, recommended)


def test_servers_take_the_cache_and_get_the_gpus_to_keep_up(make_planner):
    planner = make_planner("rl", RL | {"rl.server": "http://server:8000", "rl.max_lag": 1}, memory=16 * GIB)
    assert planner.configured().fits and not planner.configured().memory.most["sampler"]
    assert 12 * GROUP_BYTES < planner.hardware.usable_memory < 13 * GROUP_BYTES
    quick, slow = (
        ServerShare.of(planner.config, planner.models.policy, planner.hardware, 2, s) for s in (1, 400)
    )
    assert (quick.gpus, quick.step_s) == (3, 4096 * 0.025)
    assert (slow.gpus, slow.sampling_s, slow.step_s) == (1, 3 * 4096 * 0.025, 400)
    assert "Servers: 3 more GPUs" in plan_report(planner)
