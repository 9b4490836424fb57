"""What a large cluster needs, on two ranks: hosts that share nothing, divided work, and data that stalls."""

import json
import os
import shutil
import signal
import threading
import time
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import httpx2
import torch
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils import _http
from safetensors.torch import load_file

from megatrain.checkpoint import export
from megatrain.checkpoint.reader import Checkpoint
from megatrain.io import storage
from megatrain.io.owned import written_aside
from megatrain.learning.learner import Learner
from megatrain.models.hf import architecture
from tests.data.reading import jsonl, make_texts, write
from tests.data.sources.test_remote import server  # noqa: F401
from tests.health.incidents import _attempt_here, attempt, log_of, saved_steps
from tests.ranks import run_on_ranks
from tests.runs import assert_identical, column, settings_for, status, tensors, train_here

SHORT = {"train.max_steps": 1, "model.fast_path": False}


def on_own_host(folder, runs):
    os.chdir(folder / f"host{os.environ['RANK']}")
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", HF_HUB_OFFLINE="1")
    return [_attempt_here(stage, [settings])[0] for stage, settings in runs]


def test_hosts_without_a_shared_folder_compare_their_data_and_start_from_a_run_folder(assets, tmp_path):
    for host in (0, 1):
        write(tmp_path / f"host{host}/data/same.jsonl", jsonl(make_texts(9)))
        write(tmp_path / f"host{host}/data/other.jsonl", jsonl([f"text {host}"]))

    def run(stage, name, changes):
        shared = {"checkpoint.dir": str(tmp_path / "storage" / name)}
        return stage, settings_for(assets, stage, f"runs/{name}", SHORT | shared | changes)

    runs = [
        run("pretrain", "refused", {"data.train": "data"}),
        run("pretrain", "first", {"data.train": "data/same.jsonl"}),
        run("dpo", "lost", {"model.path": "runs/first/final"}),
        run("dpo", "second", {"model.path": "runs/first", "lora.rank": 2}),
    ]
    (differing, first, lost, second), _ = run_on_ranks(2, on_own_host, tmp_path, runs)
    assert "(rank 1) differs" in differing and "other.jsonl" in differing and "same.jsonl" not in differing
    assert "runs/first/final is on the first rank's host" in lost and first is second is None
    assert (tmp_path / "host0/runs/second/final/model.safetensors").exists()
    assert sorted(os.listdir(tmp_path / "host1/runs/second")) == [".megatrain", "base"]
    assert_identical(
        load_file(tmp_path / "host1/runs/second/base/model.safetensors"), tensors(tmp_path / "storage/first")
    )


def train_from_the_hub(folder, cache, run):
    """This rank's requests to a Hub that serves the folder, and refuses the first ones for its weights."""
    requests, constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = [], cache, False
    storage.RETRY_DELAYS_S = (0.001,) * 8

    def answer(request):
        if "/org/tiny" not in request.url.path:  # bitsandbytes looks for a kernel as it is imported.
            return httpx2.Response(404)
        requests.append(name := request.url.path.rpartition("/")[2])
        headers = {"X-Repo-Commit": "a" * 40, "ETag": name.encode().hex()}
        if request.url.path.startswith("/api/") and "/tree/" not in request.url.path:
            return httpx2.Response(200, json={"id": "org/tiny", "sha": "a" * 40})
        if not (folder / name).is_file():
            return httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if name == "model.safetensors" and requests.count(name) < 8:
            return httpx2.Response(429)
        content = (folder / name).read_bytes()
        return httpx2.Response(200, headers=headers, content=content)

    hooks = {"request": [_http.hf_request_event_hook]}
    set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(answer), event_hooks=hooks))
    with patch.object(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None})):
        train_here("sft", run)
    return requests


def test_one_rank_asks_the_hub_for_a_model_and_outlasts_its_rate_limit(assets, tmp_path):
    changes = {"model.path": "org/tiny", "lora.rank": 2, "train.stop_after": 1, "train.max_steps": 2}
    run = settings_for(assets, "sft", tmp_path / "run", SHORT | changes)
    first, second = run_on_ranks(2, train_from_the_hub, assets / "llama", str(tmp_path / "cache"), run)
    assert first.count("model.safetensors") > 8 and second == []


def start_and_export(scratch, onward):
    export.SHARD_BYTES = 20_000
    with (
        patch.object(architecture, "draw_initial_value", wraps=architecture.draw_initial_value) as draws,
        patch.object(export, "write_safetensors", wraps=export.write_safetensors) as writes,
    ):
        train_here("pretrain", scratch)
    with (
        patch.object(
            storage.Folder, "read_into", autospec=True, side_effect=storage.Folder.read_into
        ) as reads,
        patch.object(Learner, "train", side_effect=AssertionError),
    ):
        train_here("pretrain", onward)
    drawn = [call.args[1] for call in draws.call_args_list if call.args[2] == scratch["seed"]]
    return drawn, writes.call_count, sum(len(call.args[3]) for call in reads.call_args_list)


