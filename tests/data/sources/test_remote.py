import io
import json
import re
import tarfile
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import fsspec
import pytest
import tenacity
from huggingface_hub import get_session

from megatrain.config.data import DataConfig
from megatrain.config.durations import EPOCH
from megatrain.data.loaders import fingerprint
from megatrain.data.sources import hub
from megatrain.data.sources.sharing import adopt_listings, listing_once, listings_as_json
from megatrain.data.stream import layout
from megatrain.errors import UserError
from megatrain.io import storage
from megatrain.io.hub_file import HubFile
from tests.data.reading import jsonl, lane_documents, make_texts, plain_rows, records, run, texts, write
from tests.data.writers import WRITERS, parquet

DOCUMENTS = make_texts(120)


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(send_body=False)

    def do_GET(self):
        self.answer(send_body=True)

    def answer(self, send_body):
        server, content = self.server, self.server.files.get(self.path.partition("?")[0])
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if server.ranges else None
        fault = server.faults.pop(0) if send_body and server.faults else None
        server.requests.append((self.path, self.headers.get("Authorization")))
        if isinstance(fault, tuple) or self.path in server.redirects:
            status, headers = fault or (302, {"Location": server.redirects[self.path]})
            self.send_response(status)
            for name, value in (headers | {"Content-Length": "0"}).items():
                self.send_header(name, value)
            self.end_headers()
            return
        if fault == "stall":
            server.released.wait(300)
            return
        if content is None or fault == "busy":
            self.send_error(404 if content is None else 503)
            return
        body = content[int(wanted[1]) : int(wanted[2]) + 1] if wanted else content
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if send_body:
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(storage, "RETRY_DELAYS_S", (0.001,) * 3)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.files, running.faults, running.ranges = {}, [], True
        running.requests, running.redirects, running.released = [], {}, threading.Event()
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.released.set()
        running.shutdown()


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.parquet", "a.arrow", "a.csv"])
def test_a_flaky_server_gives_the_local_files_batches_also_on_resume(tmp_path, monkeypatch, server, name):
    monkeypatch.setattr(layout, "WINDOW_BYTES", 6000)
    monkeypatch.setattr(layout, "UNIT_BYTES", 99_999 if name == "a.arrow" else 2000)
    server.files[f"/{name}"] = content = WRITERS[name](DOCUMENTS)
    local, remote = (
        DataConfig(train=p, seq_len=99)
        for p in (write(tmp_path / name, content), f"{server.url}/{name}?sig=1")
    )
    server.faults += [None, "busy", "cut", None, "cut", None, None, "busy", "busy"]
    steps = run(remote, steps=9)
    steps += run(remote, ranks=2, position=steps[-1].position)
    assert not server.faults
    assert plain_rows(steps) == plain_rows(run(local)) and steps[-1].consumed == EPOCH
    assert fingerprint(remote) == fingerprint(local)


def test_a_server_without_ranges_works(server):
    server.files["/a.parquet"], server.ranges = parquet(DOCUMENTS), False
    assert texts(f"{server.url}/a.parquet") == DOCUMENTS


def test_a_lasting_failure_names_the_url_without_its_secret(server):
    server.files["/a.jsonl"] = jsonl(DOCUMENTS)
    server.faults += ["busy"] * 9
    for name, cause in (("a.jsonl", "503"), ("b.jsonl", "404")):
        with pytest.raises(UserError, match=f"can't read .*/{name}: .*{cause}") as caught:
            texts(f"{server.url}/{name}?signature=secret")
        assert "secret" not in str(caught.value)


def test_a_rate_limit_is_waited_out_as_the_reply_asks(server, monkeypatch):
    waits = []
    monkeypatch.setattr(tenacity.nap, "time", types.SimpleNamespace(sleep=waits.append))
    server.files["/a.jsonl"] = jsonl(DOCUMENTS)
    limits = [(429, {"Retry-After": "70"}), (429, {"RateLimit": '"api";r=0;t=200'})]
    server.faults += limits
    assert texts(f"{server.url}/a.jsonl") == DOCUMENTS
    real = datasets.load_dataset_builder

    def resolve(name, config, revision):
        try:
            get_session().get(f"{server.url}/a.jsonl").raise_for_status()
        except Exception as error:
            raise ConnectionError("Couldn't reach the Hub") from error
        return real("json", data_files=f"{server.url}/a.jsonl")

    server.faults += limits
    monkeypatch.setattr(datasets, "load_dataset_builder", resolve)
    assert texts("hf://org/limited") == DOCUMENTS
    assert [1 <= wait / asked <= 1.2 for wait, asked in zip(waits, [70, 200] * 2, strict=True)] == [True] * 4


