"""What a record may make us read. Only servers that a test starts are ever connected to."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from megatrain.data.images.fetching import Fetcher, is_public
from megatrain.errors import UserError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(302 if "moved" in self.path else 200)
        self.send_header("Location", self.server.moved_to)
        self.send_header("Content-Length", str(2**40 if "huge" in self.path else 5))
        self.end_headers()
        self.wfile.write(b"bytes")

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}", []
        server.moved_to = f"{server.url}/secret"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_addresses_of_the_public_internet_are_public():
    ours = ["127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1"]
    ours += ["100.64.0.1", "224.0.0.1", "::1", "::", "fe80::1%eth0", "fd00::1", "fec0::1", "::127.0.0.1"]
    ours += ["::ffff:127.0.0.1", "::ffff:10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"]
    assert [address for address in ours if is_public(address)] == []
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::93.184.216.34"]))


def test_the_setting_lists_addresses_and_networks():
    fetcher = Fetcher(["10.0.0.0/8", "192.168.1.1", "/data"])
    addresses = ["10.9.9.9", "192.168.1.1", "192.168.1.2", "127.0.0.1", "fd00::1"]
    assert [fetcher.allows(address) for address in addresses] == [True, True, False, False, False]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
def test_a_loopback_server_is_not_reached_under_any_name(server, host):
    with pytest.raises(UserError, match="not a public address.* images.allow_from"):
        Fetcher().read(f"http://{host}:{server.server_port}/a.png", "data")
    assert server.asked == []


@pytest.mark.parametrize("listed", ["127.0.0.1", "127.0.0.0/8", "localhost"])
def test_a_listed_server_is_reached_and_its_redirects_are_followed(server, listed):
    assert Fetcher([listed]).read(f"{server.url}/moved", "data") == b"bytes"
    assert server.asked == ["/moved", "/secret"]


def test_the_server_of_the_data_gives_only_what_lies_beside_it_and_may_not_redirect_inward(server):
    fetcher, folder = Fetcher(), f"{server.url}/data"
    assert fetcher.read("images/a.png", folder) == b"bytes"
    for source in ("moved", "../secret", "%2e%2e/secret", ".\t./secret", f"{server.url}/secret"):
        with pytest.raises(UserError, match="not a public address"):
            fetcher.read(source, folder)
    assert server.asked == ["/data/images/a.png", "/data/moved"]


def test_other_schemes_and_chains_are_no_way_round(server, tmp_path):
    (tmp_path / "a.png").write_bytes(b"private")
    path, url = tmp_path / "a.png", f"{server.url}/a.zip"
    chains = [f"simplecache::{url}", f"zip://a::{url}", f"zip://a::{path}", f"zip://a::file://{path}"]
    for source in (*chains, f"ftp://127.0.0.1:{server.server_port}/a", f"local://{path}"):
        with pytest.raises(UserError, match="may name only URLs"):
            Fetcher().read(source, "memory://data")
    server.moved_to = f"file://{path}"
    with pytest.raises(UserError, match="other than a web address"):
        Fetcher(["127.0.0.1"]).read(f"{server.url}/moved", "memory://data")
    assert server.asked == ["/moved"]


@pytest.mark.parametrize("folder", ["hf://datasets/someone/pictures", "memory://data", "https:"])
def test_a_remote_record_reads_local_files_only_inside_a_listed_folder(tmp_path, folder):
    (tmp_path / "open").mkdir()
    for name in ("open/a.png", "opener.png"):
        (tmp_path / name).write_bytes(b"bytes")
    (tmp_path / "open/link.png").symlink_to(tmp_path / "opener.png")
    fetcher = Fetcher([str(tmp_path / "open")])
    assert fetcher.read(f"{tmp_path}/open/a.png", folder) == b"bytes"
    for source in ("opener.png", "open/../opener.png", "open/link.png"):
        with pytest.raises(UserError, match="reads no local file"):
            fetcher.read(f"{tmp_path}/{source}", folder)


def test_a_file_over_the_limit_is_refused_unread(server):
    with pytest.raises(UserError, match="larger than 64 MB"):
        Fetcher(["127.0.0.1"]).read(f"{server.url}/huge", "")
