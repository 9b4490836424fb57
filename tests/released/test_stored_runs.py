"""Run folders that each release wrote open whole, and go on as its unbroken runs did."""

import json
import os
import shutil

import pytest
import torch

from megatrain.cli.main import main
from tests.ranks import run_on_ranks
from tests.released.archive import unpack_runs
from tests.released.runs import RELEASES, STOP, STOPPED, close_to, figures, read_lines, train_all, weights

STORED = [(release, name) for release, runs in RELEASES.items() for name in runs.stopped]
MOVED = "-moved"
# Every run goes on under another layout. These also do under their own, which restores the generators.
ON_THEIR_OWN_LAYOUT = {
    "d111625": ("mix", "muon", "dropout", "grpo", "ppo"),
    "ec1fad6": ("split", "sft_lora"),
}
RESUMED = [(release, name + MOVED) for release, name in STORED]
RESUMED += [(release, name) for release, names in ON_THEIR_OWN_LAYOUT.items() for name in names]
OTHER_MASKS = "dropout-moved"
# Muon multiplies in bf16, which processors round differently: on one without bf16 the release itself ends
# 1.8e-5 from its record. So half a bf16 spacing of the rate, in each of the four steps after the stop.
_MUON_ROUNDING = 4 * STOPPED["muon"].settings["optim.lr"] * torch.finfo(torch.bfloat16).eps / 2


@pytest.fixture(scope="module")
def gone_on(tmp_path_factory):
    """Gives a release's working folder, in which every run has been taken to its end."""
    folders = {}

    def folder_of(release):
        if release not in folders:
            folder = folders[release] = unpack_runs(tmp_path_factory.mktemp(release), release)
            finished, stopped = RELEASES[release]
            for name in stopped:
                for copy in (name + MOVED, f"{name}-stored"):
                    shutil.copytree(folder / "runs" / name, folder / "runs" / copy)
            resumed = {name: stopped[name] for name in ON_THEIR_OWN_LAYOUT[release]}
            resumed |= {name + MOVED: run.moved() for name, run in stopped.items()}
            train_all(folder, finished | resumed)
        return folders[release]

    return folder_of


@pytest.mark.parametrize(("release", "name"), RESUMED)
def test_a_stopped_run_goes_on_from_its_step_with_the_recorded_batches_and_figures(gone_on, release, name):
    folder, original = gone_on(release), name.removesuffix(MOVED)
    run = folder / "runs" / name
    actual, expected = figures(run), figures(folder / "unbroken" / original)
    assert sorted(expected.keys() - actual.keys()) == []
    if name == OTHER_MASKS:
        expected = {key: value for key, value in expected.items() if key.endswith(("hash", "lr", " tokens"))}
    assert {key: actual[key] for key in expected} == close_to(expected)
    # The lines up to the stop hold timings, which a run that started over would not repeat.
    stored = read_lines(folder / "runs" / f"{original}-stored/metrics.jsonl")
    assert stored[-1]["step"] == STOP
    assert read_lines(run / "metrics.jsonl")[: len(stored)] == stored


def test_a_run_that_was_stopped_before_flops_were_counted_gets_those_of_its_earlier_tokens(gone_on):
    own, moved = (figures(gone_on("d111625") / "runs" / name) for name in ("muon", "muon" + MOVED))
    flops, tokens, parameters = (f"{STOP + 1} {key}" for key in ("flops", "tokens", "parameters"))
    assert (own[flops], own[parameters]) == (moved[flops], moved[parameters])
    assert 2 < own[flops] / own[tokens] / own[parameters] < 8


@pytest.mark.parametrize(("release", "name"), [each for each in RESUMED if each[1] != OTHER_MASKS])
def test_a_stopped_run_ends_with_the_recorded_weights(gone_on, release, name):
    folder, original = gone_on(release), name.removesuffix(MOVED)
    actual, expected = (weights(folder / each / "final") for each in (f"runs/{name}", f"unbroken/{original}"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=_MUON_ROUNDING if original == "muon" else 1e-5)


@pytest.mark.parametrize(("release", "name"), STORED)
def test_a_run_folder_keeps_its_files_and_their_fields(gone_on, release, name):
    folder = gone_on(release)
    run, unbroken = folder / "runs" / (name + MOVED), folder / "unbroken" / name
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


@pytest.mark.parametrize("release", RELEASES)
def test_a_finished_run_stays_finished(gone_on, release, tmp_path):
    folder, stored = gone_on(release), unpack_runs(tmp_path, release)
    for name in RELEASES[release].finished:
        assert figures(folder / "runs" / name) == figures(stored / "runs" / name)
        actual, expected = (weights(each / "runs" / name / "final") for each in (folder, stored))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-7)


def export_all(folder, stopped):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

    os.chdir(folder)
    for name, run in stopped.items():
        main(["export", f"runs/{name}-stored", f"exported/{name}"])
        if run.stage != "custom":
            kind = AutoModelForSequenceClassification if run.stage == "reward" else AutoModelForCausalLM
            for path in (f"exported/{name}", f"runs/{name}{MOVED}/final"):
                assert not any(kind.from_pretrained(path, output_loading_info=True)[1].values())
                assert AutoTokenizer.from_pretrained(path).eos_token
    main(["export", "runs/sft_lora-stored", "exported/adapter", "--adapter"])
    return AutoPeftModelForCausalLM.from_pretrained("exported/adapter").merge_and_unload().state_dict()


@pytest.mark.parametrize("release", RELEASES)
def test_stored_checkpoints_export_the_weights_that_the_release_exported(gone_on, release):
    folder, stopped = gone_on(release), RELEASES[release].stopped
    (merged,) = run_on_ranks(1, export_all, folder, stopped)
    for name in stopped:
        expected = weights(folder / "exports" / name)
        torch.testing.assert_close(weights(folder / "exported" / name), expected, rtol=0, atol=1e-7)
    expected = weights(folder / "exports/sft_lora")
    torch.testing.assert_close({key: merged[key] for key in expected}, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(("release", "name"), STORED)
def test_stored_checkpoints_are_described_and_verified(gone_on, release, name, capsys):
    main(["inspect", str(gone_on(release) / "runs" / f"{name}-stored"), "--verify"])
    facts = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (facts["step"], facts["stage"]) == (str(STOP), RELEASES[release].stopped[name].stage)
    assert facts["checksums"].endswith("files match")