def test_a_hub_file_is_resolved_once_until_its_address_expires_and_its_token_stays_home(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    server.files["/stored"] = content = jsonl(DOCUMENTS)
    server.redirects["/resolve"] = f"http://localhost:{server.server_port}/stored"
    file = storage.File("a", len(content), "a", HubFile(f"{server.url}/resolve"))
    server.faults += [None, None, None, (403, {})]
    assert [file.read(start, 9) for start in (0, 50, 99)] == [content[at : at + 9] for at in (0, 50, 99)]
    resolve, stored = ("/resolve", "Bearer secret"), ("/stored", None)
    assert server.requests == [resolve, stored, stored, stored, resolve, stored]


def test_a_rank_that_is_told_the_listing_asks_the_server_for_nothing_but_its_data(server):
    server.files["/a.jsonl"], data = jsonl(DOCUMENTS), DataConfig(train=f"{server.url}/a.jsonl?sig=1")
    with listing_once():
        expected, told = fingerprint(data), json.dumps(listings_as_json())
    server.requests.clear()
    with listing_once():
        adopt_listings(json.loads(told))
        assert fingerprint(data) == expected and server.requests == []
        assert texts(data.train) == DOCUMENTS


def test_folders_and_globs_work_on_any_fsspec_file_system(tmp_path):
    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{root}/a.jsonl": jsonl(["a"]), f"{root}/x/b.parquet": parquet(["b"])})
    assert (texts(root), texts(f"{root}/*.jsonl")) == (["a", "b"], ["a"])


def repository(folder, configs, files):
    write(folder / "README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for name, content in files.items():
        write(folder / name, content)
    return str(folder)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def webdataset(documents):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        for number, text in enumerate(documents):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return sink.getvalue()


@pytest.mark.parametrize(
    ("suffix", "writer", "options"),
    [
        ("parquet", parquet, {}),
        ("jsonl.gz", WRITERS["a.json.gz"], {}),
        ("txt", lambda documents: "\n".join(documents), {}),
        ("json", lambda documents: json.dumps({"rows": [{"text": t} for t in documents]}), {"field": "rows"}),
        ("tar", webdataset, {}),
    ],
)
def test_a_dataset_repository_gives_what_datasets_gives(
    tmp_path, offline, small_windows, suffix, writer, options
):
    files = {f"en/{name}.{suffix}": writer(DOCUMENTS[i::3]) for i, name in enumerate(["x0", "x1", "y"])}
    splits = [{"split": "train", "path": "en/y*"}, {"split": "extra", "path": "en/x*"}]
    configs = [
        {"config_name": name, "data_files": splits[:count]} | options for name, count in (("a", 1), ("b", 2))
    ]
    folder = repository(tmp_path / "repo", configs, files)
    field = "txt" if suffix == "tar" else "text"
    source = {"path": f"hf://{folder}", "config": "b", "split": "extra", "fields": {"text": field}}
    expected = [row[field] for row in datasets.load_dataset(folder, "b", split="extra", streaming=True)]

    data = DataConfig(train=source, seq_len=200)
    steps = run(data, steps=3)
    steps += run(data, ranks=2, position=steps[-1].position)

    assert texts(source) == expected
    assert sorted(lane_documents(steps, 4)) == sorted(expected) and steps[-1].consumed == EPOCH


def test_a_dataset_whose_files_are_on_a_server_is_streamed(tmp_path, monkeypatch, server):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    server.files["/a.parquet"] = parquet(DOCUMENTS)
    asked, real = [], datasets.load_dataset_builder

    def resolve(name, config, revision):
        asked.append((name, config, revision))
        return real("parquet", data_files=f"{server.url}/a.parquet")

    monkeypatch.setattr(datasets, "load_dataset_builder", resolve)
    assert texts({"path": "hf://datasets/org/name@v2", "config": "en"}) == DOCUMENTS
    assert texts({"path": "hf://org/name", "revision": "v3"}) == DOCUMENTS
    assert asked == [("org/name", "en", "v2"), ("org/name", None, "v3")]
    assert hub.dataset_name("hf://datasets/org/name/data/*.parquet") is None


def test_a_dataset_that_only_datasets_can_read_is_resolved_by_the_first_rank_alone(
    tmp_path, monkeypatch, server
):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    server.files["/a.tar"], real = webdataset(DOCUMENTS), datasets.load_dataset_builder
    source = {"path": "hf://org/archives", "fields": {"text": "txt"}}
    monkeypatch.setattr(
        datasets,
        "load_dataset_builder",
        lambda *_, **__: real("webdataset", data_files=f"{server.url}/a.tar"),
    )
    with listing_once():
        expected, told = fingerprint(DataConfig(train=source)), json.dumps(listings_as_json())
    monkeypatch.setattr(hub, "_resolve_once", None)
    with listing_once():
        adopt_listings(json.loads(told))
        assert fingerprint(DataConfig(train=source)) == expected and texts(source) == DOCUMENTS


class FlakyDataset:
    num_shards = 1

    def __init__(self, failing_rows):
        self.failing_rows = failing_rows

    def shard(self, count, index):
        for row in range(5):
            if self.failing_rows[:1] == [row]:
                raise ConnectionError(f"lost at {self.failing_rows.pop(0)}")
            yield {"row": row}


def test_a_dataset_shard_goes_on_at_the_row_that_failed_unless_the_failure_lasts(monkeypatch):
    monkeypatch.setattr(storage, "RETRY_DELAYS_S", (0.001,) * 3)

    def rows(failing_rows):
        shard = hub.DatasetShard(FlakyDataset(failing_rows), 0, "flaky", 5, 100, local=False)
        return [(item.at, item.payload["row"]) for item in shard.read(shard.spans(1)[0], 0, 1).items]

    assert rows([0, 2, 2, 1, 4]) == [(row, row) for row in range(5)]
    with pytest.raises(UserError, match="can't read .*flaky.shard 0: ConnectionError: lost at 3"):
        rows([3] * 9)


def test_a_wrong_config_or_split_lists_the_right_ones(tmp_path, offline):
    folder = repository(
        tmp_path / "repo", [{"config_name": "en", "data_files": "a.jsonl"}], {"a.jsonl": jsonl("a")}
    )
    for settings, message in (({"config": "fr"}, r"\['en'\]"), ({"split": "dev"}, r"\['train'\]")):
        with pytest.raises(UserError, match=message):
            records({"path": f"hf://{folder}"} | settings)
