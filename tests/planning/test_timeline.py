"""The simulated timeline, on steps small enough to work out on paper."""

import json
from contextlib import redirect_stdout
from io import StringIO
from itertools import pairwise

import pytest

from megatrain.planning.links import INFINIBAND, NVLINK, exchange_transfer, ring_transfer
from tests.ranks import run_on_ranks
from tools import trace_step
from tools.timeline.schedule import DEVICE, LAUNCHES, Work, lay_out, summarize


def kernel(seconds, *after, **more):
    return Work("kernel", "compute", DEVICE, seconds, after, **more)


def collective(seconds, cause, *after):
    return Work("collective", cause, "link", seconds, after, cause=cause)


@pytest.mark.parametrize(
    ("works", "step_s", "idle_s"),
    [
        ([kernel(1), collective(2, "a", 0), kernel(1, 1)], 4, {"a": 2}),
        ([kernel(1), collective(2, "a", 0), kernel(1.5, 0), kernel(1, 1, 2)], 4, {"a": 0.5}),
        ([collective(1, "a"), collective(3, "b"), kernel(1, 0), kernel(1, 1, 2)], 5, {"a": 2, "b": 1}),
        ([kernel(1), kernel(1, 0, launch=(None, 3))], 4, {LAUNCHES: 2}),
        (
            [kernel(1), Work("wait", "host", "host", 0, [0], cause="w"), kernel(1, 0, launch=(1, 2))],
            4,
            {"w": 2},
        ),
        ([kernel(1), collective(1, "a", 0), kernel(1, 1, repeats=10)], 21, {"a": 10}),
    ],
    ids=["waited for at once", "overlapped", "sharing a link", "launched late", "after a wait", "repeated"],
)
def test_the_device_idles_for_what_it_waits_for(works, step_s, idle_s):
    assert summarize(works, lay_out(works)) == (step_s, idle_s)


def test_a_ring_uses_every_adapter_of_its_ranks_and_an_all_to_all_its_own():
    assert ring_transfer(9e9, 8, 8)[:2] == (NVLINK, 0.025)
    assert ring_transfer(9e9, 8, 1)[:2] == (INFINIBAND, 0.2)
    assert ring_transfer(9e9, 8, 2)[:2] == (INFINIBAND, 0.1)
    assert exchange_transfer(near=9e9, far=4.5e9)[:2] == (INFINIBAND, 0.1)


def output_of(flags):
    with redirect_stdout(StringIO()) as output:
        trace_step.main(flags)
    return output.getvalue()


def test_the_command_ends_with_the_idle_share_and_writes_a_trace_that_agrees(assets, tmp_path):
    flags = f"--gpus 2 --json --trace {tmp_path}/trace.json --model.path {assets}/qwen3 --data.seq_len 64"
    flags += " --train.batch_size 2 --train.max_steps 1 --parallel.tensor 2"
    (output,) = run_on_ranks(1, output_of, flags.split())
    figures = json.loads(output.splitlines()[-1])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {each["args"]["name"]: each["tid"] for each in events if each["ph"] == "M"}
    slices = {name: [e for e in events if e["ph"] == "X" and e["tid"] == tid] for name, tid in tracks.items()}
    idle_s = sum(each["dur"] for each in slices["idle"]) / 1e6
    assert 0 < figures["idle_share"] == pytest.approx(idle_s / figures["step_s"], rel=1e-3)
    for name, track in slices.items():  # Perfetto drops slices that overlap on one track.
        assert all(one["ts"] + one["dur"] <= other["ts"] + 1e-6 for one, other in pairwise(track)), name