def test_ranks_divide_the_drawing_reading_and_exporting_of_a_model(assets, tmp_path):
    changes = {"model.path": str(assets / "mixtral"), "model.from_scratch": True, "seed": 7}
    scratch = settings_for(assets, "pretrain", tmp_path / "a", SHORT | changes | {"optim.lr": 1e-30})
    onward = settings_for(
        assets, "pretrain", tmp_path / "b", SHORT | {"model.path": str(tmp_path / "a"), "train.stop_after": 0}
    )
    drawn, files, read = zip(*run_on_ranks(2, start_and_export, scratch, onward), strict=True)
    weights = tensors(tmp_path / "a")
    assert sorted(drawn[0] + drawn[1]) == sorted(weights) and all(drawn) and all(files)
    assert sum(read) == sum(each.nbytes for each in weights.values()) > 1.8 * max(read)
    assert_identical(tensors(tmp_path / "b"), weights)
    model = architecture.empty_model(assets / "mixtral")
    assert_identical(weights, dict(architecture.initial_weights(model, weights, 7, torch.device("cpu"))))
    export.export_checkpoint(Checkpoint.open(tmp_path / "a"), tmp_path / "alone")
    index = json.loads((tmp_path / "a/final/model.safetensors.index.json").read_text())["weight_map"]
    together = {key: load_file(tmp_path / "a/final" / name)[key] for key, name in index.items()}
    assert_identical(together, load_file(tmp_path / "alone/model.safetensors"))
    assert not [
        path for path in (tmp_path / "a").rglob("*") if path.suffix in (".part", ".parts", ".writing")
    ]


def test_what_a_killed_export_left_goes_with_the_next(tmp_path):
    for name in (
        ".out.0123abcd.writing",
        "out/.out.0123abcd.writing",
        ".outer.0123abcd.writing",
    ):
        write(tmp_path / name / "0.part", "half")
    with written_aside(tmp_path / "out") as aside:
        (aside / "config.json").touch()
    assert sorted(os.listdir(tmp_path)) == [".outer.0123abcd.writing", "out"]
    assert os.listdir(tmp_path / "out") == ["config.json"]


def test_a_run_goes_on_over_more_data_and_ends_with_its_epoch(assets, tmp_path):
    rows = (assets / "text.jsonl").read_bytes().splitlines(keepends=True)
    write(tmp_path / "all/a.jsonl", b"".join(rows[:40]))
    shutil.copytree(tmp_path / "all", tmp_path / "some")
    write(tmp_path / "all/b.jsonl", b"".join(rows[40:50]))
    epoch = SHORT | {"train.max_steps": None, "train.epochs": 1, "data.train": str(tmp_path / "all")}
    run = settings_for(assets, "pretrain", tmp_path / "run", epoch)
    whole, onward = run | {"output_dir": str(tmp_path / "whole")}, run | {"new_data": "continue"}
    first = run | {"data.train": str(tmp_path / "some"), "train.stop_after": 2}
    errors = attempt(1, first, run, onward | {"seed": 1}, onward | {"train.stop_after": 4}, run, whole)
    assert (
        "b.jsonl is new" in errors[1] and "--new_data continue" in errors[1] and "can't be kept" in errors[2]
    )
    assert errors[3:] == [None] * 3 and status(tmp_path / "run")["status"] == "finished"
    assert column(tmp_path / "run", "tokens")[-1] == column(tmp_path / "whole", "tokens")[-1]


def stop_once_the_log_says(folder, text):
    def watch():
        while not (folder / "train.log").exists() or text not in log_of(folder):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGTERM)

    storage.STALL_S = 1.5
    threading.Thread(target=watch, daemon=True).start()


def test_a_stalled_source_is_named_and_a_signal_still_saves_and_stops(assets, tmp_path, server):  # noqa: F811
    server.files["/a.jsonl"], real = jsonl(make_texts(9)), server.RequestHandlerClass.answer

    def answer(handler, send_body):
        if (
            (tmp_path / "train.log").exists()
            and "Training" in log_of(tmp_path)
            and (tmp_path / "status.json").exists()
        ):
            server.faults += ["stall"] * (status(tmp_path)["step"] > 0)
        real(handler, send_body)

    changes = {"data.train": f"{server.url}/a.jsonl", "data.shuffle": False, "train.max_steps": 10**6}
    run = settings_for(
        assets,
        "pretrain",
        tmp_path,
        SHORT | changes | {"compile": False},
    )
    with patch.object(server.RequestHandlerClass, "answer", answer):
        assert attempt(
            1, partial(stop_once_the_log_says, tmp_path, f"no answer from {server.url}/a.jsonl"), run
        ) == [None]
    assert status(tmp_path)["reason"] == "SIGTERM" and saved_steps(tmp_path) == [status(tmp_path)["step"]]
