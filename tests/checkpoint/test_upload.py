"""`huggingface_hub` itself, against a local server with the Hub's routes."""

import base64
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import yaml
from huggingface_hub import constants

from megatrain.checkpoint.model_card import is_hub_model, model_card
from tests.runs import column, settings_for, train

COMMANDS = """
import contextlib, json, sys
from megatrain.cli.main import main
for words in json.loads(sys.argv[1]):
    with contextlib.suppress(SystemExit):
        main(["export", *words])
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name = "/".join(self.path.partition("?")[0].split("/")[3:5])
        if (repository := self.server.repositories.get(name)) is None:
            return self.answer({}, 404)
        if "/tree/" in self.path:
            return self.answer(
                [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in repository["files"]]
            )
        return self.answer({"id": name, "private": repository["private"]})

    def do_POST(self):
        body, repositories = self.rfile.read(int(self.headers["Content-Length"])), self.server.repositories
        name = "/".join(self.path.split("/")[3:5])
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            if asked["organization"] != "me":
                return self.answer({"error": "no rights"}, 403)
            name = f"me/{asked['name']}"
            status = 409 if name in repositories else 200
            repositories.setdefault(name, {"private": asked["visibility"] == "private", "files": {}})
            return self.answer({"url": f"{self.server.url}/{name}"}, status)
        if "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [each | plain for each in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    repositories[name]["files"][line["value"]["path"]] = base64.b64decode(
                        line["value"]["content"]
                    )
                elif line["key"] == "deletedFile":
                    del repositories[name]["files"][line["value"]["path"]]
            return self.answer({"commitUrl": f"{self.server.url}/{name}/commit/0", "commitOid": "0" * 40})
        return self.answer({})

    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def uploads(assets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hidden")
    data = shutil.copy(assets / "chats.jsonl", folder / "hidden.jsonl")
    secrets = {
        "checkpoint.metadata": {"key": "hidden"},
        "log.run_name": "hidden",
        "data.train_on_eval": True,
        "data.eval": {"hidden": str(data)},
    }
    first = {"data.train": [str(data), {"path": str(data), "name": "chats|<b>"}], "train.max_steps": 1}
    second = {"model.path": str(folder / "sft/final"), "lora.rank": 2, "dpo.beta": 0.25, "data.eval": None}
    train(1, "sft", settings_for(assets, "sft", folder / "sft", secrets | first))
    train(1, "dpo", settings_for(assets, "dpo", folder / "dpo", secrets | second))

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.repositories = {
        "me/open": {"private": False, "files": {}},
        "me/model": {
            "private": True,
            "files": dict.fromkeys(["model-00001-of-00002.safetensors", "LICENSE"], b""),
        },
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    targets = ["local", "hf://me/model", "hf://me/adapter --adapter", "hf://me/shown --public"]
    targets += ["hf://me/open", "hf://others/model", "hf://nameless", "hf://me/typo --dtype bf61"]
    commands = [[str(folder / "dpo"), *target.split()] for target in targets]
    variables = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(folder / "home"),
        "HF_TOKEN": "hidden",
        "HF_HUB_OFFLINE": "0",
    }
    done = subprocess.run(
        [sys.executable, "-c", COMMANDS, json.dumps(commands)],
        env=os.environ | variables,
        cwd=folder,
        capture_output=True,
        text=True,
    )
    server.shutdown()
    server.server_close()
    assert done.returncode == 0, done.stderr
    return folder, server.repositories, done.stderr


def test_the_upload_is_the_export_with_a_card_and_without_stale_weights(uploads):
    folder, repositories, _ = uploads
    files = dict(repositories["me/model"]["files"])
    del files["LICENSE"], files["README.md"]
    assert files == {path.name: path.read_bytes() for path in (folder / "local").iterdir()}


def test_the_card_has_each_stages_data_settings_and_scores(uploads):
    folder, repositories, _ = uploads
    _, header, text = repositories["me/model"]["files"]["README.md"].decode().split("---\n", 2)
    assert yaml.safe_load(header) == {"library_name": "transformers", "tags": ["megatrain"]}
    sft, dpo = text.split("## Stage 1: sft")[1].split("## Stage 2: dpo")
    assert "| unpublished data, chats__b_ |" in sft
    assert f"**eval_loss** | {column(folder / 'sft', 'eval_loss')[-1]:.5g}" in sft
    assert "`dpo.beta` | 0.25" in dpo and "`lora.rank` | 2" in dpo and "| Steps | 4 |" in dpo


def test_no_path_or_secret_is_uploaded(uploads):
    folder, repositories, _ = uploads
    assert "adapter_model.safetensors" in repositories["me/adapter"]["files"]
    for repository in repositories.values():
        for name, content in repository["files"].items():
            assert b"hidden" not in content.replace(b"hidden_", b""), name
            assert bytes(folder.parent) not in content, name


def test_a_repository_is_private_unless_asked_and_refusals_name_the_cause(uploads):
    _, repositories, errors = uploads
    assert (repositories["me/adapter"]["private"], repositories["me/shown"]["private"]) == (True, False)
    assert repositories["me/open"]["files"] == {} and "me/typo" not in repositories
    for message in ("is public; pass --public", "can't create hf://others/model", "as hf://USER/NAME"):
        assert message in errors


def test_the_card_says_that_the_base_was_quantized_and_names_no_local_teacher(tmp_path):
    config = {"model": {"quantize": "nf4"}, "distill": {"teacher": "runs/hidden"}, "data": {"train": "a"}}
    checkpoint = SimpleNamespace(path=str(tmp_path), state={"stage": "distill", "config": config})
    card = model_card(checkpoint, "name", is_adapter=True)
    assert "`model.quantize` | nf4" in card and "hidden" not in card


def test_a_base_is_named_only_if_it_came_from_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    for name, text in {"refs/main": "0" * 40, f"snapshots/{'0' * 40}/config.json": "{}"}.items():
        (path := tmp_path / "models--owner--base" / name).parent.mkdir(parents=True)
        path.write_text(text)
    assert [is_hub_model(path) for path in ("owner/base", "runs/gone", "/models/a", "")] == [True] + [
        False
    ] * 3
