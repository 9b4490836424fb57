"""A whole step of the real engine and splits, on fake CUDA tensors."""

from itertools import groupby

import pytest

from tests.ranks import run_on_ranks
from tests.runs import config_for, settings_for
from tools.timeline.schedule import lay_out, summarize
from tools.trace_step import trace_step

SPLITS = {"parallel.context": 2, "parallel.tensor": 2, "parallel.pipeline": 2}


@pytest.mark.parametrize(("splits", "rank"), [({}, 0), (SPLITS, 0), (SPLITS, 15)])
def test_a_step_waits_for_the_device_once_however_it_is_split(assets, splits, rank):
    sizes = {"head_dim": 16, "num_hidden_layers": 4}  # So that the last stage has a block beside the head.
    changes = {"precision": "amp_bf16", "model.overrides": sizes, "train.batch_size": 4}
    config = config_for("pretrain", settings_for(assets, "pretrain", "unused", changes | splits))
    (traced,) = run_on_ranks(1, trace_step, config, rank, 16)
    assert traced.waits == ["FsdpEngine.reduce"]
    assert (
        traced.operators["megatrain::varlen_attention_backward"] and traced.operators["aten::_fused_adamw_"]
    )
    causes = {work.cause for work in traced.works}
    for cause in ("context: all-to-all", "tensor: all-to-all", "pipeline: send"):
        assert (cause in causes) == bool(splits)


def traced_with(assets, changes, ranks=4, rank=0, whole=True):
    sizes = {"head_dim": 16, "tie_word_embeddings": False} | changes.get("model.overrides", {})
    changes = {"precision": "amp_bf16", "train.batch_size": 1} | changes | {"model.overrides": sizes}
    config = config_for("pretrain", settings_for(assets, "pretrain", "unused", changes))
    return run_on_ranks(1, trace_step, config, rank, ranks, None, whole)[0]


def summary_of(traced):
    return summarize(traced.works, lay_out(traced.works))


def test_recomputation_repeats_no_collective_and_if_selective_no_attention(assets):
    counts = {}
    for mode in ("none", "selective", "full", "full_with_collectives"):
        changes = {"parallel.context": 2, "parallel.tensor": 2, "model.activation_checkpointing": mode}
        operators = traced_with(assets, changes).operators
        counts[mode] = (
            operators["_c10d_functional::all_to_all_single"],
            operators["megatrain::varlen_attention"],
        )
    # Each of two blocks has six exchanges in each direction.
    assert counts == {
        "none": (24, 2),
        "selective": (24, 2),
        "full": (24, 4),
        "full_with_collectives": (36, 4),
    }


_WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128, "num_attention_heads": 32}


@pytest.mark.parametrize(
    ("job", "family", "length"),
    [("tensor", "llama", 8192), ("context", "llama", 65536), ("expert", "mixtral", 8192)],
)
def test_a_split_hides_most_of_its_communication(assets, job, family, length):
    sizes = _WIDE | {"num_key_value_heads": 8, "num_hidden_layers": 1, "max_position_embeddings": length}
    changes = {"model.path": str(assets / family), "model.from_scratch": True, "data.seq_len": length}
    changes |= {"model.overrides": sizes | ({"num_local_experts": 8} if job == "expert" else {})}
    traced = traced_with(
        assets, changes | {f"parallel.{job}": 2, "train.batch_size": 1 + (job == "expert")}, 2
    )
    cause = next(work.cause for work in traced.works if work.cause.startswith(job) and "to-all" in work.cause)
    sending_s = sum(work.seconds for work in traced.works if work.cause == cause)
    assert summary_of(traced).idle_s.get(cause, 0) < 0.3 * sending_s


def test_three_micro_batches_stand_for_a_whole_step(assets):
    changes = {"train.batch_size": 24, "train.micro_batch_size": 1}
    short, whole = (summary_of(traced_with(assets, changes, whole=each)) for each in (False, True))
    assert short.step_s == pytest.approx(whole.step_s, rel=0.01)
    assert short.idle_share == pytest.approx(whole.idle_share, rel=0.01)


def test_a_later_stage_gathers_before_its_first_input_and_reduces_after_its_last_output(assets):
    changes = {"parallel.pipeline": 2, "model.overrides": {"num_hidden_layers": 4}, "train.batch_size": 4}
    causes = (work.cause for work in traced_with(assets, changes, rank=3).works)
    phases = [
        cause.partition(":")[0] if "pipeline" in cause else cause
        for cause in causes
        if ": all-r" not in cause
    ]
    order = [
        cause for cause, _ in groupby(each for each in phases if each.startswith(("pipeline", "sharding")))
    ]
    assert order == ["sharding: all-gather", "pipeline", "sharding: reduce-scatter"]
