import itertools
import os
from functools import partial

import pytest

from megatrain.errors import UserError
from megatrain.io import owned
from megatrain.io.owned import is_run_folder, write_page, written_aside
from megatrain.monitor.run_folder import RunFolder
from tests.data.reading import write
from tests.killing import survives


def texts(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and owned.RECORD not in path.parts]
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def install(folder, files):
    with written_aside(folder / "final", replace=True) as aside:
        for name, text in files.items():
            write(aside / name, text)


@pytest.mark.parametrize("most_checksummed", [0, 100], ids=["by time", "by checksum"])
def test_a_new_model_replaces_only_the_unchanged_files_of_the_old(tmp_path, monkeypatch, most_checksummed):
    monkeypatch.setattr(owned, "_MOST_CHECKSUMMED_BYTES", most_checksummed)
    install(tmp_path, {"config.json": "old", "1.safetensors": "old", "2.safetensors": "old", "a/b": "old"})
    mine = {"2.safetensors": "OLD", "model.gguf": "mine", "adapter_config.json": "mine"}
    for name, text in mine.items():
        os.utime(write(tmp_path / "final" / name, text), (1, 1))
    install(tmp_path, {"config.json": "new", "model.safetensors": "new"})
    assert texts(tmp_path) == {
        "final/config.json": "new",
        "final/model.safetensors": "new",
        "final/model.gguf": "mine",
        "kept_1/final/2.safetensors": "OLD",
        "kept_1/final/adapter_config.json": "mine",
    }


def end_a_run_and_set_it_aside(folder):
    if not folder.is_half_moved():
        folder.forget_after("metrics.jsonl", 1)
        folder.append("metrics.jsonl", [{"step": 2}])
        install(folder.path, {"config.json": "new", "model.safetensors": "new"})
        folder.replace("status.json", "finished")
    folder.set_earlier_run_aside()


def test_after_a_kill_at_any_point_a_run_folder_still_tells_its_own_files_from_a_users(tmp_path):
    for changes in itertools.count():
        folder = RunFolder(str(tmp_path / str(changes)))
        folder.replace("status.json", "running")
        folder.append("metrics.jsonl", [{"step": 1}, {"step": 2}, {"step": 3}])
        install(folder.path, {"config.json": "old", "model.safetensors": "old", "vocab.txt": "old"})
        for name in ("notes.txt", "final/notes.txt", "final/model.safetensors"):
            write(folder.path / name, "mine")
        command = partial(end_a_run_and_set_it_aside, folder)
        if not (has_survived := survives(command, folder.path, changes)):
            command()
        assert {name.replace("kept_2", "kept_1"): text for name, text in texts(folder.path).items()} == {
            **dict.fromkeys(
                ["notes.txt", "earlier_1/final/notes.txt", "kept_1/final/model.safetensors"], "mine"
            ),
            **dict.fromkeys(["earlier_1/final/config.json", "earlier_1/final/model.safetensors"], "new"),
            "earlier_1/metrics.jsonl": '{"step": 1}\n{"step": 2}\n',
            "earlier_1/status.json": "finished",
        }
        if has_survived:
            break
    assert changes > 20


def test_a_link_is_set_aside_and_still_leads_to_its_untouched_target(tmp_path):
    install(tmp_path / "run", {"config.json": "old"})
    (tmp_path / "run/final").rename(tmp_path / "store")
    (tmp_path / "run/final").symlink_to("../store")
    install(tmp_path / "run", {"config.json": "new"})
    assert texts(tmp_path / "store") == texts(tmp_path / "run/kept_1/final") == {"config.json": "old"}


def test_a_log_is_cut_back_in_place_unless_it_was_edited(tmp_path):
    folder, first = RunFolder(str(tmp_path)), '{"step": 1}\n'
    for step in (1, 2):
        folder.append("metrics.jsonl", [{"step": step}])
    folder.forget_after("metrics.jsonl", 1)
    assert texts(tmp_path) == {"metrics.jsonl": first}
    write(tmp_path / "metrics.jsonl", first + '{"step": 7}\n')
    folder.append("metrics.jsonl", [{"step": 2}])
    folder.forget_after("metrics.jsonl", 1)
    edited = first + '{"step": 7}\n{"step": 2}\n'
    assert texts(tmp_path) == {"metrics.jsonl": first, "kept_1/metrics.jsonl": edited}


@pytest.mark.parametrize("name", ["layers.jsonl", "data_positions.jsonl"])
def test_a_large_log_is_read_only_to_be_cut_and_keeps_what_no_run_wrote(tmp_path, monkeypatch, name):
    folder, first = RunFolder(str(tmp_path)), '{"step": 1}\n'
    write(tmp_path / name, "mine")
    folder.forget_after(name, 0)
    folder.append(name, [{"step": 1}, {"step": 2}])
    folder.forget_after(name, 1)
    with monkeypatch.context() as patch:
        patch.delattr(owned._Version, "of")
        folder.forget_after(name, 1)
    assert texts(tmp_path) == {name: first, f"kept_1/{name}": "mine"}
    for number, edited in enumerate([first + '{"step": 2, "to', '{"step": 1, "note": 1}\n{"step": 2}\n'], 2):
        write(tmp_path / name, edited)
        folder.forget_after(name, 1)
        assert texts(tmp_path)[f"kept_{number}/{name}"] == edited
        assert texts(tmp_path)[name] == edited.splitlines(keepends=True)[0]


@pytest.mark.parametrize("name", ["final/thesis.tex", "metrics.jsonl", "layers.jsonl", "samples.jsonl"])
def test_a_new_run_is_refused_a_folder_with_a_result_that_no_run_wrote(tmp_path, name):
    write(tmp_path / name, "mine")
    with pytest.raises(UserError, match=f"already has {name.partition('/')[0]}"):
        RunFolder(str(tmp_path)).refuse_if_taken()


def test_a_page_replaces_only_an_unchanged_page_of_ours(tmp_path):
    (page := tmp_path / "report.html").write_text("mine")
    write_page(page, "first")
    write_page(page, "second")
    page.write_text(page.read_text().replace("second", "edited"))
    write_page(page, "third")
    assert {name: text.split()[0] for name, text in texts(tmp_path).items()} == {
        "report.html": "third",
        "report.kept_1.html": "mine",
        "report.kept_2.html": "edited",
    }


def test_a_folder_that_fills_up_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(UserError, match="can't write"), written_aside(tmp_path / "out") as aside:
        write(aside / "config.json", "ours")
        write(tmp_path / "out/config.json", "mine")
    assert texts(tmp_path) == {"out/config.json": "mine"}


def test_a_run_folder_is_known_by_its_entries():
    runs = [[".megatrain"], ["config.yaml", "status.json", "train.log"], ["latest", "step_000500"]]
    assert all(map(is_run_folder, runs)) and not is_run_folder(["config.yaml", "latest", "metrics.jsonl"])
