"""Run folders that the release wrote open whole, and go on as its unbroken runs did."""

import json
import os
import shutil

import pytest
import torch

from megatrain.cli.main import main
from tests.ranks import run_on_ranks
from tests.released.archive import unpack_runs
from tests.released.runs import FINISHED, STOP, STOPPED, close_to, figures, read_lines, train_all, weights

RESUMED = {
    f"{name}{suffix}": (name, each)
    for name, run in STOPPED.items()
    for suffix, each in (("", run), ("-moved", run.moved()))
}
OTHER_MASKS = "dropout-moved"
# Muon multiplies in bf16, which processors round differently: on one without bf16 the release itself ends
# 1.8e-5 from its record. So half a bf16 spacing of the rate, in each of the four steps after the stop.
_MUON_ROUNDING = 4 * STOPPED["muon"].settings["optim.lr"] * torch.finfo(torch.bfloat16).eps / 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = unpack_runs(tmp_path_factory.mktemp("released"))
    for name in STOPPED:
        for copy in (f"{name}-moved", f"{name}-stored"):
            shutil.copytree(folder / "runs" / name, folder / "runs" / copy)
    train_all(folder, FINISHED | {name: run for name, (_, run) in RESUMED.items()})
    return folder


@pytest.mark.parametrize("name", RESUMED)
def test_a_stopped_run_goes_on_from_its_step_with_the_recorded_batches_and_figures(folder, name):
    run, unbroken = folder / "runs" / name, folder / "unbroken" / RESUMED[name][0]
    actual, expected = figures(run), figures(unbroken)
    assert sorted(expected.keys() - actual.keys()) == []
    if name == OTHER_MASKS:
        expected = {key: value for key, value in expected.items() if key.endswith(("hash", "lr", " tokens"))}
    assert {key: actual[key] for key in expected} == close_to(expected)
    # The lines up to the stop hold timings, which a run that started over would not repeat.
    stored = read_lines(folder / "runs" / f"{RESUMED[name][0]}-stored/metrics.jsonl")
    assert stored[-1]["step"] == STOP
    assert read_lines(run / "metrics.jsonl")[: len(stored)] == stored


@pytest.mark.parametrize("name", [name for name in RESUMED if name != OTHER_MASKS])
def test_a_stopped_run_ends_with_the_recorded_weights(folder, name):
    run, unbroken = folder / "runs" / name, folder / "unbroken" / RESUMED[name][0]
    limit = _MUON_ROUNDING if RESUMED[name][0] == "muon" else 1e-5
    torch.testing.assert_close(weights(run / "final"), weights(unbroken / "final"), rtol=0, atol=limit)


@pytest.mark.parametrize("name", STOPPED)
def test_a_run_folder_keeps_its_files_and_their_fields(folder, name):
    run, unbroken = folder / "runs" / name, folder / "unbroken" / name
    names = [path.relative_to(unbroken) for path in unbroken.rglob("*")]
    assert [each for each in names if not (run / each).exists()] == []
    status = json.loads((unbroken / "status.json").read_text())
    assert json.loads((run / "status.json").read_text()).items() >= {
        ("status", "finished"),
        ("step", status["step"]),
    }
    assert (run / "checkpoints/latest").read_text().strip() == f"step_{status['step']:06}"
    for file in {"skipped.jsonl", "bad_rows.jsonl", "samples.jsonl"} & set(map(str, names)):
        for actual, expected in zip(read_lines(run / file), read_lines(unbroken / file), strict=True):
            assert actual.keys() >= expected.keys() and actual.get("step") == expected.get("step")


def test_a_finished_run_stays_finished(folder, tmp_path):
    stored = unpack_runs(tmp_path)
    for name in FINISHED:
        assert figures(folder / "runs" / name) == figures(stored / "runs" / name)
        actual, expected = (weights(each / "runs" / name / "final") for each in (folder, stored))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-7)


def export_all(folder):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

    os.chdir(folder)
    for name, run in STOPPED.items():
        main(["export", f"runs/{name}-stored", f"exported/{name}"])
        if run.stage != "custom":
            kind = AutoModelForSequenceClassification if run.stage == "reward" else AutoModelForCausalLM
            for path in (f"exported/{name}", f"runs/{name}/final"):
                assert not any(kind.from_pretrained(path, output_loading_info=True)[1].values())
                assert AutoTokenizer.from_pretrained(path).eos_token
    main(["export", "runs/sft_lora-stored", "exported/adapter", "--adapter"])
    return AutoPeftModelForCausalLM.from_pretrained("exported/adapter").merge_and_unload().state_dict()


def test_stored_checkpoints_export_the_weights_that_the_release_exported(folder):
    (merged,) = run_on_ranks(1, export_all, folder)
    for name in STOPPED:
        expected = weights(folder / "exports" / name)
        torch.testing.assert_close(weights(folder / "exported" / name), expected, rtol=0, atol=1e-7)
    expected = weights(folder / "exports/sft_lora")
    torch.testing.assert_close({key: merged[key] for key in expected}, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", STOPPED)
def test_stored_checkpoints_are_described_and_verified(folder, name, capsys):
    main(["inspect", str(folder / "runs" / f"{name}-stored"), "--verify"])
    facts = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (facts["step"], facts["stage"]) == (str(STOP), STOPPED[name].stage)
    assert facts["checksums"].endswith("files match")
