import os
import re

import torch

from megatrain.cli import doctor, kernel_table
from megatrain.cli.main import main
from megatrain.config.kernels import OPERATIONS
from megatrain.kernels.trials import Trial
from tests.ranks import started_ranks


def outcome(ranks, function):
    with started_ranks(ranks, function) as (processes, folder):
        for process in processes:
            process.join(100)
        outputs = [(folder / f"{rank}.output").read_text() for rank in range(ranks)]
        return [process.exitcode for process in processes], outputs


def healthy():
    main(["doctor", "--device", "cpu"])


def test_healthy_ranks_pass_and_the_first_speaks_for_all():
    statuses, (first, second) = outcome(2, healthy)
    assert statuses == [0, 0] and "FAIL" not in first and "ok " not in second
    assert f"torch {torch.__version__}" in first and "the deepspeed engine loads" in first
    assert re.search(r"ok +ranks 0-1: .* CPU", first)
    assert re.search(r"ok +an all-reduce of 4 MiB over 2 ranks is right, at [\d.]+ GB/s", first)


def one_odd_rank():
    version, all_reduce = doctor._version, torch.distributed.all_reduce
    if os.environ["RANK"] == "1":
        doctor._version = lambda package: "4.0.0" if package == "transformers" else version(package)
        torch.distributed.all_reduce = lambda values, **group: (
            all_reduce(values, **group),
            values[-1].zero_(),
        )
    healthy()


def test_an_old_library_and_a_wrong_sum_are_traced_to_their_rank():
    statuses, (first, _) = outcome(2, one_odd_rank)
    assert statuses == [2, 2]
    assert re.search(r"FAIL +transformers differs: [\d.]+ on rank 0; 4.0.0 on rank 1", first)
    assert re.search(r"FAIL +transformers is 4.0.0; run pip install 'transformers.*' \(rank 1\)", first)
    assert "the all-reduce gave a wrong sum on rank 1" in first and "error: 3 of the checks failed" in first


def one_rank_stays_away():
    if os.environ["RANK"] == "0":
        main(["doctor", "--device", "cpu", "--timeout", "1"])


def test_a_rank_that_never_arrives_is_reported_within_the_timeout():
    statuses, (first, _) = outcome(2, one_rank_stays_away)
    assert statuses[0] == 2 and "the ranks didn't meet at 127.0.0.1" in first


def with_kernels():
    kernel_table._TYPICAL["cpu"] = (kernel_table.Layer(2, 1, 32), 64)
    Trial.time = lambda _, names: dict.fromkeys(names, 0.002)
    with torch.compiler.set_stance("force_eager"):
        main(["doctor", "--device", "cpu", "--kernels"])


def test_the_table_of_kernels_gives_each_candidates_error_and_time_or_what_it_lacks():
    (status,), (output,) = outcome(1, with_kernels)
    assert status == 0 and "raises" not in output and "differs" not in output
    shown = re.findall(r"(?m)^(\w+): .*\n  kernel +error +ms", output)
    assert set(OPERATIONS) - set(shown) <= {"recurrence"} and len(re.findall(r"(?m)^\* ", output)) == len(
        shown
    )
    assert re.search(r"sdpa +\d.\de-0\d +2.00\n", output) and re.search(r"flash4 +- +-  needs a GPU", output)
