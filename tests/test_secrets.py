"""No secret of a URL leaves the process, and users' text stays text."""

import json
import os
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest

from megatrain.cli.main import main
from megatrain.errors import UserError, without_secrets
from tests.ranks import run_on_ranks
from tests.runs import as_flags, column, settings_for, train_here
from tests.workflows import pipelines

ESCAPES = "a\x1b[31m\x9b\u202e\n2026-01-01 00:00:00 INFO forged"


@pytest.mark.parametrize(
    "text",
    [
        "https://me:SECRET@host/a.jsonl",
        "https://SECRET@host/a.jsonl",
        "https://me:SECRET@SECRET@host:8/a.jsonl",
        "s3://KEY:SECRET/SECRET@bucket/a.jsonl",
        "abfs://me:SECRET@account/a.jsonl",
        "https://host/my file.jsonl?download=true&X-Amz-Signature=SECRET%3D&b=it'SECRET",
        "https://host/a?SECRETSECRETSECRET",
        "https://host/a?SECRETSECRET==",
        "https://host/a?raw=1;sig=SECRET",
        "https://host/a#access_token=SECRET",
        "403, url='http://host/a?sig=SECRET', again at http://me:SECRET@other/b",
        "Max retries exceeded with url: /a.jsonl?token=SECRET (Caused by a timeout)",
        '--data.train=[{"path": "gs://bucket/a?key=SECRET"}]',
    ],
)
def test_logins_and_query_values_are_masked_once(text):
    masked = without_secrets({"deep": [text]})["deep"][0]
    assert "SECRET" not in masked and without_secrets(masked) == masked
    assert str(UserError(text)) == masked


@pytest.mark.parametrize(
    "text",
    [
        "hf://user/name@main",
        "hf://name@v1",
        "abfs://container@account.dfs.core.windows.net/a",
        "s3://bucket/part-?.jsonl",
        "http://host:8000/a@b",
        "http://[::1]:80/a@b",
        "https://host/a.csv?download=true",
        "data/why?x=1.jsonl",
    ],
)
def test_what_holds_no_secret_stays(text):
    assert without_secrets(text) == text


def test_only_a_real_template_is_kept_to_the_letter():
    template = {"template": "See https://host/a?page=1 {text}"}
    assert without_secrets(template) == template
    assert "SECRET" not in str(without_secrets({"eval": {"template": "https://host/a?sig=SECRET"}}))


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def signed(assets):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=assets)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield lambda name, n=1: f"http://me:SECRET{n}@127.0.0.1:{server.server_port}/{name}?sig=SECRET{n}"
        server.shutdown()


def run_commands(folder, commands):
    """Gives all that they printed, and their exit statuses."""
    os.chdir(folder)
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    os.environ.update({f"WANDB_{kind}_DIR": str(folder / "wandb") for kind in ("CONFIG", "DATA", "CACHE")})
    statuses = []
    with open(folder / "printed", "w") as sys.stdout:
        sys.stderr = sys.stdout
        for words in commands:
            sys.argv = ["megatrain", *words]
            try:
                statuses.append(main(words) or 0)
            except SystemExit as ending:
                statuses.append(ending.code)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    return (folder / "printed").read_text(), statuses


def test_no_secret_is_written_or_printed_and_a_renewed_signature_resumes(assets, tmp_path, signed):
    def settings(n):
        urls = {"data.train": signed("text.jsonl", n), "data.eval": signed("text_eval.jsonl", n)}
        urls |= {"checkpoint.metadata": {"from": f"see {signed('x', n)}"}, "eval.max_batches": 1}
        urls |= {"log.prompts": [f"x://me:SECRET{n}@a"], "log.sample_tokens": 1, "log.tensorboard": True}
        return settings_for(assets, "pretrain", "run", urls | {"train.skip_batches": [[1, 1]]})

    tracked = {"log.trackers": "wandb"} if find_spec("wandb") else {}
    missing = settings_for(assets, "pretrain", "missing", {"data.train": signed("missing.jsonl")})
    whole_urls = {key: settings(3)[key] for key in ("data.train", "data.eval")}
    commands = [
        ["pretrain", *as_flags(settings(1) | {"train.stop_after": 2})],
        ["pretrain", *as_flags(settings(2) | tracked)],
        ["report", "run", "--out", "report.html"],
        ["inspect", "run"],
        ["export", "run", "exported"],
        ["data", "show", "run", "--step", "3", "--loss", *as_flags(whole_urls)],
        ["data", "show", "run", "--step", "3"],
        ["pretrain", *as_flags(missing)],
        ["pretrain", "--config", "run/config.yaml"],
    ]
    ((printed, statuses),) = run_on_ranks(1, run_commands, tmp_path, commands)
    assert statuses == [0] * 6 + [2] * 3, printed
    assert printed.count("give the whole URL again") == 2
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"SECRET" in path.read_bytes()] == []
    local = settings_for(assets, "pretrain", tmp_path / "local")
    run_on_ranks(1, train_here, "pretrain", local)
    assert column(tmp_path / "run", "batch_hash") == column(tmp_path / "local", "batch_hash")


def test_a_pipeline_hands_its_stages_a_secret_without_storing_it(assets, tmp_path, signed):
    def entries(n):
        data = {"train": [{"path": signed("text.jsonl", n)}], "eval": signed("text_eval.jsonl", n)}
        return {"pretrain": {"model.path": str(assets / "llama"), "data": data}}

    assert [pipelines.run(tmp_path, entries(n)) for n in (1, 2)] == [["pretrain"], []]
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert [path for path in files if b"SECRET" in path.read_bytes()] == []


def test_no_name_or_record_acts_on_the_terminal_or_forges_a_line_of_the_log(assets, tmp_path):
    chat = {"messages": [{"role": role, "content": ESCAPES} for role in ("user", "assistant")]}
    records = [chat | {ESCAPES: "unused"}] * 5 + [{"messages": [{"role": ESCAPES, "content": "a"}]}]
    (data := tmp_path / f"{ESCAPES}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    changes = {"data.train": [{"path": str(data), "name": ESCAPES}], "data.max_bad_rows": 9}
    changes |= {
        "data.train_on_eval": True,
        "data.eval": {ESCAPES: str(assets / "chats.jsonl")},
        "eval.max_batches": 1,
    }
    flags = as_flags(
        settings_for(assets, "sft", ESCAPES, changes | {"train.max_steps": 1, "data.seq_len": 256})
    )
    commands = [
        ["sft", *flags],
        *(["data", job, "sft", *flags] for job in ("show", "stats")),
        ["inspect", ESCAPES],
        ["export", ESCAPES, f"out{ESCAPES}"],
        ["average", ESCAPES, ESCAPES, f"mean{ESCAPES}"],
        ["export", f"missing{ESCAPES}", "out"],
    ]
    ((printed, statuses),) = run_on_ranks(1, run_commands, tmp_path, commands)
    assert statuses == [0] * 6 + [2], printed
    log = (tmp_path / ESCAPES / "train.log").read_text()
    assert [line for line in (printed + log).split("\n") if not line.isprintable()] == []
    assert [line for line in log.splitlines() if line.startswith("2026-01-01")] == []
